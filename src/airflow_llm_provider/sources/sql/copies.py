"""A query has no snapshot to resume from, so its rows are copied to Parquet. This is how the copies are stored.

Each is a folder below the destination's ``_source``, named for its number. Its record is written last.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.scratch import Kept
from airflow_llm_provider.sources.base import Shard, Source
from airflow_llm_provider.sources.files import FileSource, parquet_format
from airflow_llm_provider.sources.schemas import plain, unify
from airflow_llm_provider.storage import Storage

RECORD = "_copy.json"


class Record(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = 1
    #: Names the Connection, and has a hash of the statement and its parameters.
    statement: str
    files: int
    rows: int


@dataclass(frozen=True)
class Copy(FileSource):
    """Its shards are listed already."""

    found: list[Shard] = field(default_factory=list)
    #: The files' bytes by name, if they are only on the worker's scratch disk.
    kept: dict[str, Kept] = field(default_factory=dict)

    def shards(self) -> list[Shard]:
        return self.found

    @contextmanager
    def _open(self, shard: Shard) -> Iterator[tuple[Any, Any]]:
        if self.kept:
            yield parquet_format, pa.BufferReader(self.kept[shard.name].read())
        else:
            with super()._open(shard) as opened:
                yield opened


def stored_copy(storage: Storage, folder: str) -> Copy:
    return Copy(storage, [folder], found=FileSource(storage, [folder]).shards())


def whole_copies(storage: Storage, copies: str, statement: str) -> Iterator[tuple[int, Record, Copy]]:
    """Yield the statement's copies that were finished and still have all their files, with their numbers."""
    for entry in storage.list(copies):
        folder, _, name = entry.url.rpartition("/")
        if name != RECORD:
            continue
        values = msgspec.json.decode(storage.read(entry.url))
        if values["format_version"] != 1:
            raise InvalidJob(f"{folder} was written by a later release of this provider. Upgrade it on this worker.")
        record = msgspec.convert(values, Record)
        if record.statement == statement and len((copy := stored_copy(storage, folder)).found) == record.files:
            yield int(folder.rpartition("/")[2]), record, copy


def remove_copies(storage: Storage, folder: str, but: str | None = None) -> None:
    """Remove the records first, so that no copy with missing files looks whole."""
    urls = [entry.url for entry in storage.scan(folder) if not (but and entry.url.startswith(f"{but}/"))]
    for url in sorted(urls, key=lambda url: not url.endswith(RECORD)):
        storage.delete(url)


def rows_digest(source: Source) -> tuple[pa.Schema, int]:
    """Return the columns, and the sum of the rows' hashes, which doesn't depend on their order."""
    schema, total = unify((shard.name, source.describe(shard).schema) for shard in source.shards()), 0
    simple = pa.schema((column.name, _simple(column.type)) for column in schema)
    for shard in source.shards():
        for batch in source.read(shard, schema):
            rows = zip(*(column.to_pylist() for column in batch.cast(simple).columns), strict=True)
            total += sum(int.from_bytes(hashlib.blake2b(repr(row).encode(), digest_size=16).digest()) for row in rows)
    return schema, total


def _simple(kind: pa.DataType) -> pa.DataType:
    """Choose a type of the same values that Python makes quickly."""
    if pa.types.is_timestamp(kind) or pa.types.is_duration(kind):
        return pa.int64()
    return pa.string() if pa.types.is_decimal(kind) else plain(kind, small=True)
