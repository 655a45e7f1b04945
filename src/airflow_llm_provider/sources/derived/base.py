"""What the sources that read another source share."""

from collections.abc import Sequence

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources.base import Pin, Shard, Source
from airflow_llm_provider.sources.columns import require_column
from airflow_llm_provider.sources.roles import problems
from airflow_llm_provider.sources.schemas import plain

ERROR = pa.struct({"kind": pa.string(), "message": pa.string()})


class DerivedSource(Source):
    def __init__(self, inner: Source) -> None:
        self._inner = inner

    def __str__(self) -> str:
        return str(self._inner)

    def stay_at(self, pin: Pin) -> bool:
        stays = self._inner.stay_at(pin)
        self.pin = self._inner.pin
        return stays

    def explain_no_rows(self, shards: int) -> str:
        return self._inner.explain_no_rows(shards)

    def tidy(self) -> None:
        self._inner.tidy()

    def _inner_shards(self) -> list[Shard]:
        shards = self._inner.shards()
        self.pin, self.files_read = self._inner.pin, self._inner.files_read or [shard.url for shard in shards]
        return shards


def text_column(name: str, schema: pa.Schema, argument: str) -> str:
    name = require_column(name, schema, argument)
    if (kind := plain(schema.field(name).type, small=True)) not in (pa.string(), pa.null()):
        raise InvalidJob(f"{argument} names {name!r}, which is {kind}. Name a column of text.")
    return name


def error_columns(schema: pa.Schema) -> list[str]:
    """Name the columns in which earlier jobs have said why a row failed."""
    return [field.name for field in schema if field.name.endswith("error") and plain(field.type, small=True) == ERROR]


def problems_with_errors(batch: pa.RecordBatch, errors: Sequence[str]) -> list[str | None]:
    """Return each row's problem, which may be that it has failed in an earlier job."""
    found = problems(batch)
    for column in (batch[name] for name in errors if batch[name].null_count < len(batch)):
        for row, error in enumerate(column.to_pylist()):
            if error and not found[row]:
                found[row] = f"It has failed in the job before, with {error['kind']}: {error['message']}"
    return found
