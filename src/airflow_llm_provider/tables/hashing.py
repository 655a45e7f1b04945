"""A digest of what a table says, whatever its layout in memory."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_llm_provider.tables.arrays import as_list, decoded, is_bytes
from airflow_llm_provider.tables.schemas import is_list, plain


def digest(table: pa.Table) -> bytes:
    """SHA-256 of the names, types and values. Destinations store it, so what it gives must never change."""
    total = hashlib.sha256(b"%d" % table.num_rows)
    for field, column in zip(table.schema, table.columns, strict=True):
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
