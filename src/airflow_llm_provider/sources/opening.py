"""Opens what a user gives as a source."""

from collections.abc import Iterator, Sequence

import pyarrow as pa

from airflow_llm_provider.sources.base import Layout, Pin, Shard, Source, Surroundings
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.files.listing import FoundTable
from airflow_llm_provider.sources.lake import Delta, Iceberg
from airflow_llm_provider.sources.spec import SourceSpec
from airflow_llm_provider.storage import normalise

__all__ = ["Surroundings", "open_source"]

_LAKES: dict[str, type[Delta | Iceberg]] = {Delta.kind: Delta, Iceberg.kind: Iceberg}


def open_source(given: Sequence[str] | SourceSpec, surroundings: Surroundings) -> Source:
    """Return the reader of a checked ``source``. Nothing is read yet."""
    return given.open(surroundings) if isinstance(given, SourceSpec) else _Urls(given, surroundings)


class _Urls(Source):
    """Files, or a folder that turns out to be a table."""

    def __init__(self, urls: Sequence[str], surroundings: Surroundings) -> None:
        self._surroundings = surroundings
        urls = [surroundings.previews.get(url, url) for url in map(normalise, urls)]
        self._found: Source = FileSource(surroundings.storage, urls, surroundings.csv, surroundings.columns)

    def __str__(self) -> str:
        return str(self._found)

    def stay_at(self, pin: Pin) -> bool:
        if stays := pin.kind in _LAKES and pin.table == str(self):
            self._found, self.pin = _LAKES[pin.kind](pin.table).open(self._surroundings), pin
            self._found.stay_at(pin)
        return stays

    def shards(self) -> list[Shard]:
        try:
            shards = self._found.shards()
        except FoundTable as found:
            if found.url != str(self):
                raise
            self._found = _LAKES[found.kind](found.url).open(self._surroundings)
            shards = self._found.shards()
        self.pin = self._found.pin
        return shards

    def explain_no_rows(self, shards: int) -> str:
        return self._found.explain_no_rows(shards)

    def describe(self, shard: Shard) -> Layout:
        return self._found.describe(shard)

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        return self._found.read(shard, schema, start=start, stop=stop)
