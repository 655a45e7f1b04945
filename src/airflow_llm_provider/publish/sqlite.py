"""A table in SQLite. It would store any value in any column, so values are given the column's type here."""

import sqlite3
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from airflow_llm_provider.publish.merge import STAGE, Column, Merge
from airflow_llm_provider.publish.table import DatabaseTable
from airflow_llm_provider.publish.values import Unfit, fit, storable
from airflow_llm_provider.sources.sql.statement import quoted

#: SQLite's rules for a column's affinity, in their order: the first of these that its declared type holds.
_AFFINITIES = {
    "INT": pa.int64(),
    **dict.fromkeys(("CHAR", "CLOB", "TEXT"), pa.string()),
    "BLOB": None,
    **dict.fromkeys(("REAL", "FLOA", "DOUB"), pa.float64()),
}
_TYPES = {
    **dict.fromkeys((pa.bool_(), pa.int32(), pa.int64()), "integer"),
    **dict.fromkeys((pa.float32(), pa.float64()), "real"),
    pa.binary(): "blob",
}


class SqliteTable(DatabaseTable):
    def __init__(self, connection: sqlite3.Connection, parts: list[str], name: str) -> None:
        self._connection, self._sql, self.name = connection, quoted(*parts), name
        connection.isolation_level = None
        connection.execute("begin immediate")
        described = connection.execute('select name, type, "notnull" from pragma_table_info(?)', parts[-1:])
        self.columns = [_column(*row) for row in described] or None

    def new_column(self, name: str, kind: pa.DataType, dimensions: int | None) -> Column:
        return _column(name, _TYPES.get(storable(kind), "text"), False)

    def ask(self, statement: str) -> list[Any]:
        return self._connection.execute(statement).fetchall()

    def load(self, batch: pa.RecordBatch) -> None:
        rows = zip(*(_stored(column).to_pylist() for column in batch.columns), strict=True)
        self._connection.executemany(f"insert into {STAGE} values ({', '.join('?' * batch.num_columns)})", rows)

    def _prepare_joins(self, merge: Merge) -> None:
        key = ", ".join(f"c{index}" for index in merge.key)
        self.ask(f"create index {STAGE}_key on {STAGE} ({key})")

    def _change(self, statement: str) -> int:
        return self._connection.execute(statement).rowcount


def _column(name: str, declared: str, required: bool) -> Column:
    arrow = next((kind for word, kind in _AFFINITIES.items() if word in declared.upper()), None)
    # A declared type is any text, so it is quoted. Outside a strict table, ANY would turn text into numbers.
    spelt = declared if declared.isalpha() else quoted(declared) if declared else "blob"
    spelt = "blob" if spelt.upper() == "ANY" else spelt
    return Column(name, spelt, arrow, bool(required), "{} is not {} collate binary")


def _stored(array: pa.Array) -> pa.Array:
    if types.is_floating(array.type) and pc.any(pc.is_nan(array)).as_py():  # SQLite would store a null.
        raise Unfit
    return array if storable(array.type) in _TYPES else fit(array, pa.string())
