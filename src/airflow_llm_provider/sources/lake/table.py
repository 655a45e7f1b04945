"""A table as a source. It chooses its snapshot when it is first read, unless it was told to stay at one."""

import logging
import threading
from collections.abc import Callable, Iterator

import pyarrow as pa

from airflow_llm_provider.errors import needs_extra
from airflow_llm_provider.sources.base import Layout, Pin, Shard, Source

log = logging.getLogger(__name__)


class LakeSource(Source):
    """:param names_snapshot: Whether the user has chosen the snapshot.
    :param open_snapshot: Opens the pinned snapshot, or else the chosen one. None means that the table has none.
    """

    def __init__(
        self, kind: str, name: str, names_snapshot: bool, open_snapshot: Callable[[Pin | None], Source | None]
    ) -> None:
        self._kind, self._name, self._names_snapshot, self._open = kind, name, names_snapshot, open_snapshot
        self._snapshot: Source | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self._name

    def stay_at(self, pin: Pin) -> bool:
        if stays := (pin.kind, pin.table) == (self._kind, self._name) and not self._names_snapshot:
            self.pin = pin
        return stays

    def shards(self) -> list[Shard]:
        if (snapshot := self._opened()) is None:
            return []
        shards = snapshot.shards()
        log.info("Reading %s, which has %s data file(s) for this job.", self.pin, f"{len(shards):,}")
        return shards

    def explain_no_rows(self, shards: int) -> str:
        if self._snapshot is None:
            return f"The table {self} has no snapshot yet, or isn't there."
        return f"There are no rows for this job in {self.pin}."

    def describe(self, shard: Shard) -> Layout:
        snapshot = self._opened()
        assert snapshot
        return snapshot.describe(shard)

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        snapshot = self._opened()
        assert snapshot
        return snapshot.read(shard, schema, start=start, stop=stop)

    def _opened(self) -> Source | None:
        with self._lock, needs_extra(self._kind, f"The table {self}"):
            self._snapshot = self._snapshot or self._open(self.pin)
            self.pin = self._snapshot.pin if self._snapshot else None
            return self._snapshot
