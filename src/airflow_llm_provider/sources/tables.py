"""These functions read all the rows of a source, and take the digest of a table."""

import hashlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_llm_provider.errors import NoRows
from airflow_llm_provider.sources.as_written import AS_WRITTEN
from airflow_llm_provider.sources.base import Layout, Shard, Source
from airflow_llm_provider.sources.batches import as_list, decoded, is_bytes
from airflow_llm_provider.sources.columns import require_column
from airflow_llm_provider.sources.schemas import is_list, plain, unify


def read_batches(source: Source) -> Iterator[pa.RecordBatch]:
    """Stream every row in one schema. A source that isn't there raises ``NoRows`` at once."""
    if not (shards := source.shards()) and not source.pin:
        raise NoRows(source.explain_no_rows(0))
    layouts = _described(source, shards)
    schema = unify((shard.name, layout.schema) for shard, layout in layouts.items())
    return (batch for shard in layouts for batch in source.read(shard, schema))


def read_table(source: Source, columns: Sequence[str] | None = None) -> pa.Table:
    """Read every row into memory. Only the columns that are read need to have a common type."""
    layouts = _described(source, source.shards())
    if not any(layout.rows for layout in layouts.values()):
        raise NoRows(f"There are no rows at {source}. Check the path, and the task that writes there.")
    known = pa.schema({field.name: field for layout in layouts.values() for field in layout.schema}.values())
    wanted = dict.fromkeys(known.names if columns is None else (require_column(x, known, "columns") for x in columns))
    found = unify(
        (shard.name, pa.schema([field for field in layout.schema if field.name in wanted], layout.schema.metadata))
        for shard, layout in layouts.items()
    )
    schema = pa.schema([found.field(name) for name in wanted])
    return pa.Table.from_batches([batch for shard in layouts for batch in source.read(shard, schema)], schema)


def _described(source: Source, shards: Sequence[Shard]) -> dict[Shard, Layout]:
    layouts = map(source.describe, shards)
    return {replace(shard, contents=layout.contents): layout for shard, layout in zip(shards, layouts, strict=True)}


def digest(table: pa.Table) -> bytes:
    """Hash the names, types and values, but not their layout. Destinations store the hash, so it must never change."""
    total = hashlib.sha256(b"%d" % table.num_rows)
    for field, column in zip(table.schema, table.columns, strict=True):
        if field.name == AS_WRITTEN:
            continue
        # Each stream has a hash of its own, so it doesn't matter where one chunk ends and the next begins.
        streams = defaultdict(hashlib.sha256)  # type: ignore[var-annotated]
        for chunk in column.chunks:
            for path, data in _streams(chunk, ""):
                if len(data):
                    streams[path].update(data)
        total.update(repr((field.name, str(plain(field.type, small=True)))).encode())
        for path in sorted(streams):
            total.update(path.encode() + streams[path].digest())
    return total.digest()


def _streams(array: pa.Array, path: str) -> Iterator[tuple[str, pa.Buffer]]:
    if not len(array):
        return
    array = decoded(array)
    yield f"{path}/valid", _values(array.is_valid().cast(pa.uint8()))
    if array.null_count == len(array):
        return
    if array.null_count:
        array = array.drop_null()
    kind = array.type
    if types.is_struct(kind):
        for index in range(kind.num_fields):
            yield from _streams(array.field(index), f"{path}/{index}")
    elif is_list(kind) or types.is_map(kind):
        array = as_list(array)
        yield f"{path}/lengths", _values(pc.list_value_length(array).cast(pa.int64()))
        yield from _streams(array.flatten(), f"{path}/items")
    elif is_bytes(kind):
        lengths = pc.binary_length(array)
        yield f"{path}/lengths", _values(lengths.cast(pa.int64()))
        _, offsets, data = array.buffers()
        bounds = pa.Array.from_buffers(lengths.type, len(array) + 1, [None, offsets], offset=array.offset)
        if size := bounds[-1].as_py() - bounds[0].as_py():
            yield f"{path}/values", data.slice(bounds[0].as_py(), size)
    else:
        yield f"{path}/values", _values(array.cast(pa.uint8()) if types.is_boolean(kind) else array)


def _values(array: pa.Array) -> pa.Buffer:
    width = array.type.bit_width // 8
    return array.buffers()[1].slice(array.offset * width, len(array) * width)
