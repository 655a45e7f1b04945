"""Streams a statement's rows from a DB-API connection as Arrow batches, whose types may widen from one to the next."""

import importlib
import sys
import uuid
from collections.abc import Callable, Generator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.sources.sql.statement import Statement

#: pyarrow 18 has no type for JSON.
JSON = pa.json_() if hasattr(pa, "json_") else pa.string()
#: At most this many rows are fetched at once, since nothing says where short rows give way to long ones.
MOST_ROWS = 512
_FETCHED_BYTES = 2 << 20
_BACKTICKS = {"mysql", "mariadb", "gcpbigquery", "hiveserver2", "databricks", "impala", "spark_sql"}

Batches = Generator[pa.RecordBatch, None, None]
#: Makes an array from a column's values.
Converter = Callable[[Sequence[Any]], pa.Array]


def from_cursor(connection: Any, statement: Statement, conn_type: str | None) -> Batches:
    """A DB-API driver doesn't say a column's type in any common way, so the values do."""
    driver = type(connection).__module__
    while "." in driver and not hasattr(sys.modules.get(driver), "paramstyle"):
        driver = driver.rpartition(".")[0]
    if conn_type == "sqlite":
        connection.execute("pragma query_only = true")
    if driver in ("MySQLdb", "pymysql"):  # Their usual cursors load the whole result.
        cursor = connection.cursor(importlib.import_module(f"{driver}.cursors").SSCursor)
    else:
        cursor = connection.cursor()
    style, quote = getattr(sys.modules[driver], "paramstyle", "qmark"), "`" if conn_type in _BACKTICKS else '"'
    cursor.execute(*statement.bound(style, quote=quote, standard=conn_type == "sqlite"))
    if not cursor.description:
        raise _no_select()
    names = [column[0] for column in cursor.description]
    yield from fetched(cursor.fetchmany, names, [_inferred] * len(names))


def from_duckdb(connection: Any, statement: Statement) -> Batches:
    text, *values = statement.bound("dollar")
    if (result := connection.sql(text, params=next(iter(values), None))) is None:
        raise _no_select()
    kinds = list(map(str, result.types))
    for batch in _with_duckdbs_errors(result.to_arrow_reader(MOST_ROWS)):
        columns = [
            uuids(column.to_pylist()) if kind == "UUID" else column.cast(JSON) if kind == "JSON" else column
            for column, kind in zip(batch.columns, kinds, strict=True)
        ]
        yield pa.record_batch(columns, batch.schema.names)


def _with_duckdbs_errors(reader: pa.RecordBatchReader) -> Batches:
    """Past the first rows, Arrow makes an OSError of any error. All but those of the machine may be about a row."""
    import duckdb

    try:
        yield from reader
    except OSError as error:
        is_machines = str(error).startswith(("IO Error", "HTTP Error", "Out of Memory Error"))
        raise (duckdb.OperationalError if is_machines else duckdb.DataError)(str(error)) from None


def fetched(fetch: Callable[[int], Sequence[Any]], names: list[str], converters: list[Converter]) -> Batches:
    step = 8
    while rows := fetch(step):
        rows = [tuple(row.values()) for row in rows] if isinstance(rows[0], dict) else rows
        arrays = []
        for name, convert, values in zip(names, converters, zip(*rows, strict=True), strict=True):
            try:
                arrays.append(convert(values))
            except (pa.ArrowException, ValueError, TypeError, OverflowError, AttributeError):
                raise unreadable(name) from None
        batch = pa.record_batch(arrays, names)
        step = max(1, min(step * 8, MOST_ROWS, _FETCHED_BYTES * len(batch) // (batch.get_total_buffer_size() + 1)))
        yield batch


def _no_select() -> InvalidJob:
    return InvalidJob("The query is no statement that returns rows. Write a SELECT.")


def unreadable(column: str) -> InvalidInput:
    return InvalidInput(
        f"The column {column!r} holds values of different types, or one that Parquet has no type for, such as an "
        "infinite date. Cast it to one type, such as text, in the query."
    )


def decimal_type(whole_digits: int, scale: int) -> pa.DataType:
    """Choose the type of decimals that have no declared one. It has room to spare, so that it seldom changes."""
    digits = max(whole_digits, 20) + scale
    return pa.decimal128(digits, scale) if digits <= 38 else pa.decimal256(digits, scale)


def uuids(values: Sequence[str | None]) -> pa.Array:
    stored = [None if value is None else bytes.fromhex(value.replace("-", "")) for value in values]
    return pa.ExtensionArray.from_storage(pa.uuid(), pa.array(stored, pa.binary(16)))


def _inferred(values: Sequence[Any]) -> pa.Array:
    kinds = set(map(type, values)) - {type(None)}
    if kinds == {uuid.UUID}:
        return uuids([value and value.hex for value in values])
    if dict in kinds:
        return pa.array([value if value is None else msgspec.json.encode(value) for value in values], pa.string()).cast(
            JSON
        )
    if kinds == {set}:  # MySQL's SET
        values = [value if value is None else sorted(value) for value in values]
    if str in kinds and len(kinds) > 1:
        raise TypeError
    try:
        array = pa.array(values)
    except OverflowError:  # MySQL's BIGINT UNSIGNED
        return pa.array(values, decimal_type(max(len(str(value)) for value in values), 0))
    if pa.types.is_decimal(kind := array.type):
        return array.cast(decimal_type(kind.precision - kind.scale, kind.scale))
    return array.cast(pa.timestamp(kind.unit, "UTC")) if pa.types.is_timestamp(kind) and kind.tz else array
