"""What rows weigh once they are decoded, found without decoding them."""

from __future__ import annotations

from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_llm_provider.tables.schemas import is_list, plain

_STRETCH = 32


def is_bytes(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


def decoded(array: pa.Array) -> pa.Array:
    """An array whose outermost level is no extension, dictionary or view."""
    if isinstance(array, pa.ExtensionArray):
        return decoded(array.storage)
    if types.is_dictionary(array.type):
        return decoded(array.dictionary).take(array.indices)
    if types.is_list_view(array.type) or types.is_large_list_view(array.type):
        # Arrow's cast of these gives an invalid array.
        return pa.array(array.to_pylist(), plain(array.type))
    return array.cast(plain(array.type)) if array.type in (pa.string_view(), pa.binary_view()) else array


def as_list(array: pa.Array) -> pa.Array:
    """A map as the list of pairs that it is, since few kernels take maps."""
    return array.cast(pa.list_(array.type.field(0))) if types.is_map(array.type) else array


def row_sizes(batch: pa.RecordBatch) -> pa.Array:
    return reduce(pc.add, map(_sizes, batch.columns), _constant(1, batch.num_rows))


def heaviest_stretch(sizes: pa.Array) -> int:
    """The mean size of a row in the heaviest run of a few dozen. One long row among short ones counts for little."""
    span = min(_STRETCH, len(sizes))
    if not span:
        return 0
    totals = _totals(sizes)
    return int(pc.max(pc.subtract(totals[span:], totals[:-span])).as_py()) // span + 1


def _sizes(array: pa.Array) -> pa.Array:
    if types.is_dictionary(array.type):
        return _sizes(array.dictionary).take(array.indices).fill_null(8)
    array = as_list(decoded(array))
    kind = array.type
    if is_bytes(kind):
        return pc.add(pc.binary_length(array).fill_null(0).cast(pa.int64()), pa.scalar(8, pa.int64()))
    if types.is_struct(kind):
        return reduce(pc.add, map(_sizes, array.flatten()), _constant(1, len(array)))
    if is_list(kind):
        bounds = _totals(pc.list_value_length(array).fill_null(0).cast(pa.int64()))
        if types.is_primitive(kind.value_type) and not types.is_null(kind.value_type):
            totals = pc.multiply(bounds, max(1, kind.value_type.bit_width // 8))
        else:
            totals = _totals(_sizes(array.flatten())).take(bounds)
        return pc.add(pc.subtract(totals[1:], totals[:-1]), pa.scalar(8, pa.int64()))
    return _constant(1 if types.is_null(kind) else max(1, kind.bit_width // 8), len(array))


def _totals(sizes: pa.Array) -> pa.Array:
    return pa.concat_arrays([_constant(0, 1), pc.cumulative_sum(sizes)])


def _constant(value: int, length: int) -> pa.Array:
    return pa.repeat(pa.scalar(value, pa.int64()), length)
