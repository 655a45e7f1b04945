"""Gives values the type of a table's column, and refuses those that would lose something on the way."""

from collections.abc import Callable

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_llm_provider.sources.batches import as_list, decoded
from airflow_llm_provider.sources.schemas import is_list
from airflow_llm_provider.sources.sql.cursors import uuids

_to_json = msgspec.json.Encoder(decimal_format="number").encode


class Unfit(Exception):
    """A column can't hold one of a batch's values."""


def fit(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    try:
        return _fitted(array, kind)
    except (pa.ArrowException, ValueError, TypeError):
        raise Unfit from None


def _fitted(array: pa.Array, kind: pa.DataType) -> pa.Array:
    given = array.type
    if array.null_count == len(array):
        return pa.nulls(len(array), kind)
    if kind in (pa.string(), pa.large_string()):
        return as_text(array).cast(kind)
    if kind == pa.uuid():
        return uuids(as_text(array).to_pylist())
    if types.is_struct(kind) and types.is_struct(given):
        children = dict(zip((field.name for field in given), array.flatten(), strict=True))
        fitted = [fit(children.pop(field.name, pa.nulls(len(array))), field.type) for field in kind]
        if any(child.null_count < len(child) for child in children.values()):
            raise Unfit
        return pa.StructArray.from_arrays(fitted, fields=list(kind), mask=array.is_null())
    if is_list(kind) and is_list(given):
        return with_items(array, lambda items: fit(items, kind.value_type)).cast(kind)
    # Arrow's checked cast would read a number as a time, drop the time of a day, and make 5 true and 1e99 infinite.
    if types.is_temporal(kind) != types.is_temporal(given) and (types.is_integer(kind) or types.is_integer(given)):
        raise Unfit
    cast = decoded(array).cast(kind)
    shortened = types.is_temporal(given) and (types.is_date(kind) or types.is_time(kind))
    if (shortened or (types.is_boolean(kind) and types.is_primitive(given))) and not cast.cast(given).equals(array):
        raise Unfit
    if types.is_floating(kind) and types.is_floating(given) and not pc.is_inf(cast).equals(pc.is_inf(array)):
        raise Unfit
    return cast


def as_text(array: pa.Array) -> pa.Array:
    """Spell values out. Those that have parts become JSON."""
    kind = array.type
    if kind == pa.uuid():
        return pa.array([value and str(value) for value in array.to_pylist()], pa.string())
    if types.is_nested(kind):
        values = array.to_pylist()
        values = [value if value is None else dict(value) for value in values] if types.is_map(kind) else values
        return pa.array([value if value is None else _to_json(value) for value in values], pa.string())
    if types.is_timestamp(kind) and kind.tz:  # Arrow takes ten times as long to spell a time in a zone.
        return pc.binary_join_element_wise(array.cast(pa.timestamp(kind.unit)).cast(pa.string()), "Z", "")
    texts = decoded(array).cast(pa.string())
    return pc.binary_join_element_wise(texts, kind.unit, " ") if types.is_duration(kind) else texts


def with_items(array: pa.Array, change: Callable[[pa.Array], pa.Array]) -> pa.Array:
    """Return lists like these, whose items have been changed all at once."""
    array = as_list(array)
    ends = pc.cumulative_sum(pc.list_value_length(array).fill_null(0).cast(pa.int32()))
    offsets = pa.concat_arrays([pa.array([0], pa.int32()), ends])
    return pa.ListArray.from_arrays(offsets, change(array.flatten()), mask=array.is_null())


def storable(kind: pa.DataType) -> pa.DataType:
    """Return the nearest type that DuckDB, Delta Lake and Iceberg all have."""
    if types.is_struct(kind) and kind.num_fields:
        return pa.struct([(field.name, storable(field.type)) for field in kind])
    if types.is_map(kind):
        return pa.map_(storable(kind.key_type), storable(kind.item_type))
    if is_list(kind):
        return pa.list_(storable(kind.value_type))
    if types.is_timestamp(kind):
        return pa.timestamp("us", kind.tz and "UTC")
    if types.is_integer(kind):
        return {pa.uint64(): pa.decimal128(20), pa.uint32(): pa.int64(), pa.int64(): kind}.get(kind, pa.int32())
    if types.is_floating(kind):
        return kind if kind == pa.float64() else pa.float32()
    if types.is_date(kind):
        return pa.date32()
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return pa.binary()
    return kind if types.is_boolean(kind) or types.is_decimal128(kind) else pa.string()
