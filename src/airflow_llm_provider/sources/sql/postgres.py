"""Streams a statement's rows from PostgreSQL, in the types that its columns are declared with."""

from collections.abc import Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from typing import Any

import psycopg
import pyarrow as pa
import pyarrow.compute as pc
from psycopg.types.string import TextLoader

from airflow_llm_provider.sources.sql.cursors import JSON, MOST_ROWS, Batches, Converter, decimal_type, fetched, uuids
from airflow_llm_provider.sources.sql.statement import Statement

#: These make every value's text exact, and one that Arrow can read.
SETTINGS = (
    "set local timezone = 'UTC'; set local datestyle = 'ISO'; set local intervalstyle = 'iso_8601'; "
    "set local extra_float_digits = 3; set local client_encoding = 'UTF8'; set local standard_conforming_strings = on"
)
#: psycopg makes these values.
_LOADED = {
    "bool": pa.bool_(),
    "int2": pa.int16(),
    "int4": pa.int32(),
    "int8": pa.int64(),
    "float4": pa.float32(),
    "float8": pa.float64(),
    "bytea": pa.binary(),
    "time": pa.time64("us"),
}
#: Arrow makes these from their text, which is faster than making Python's objects. Any other type stays text.
_PARSED = {
    "date": pa.date32(),
    "timestamp": pa.timestamp("us"),
    "timestamptz": pa.timestamp("us", "UTC"),
    "json": JSON,
    "jsonb": JSON,
}


def from_postgres(connection: psycopg.Connection[Any], statement: Statement) -> Batches:
    connection.read_only = True
    connection.execute(SETTINGS)
    arguments = statement.bound("dollar")
    # Declaring a cursor gives the columns without running the query, and refuses all but a single SELECT.
    with psycopg.RawServerCursor(connection, "columns") as declared:
        columns = declared.execute(*arguments).description or []
    converters = [_converter(connection, column) for column in columns]
    size = MOST_ROWS if psycopg.capabilities.has_stream_chunked() else 1
    with closing(psycopg.RawCursor(connection).stream(*arguments, size=size)) as rows:  # type: ignore[type-var]
        yield from fetched(lambda count: list(islice(rows, count)), [column.name for column in columns], converters)


def _converter(connection: psycopg.Connection[Any], column: psycopg.Column) -> Converter:
    """Choose how a column's values are made, and have psycopg leave those as text that Arrow is to read."""
    name, oid, delimiter = connection.execute(
        "select coalesce(item.typname, own.typname)::text, coalesce(item.oid, own.oid)::int8, item.typdelim::text "
        "from pg_type own left join pg_type item on item.typarray = own.oid where own.oid = %s",
        [column.type_code],
    ).fetchall()[0]
    if name in _LOADED:
        convert: Converter = partial(pa.array, type=_LOADED[name])
    else:
        connection.adapters.register_loader(oid, TextLoader)
        special: dict[str, Converter] = {
            "numeric": partial(_decimals, column.precision, column.scale),
            "uuid": uuids,
            "vector": _vectors,
            "halfvec": _vectors,
        }
        convert = special.get(name) or partial(_parsed, _PARSED.get(name, pa.string()))
    if delimiter is None:
        return convert
    if name not in _LOADED:
        psycopg.types.TypeInfo(name, oid, column.type_code, delimiter=delimiter).register(connection)
    return partial(_arrays, convert)


def _parsed(kind: pa.DataType, values: Sequence[str | None]) -> pa.Array:
    return pa.array(values, pa.string()).cast(kind)


def _decimals(precision: int | None, scale: int | None, values: Sequence[str | None]) -> pa.Array:
    texts = pa.array(values, pa.string())
    if precision and scale is not None and 0 <= scale <= precision <= 38:
        return texts.cast(pa.decimal128(precision, scale))
    whole, fraction = pc.extract_regex(texts, r"(?P<whole>\d*)\.?(?P<fraction>\d*)$").flatten()
    return texts.cast(decimal_type(*(pc.max(pc.binary_length(part)).as_py() or 0 for part in (whole, fraction))))


def _vectors(values: Sequence[str | None]) -> pa.Array:
    return pc.split_pattern(pc.utf8_trim(pa.array(values, pa.string()), "[]"), ",").cast(pa.list_(pa.float32()))


def _arrays(convert: Converter, values: Sequence[list[Any] | None]) -> pa.Array:
    """PostgreSQL doesn't hold an array to its declared dimensions, so the values say how many there are."""
    items: list[Any] = []
    offsets = []
    for value in values:
        offsets.append(None if value is None else len(items))
        items += value or []
    inner = _arrays(convert, items) if any(type(item) is list for item in items) else convert(items)
    # Lists without an item could have any dimensions.
    return pa.ListArray.from_arrays(pa.array([*offsets, len(items)], pa.int32()), inner if items else pa.nulls(0))
