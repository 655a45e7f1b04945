"""One snapshot of a table is a source whose shards are its data files.

The table's own library says which files and rows belong to the snapshot. The files are then read as any Parquet file
is, which keeps the memory flat, and uses the job's Connection and retries.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cached_property
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq
from pyroaring import BitMap64

from airflow_llm_provider.errors import InvalidInput, InvalidJob, NotFound, StorageError, nearest
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.base import Layout, Pin, Shard, Source, Span
from airflow_llm_provider.sources.batches import conform, resized
from airflow_llm_provider.sources.columns import find_column
from airflow_llm_provider.sources.files import explaining_damage, parquet_format
from airflow_llm_provider.sources.lake.projection import FindField, project
from airflow_llm_provider.sources.schemas import plain_schema
from airflow_llm_provider.storage import Storage


@dataclass(frozen=True, slots=True)
class DataFile:
    url: str
    size: int
    #: The values of columns that the file may lack, such as its partition's.
    constants: Mapping[str, Any]
    #: This changes whenever the file's deleted rows do.
    deletes_stamp: str
    #: Reads the positions of the deleted rows.
    deleted: Callable[[], BitMap64]


@dataclass(frozen=True)
class Snapshot(Source):
    storage: Storage
    pin: Pin = field()
    #: The table's folder, at which the shards' names start.
    root: str
    #: The table's columns, whose metadata ``find_field`` uses to know them in a data file.
    schema: pa.Schema = field()
    find_field: FindField
    files: Sequence[DataFile]

    def __str__(self) -> str:
        return self.pin.table

    def shards(self) -> list[Shard]:
        if len(self.files) > limits.SHARDS:
            raise InvalidInput(
                f"{self} has more than the limit of {limits.SHARDS:,} files. Compact it, or choose some partitions."
            )
        # A data file never changes, but the columns that are read from it can.
        columns = _short_hash(_described(self.schema))
        shards = (
            Shard(file.url.removeprefix(f"{self.root}/"), file.url, file.size, _stamp(file), columns)
            for file in self.files
        )
        return sorted(shards, key=lambda shard: shard.name)

    def describe(self, shard: Shard) -> Layout:
        deleted, spans, row = self._file(shard).deleted(), [], 0
        with explaining_damage(shard.url), self._open(shard) as file:
            stored = parquet_format.describe(file, shard.url)
        for rows, size in stored.spans:
            if kept := rows - deleted.range_cardinality(row, row + rows):
                spans.append(Span(kept, size * kept // rows))
            row += rows
        return Layout(plain_schema(self.schema, str(self)), spans)

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        data = self._file(shard)
        # The folders in a data file's path mean nothing, so they must give no column.
        unnamed = Shard("", shard.url, shard.size, shard.stamp)
        with explaining_damage(shard.url), self._open(shard) as file:
            for batch in resized(self._live_rows(file, data, schema.names, start, stop), shard.url, start):
                yield conform(batch, schema, unnamed)

    def _live_rows(
        self, file: IO[bytes], data: DataFile, names: list[str], start: int, stop: int | None
    ) -> Iterator[pa.RecordBatch]:
        deleted, parquet = data.deleted(), pq.ParquetFile(file)
        stored, count = parquet.schema_arrow, parquet.metadata.num_rows
        wanted = [column for column in self.schema if column.name in set(names)] or [self.schema.field(0)]
        found = [self.find_field(column, stored) for column in wanted]

        def position(row: int) -> int:
            """Turn a number among the live rows into one among the file's rows."""
            return bisect_left(range(count), row + 1, key=lambda at: at + 1 - deleted.range_cardinality(0, at + 1))

        row, end = position(start), count if stop is None else position(stop)
        for batch in parquet_format.read(file, data.url, pa.schema(filter(None, found)), row, end):
            columns = [
                project(batch.column(own.name), column.type, self.find_field)
                if own
                else pa.repeat(pa.scalar(data.constants.get(column.name), column.type), len(batch))
                for column, own in zip(wanted, found, strict=True)
            ]
            rows, row = range(row, row + len(batch)), row + len(batch)
            batch = pa.record_batch(columns, [column.name for column in wanted])
            if deleted.range_cardinality(rows.start, rows.stop):
                batch = batch.filter(pa.array([each not in deleted for each in rows]))
            if batch.num_rows:
                yield batch

    @cached_property
    def _by_url(self) -> dict[str, DataFile]:
        return {file.url: file for file in self.files}

    def _file(self, shard: Shard) -> DataFile:
        if (file := self._by_url.get(shard.url)) is None or _stamp(file) != shard.stamp:
            raise StorageError(f"{self} no longer holds {shard.name} as it was planned. Run the job again.")
        return file

    def _open(self, shard: Shard) -> AbstractContextManager[IO[bytes]]:
        try:
            return self.storage.open(shard.url)
        except NotFound:
            raise InvalidInput(
                f"{shard.url} belongs to {self.pin}, and is gone. If the table was cleaned up since, name a later "
                "version or snapshot in the source, or use a new destination."
            ) from None


def _stamp(file: DataFile) -> str:
    return f"{file.size}-{_short_hash((file.deletes_stamp, sorted(file.constants.items())))}"


def _short_hash(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _described(fields: Any) -> list[Any]:
    """List the fields' names, types and metadata, in an order that is always the same."""
    return [
        (each.name, str(each.type), sorted((each.metadata or {}).items()), _described(children))
        for each in fields
        for children in [map(each.type.field, range(each.type.num_fields))]
    ]


def chosen_partitions(given: Mapping[str, Any] | None, known: pa.Schema, table: str) -> dict[str, list[Any]]:
    """Check the ``partitions`` argument, and give its values the columns' types, since a template gives text."""
    chosen = {}
    for name, values in (given or {}).items():
        if (column := find_column(name, known)) is None:
            hint = nearest(name, known.names) if known else "It has no partitions."
            raise InvalidJob(f"partitions names {name!r}, by which {table} isn't partitioned. {hint}")
        kind = known.field(column).type
        try:
            listed = values if isinstance(values, list | tuple | set) else [values]
            chosen[column] = [
                None if _is_null(value, kind) else pa.scalar(value).cast(kind).as_py() for value in listed
            ]
        except (pa.ArrowException, OverflowError) as error:
            raise InvalidJob(f"partitions gives {name!r} a value that is no {kind}: {error}") from None
    return chosen


def _is_null(value: object, kind: pa.DataType) -> bool:
    """Delta Lake and Iceberg each have a name for the folder of nulls. Iceberg's could also be a text's."""
    return value == "__HIVE_DEFAULT_PARTITION__" or (value == "null" and kind not in (pa.string(), pa.large_string()))
