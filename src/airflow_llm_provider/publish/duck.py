"""A table in DuckDB. A process that has the file open keeps all others out."""

from typing import Any

import duckdb
import pyarrow as pa

from airflow_llm_provider.publish.merge import STAGE, Column
from airflow_llm_provider.publish.table import DatabaseTable
from airflow_llm_provider.publish.values import Unfit, storable
from airflow_llm_provider.sources.schemas import plain
from airflow_llm_provider.sources.sql.statement import quoted


class DuckTable(DatabaseTable):
    def __init__(self, connection: duckdb.DuckDBPyConnection, parts: list[str], name: str) -> None:
        self._connection, self._sql, self.name = connection, quoted(*parts), name
        try:
            described = self.ask(f"describe {self._sql}")
        except duckdb.CatalogException:
            self.columns = None
            return
        schema = pa.table(connection.sql(f"select * from {self._sql} limit 0")).schema
        self.columns = [
            Column(column, kind, plain(field.type), nullable == "NO")
            for (column, kind, nullable, *_), field in zip(described, schema, strict=True)
        ]

    def new_column(self, name: str, kind: pa.DataType, dimensions: int | None) -> Column:
        if own := {"arrow.uuid": "UUID", "arrow.json": "JSON"}.get(getattr(kind, "extension_name", "")):
            return Column(name, own, pa.string())
        kind = pa.list_(pa.float32(), dimensions) if dimensions else kind if pa.types.is_time(kind) else storable(kind)
        return Column(name, type_of(self._connection, kind), kind)

    def ask(self, statement: str) -> list[Any]:
        return self._connection.execute(statement).fetchall()

    def load(self, batch: pa.RecordBatch) -> None:
        insert(self._connection, STAGE, batch)

    def _begin(self) -> None:
        self.ask("begin")

    def _change(self, statement: str) -> int:
        return int(self.ask(statement)[0][0])


def type_of(connection: duckdb.DuckDBPyConnection, kind: pa.DataType) -> str:
    return str(connection.from_arrow(pa.schema({"value": kind}).empty_table()).types[0])


def insert(connection: duckdb.DuckDBPyConnection, table: str, batch: pa.RecordBatch) -> None:
    try:
        connection.from_arrow(pa.Table.from_batches([batch])).insert_into(table)
    except (duckdb.DataError, duckdb.InvalidInputException):
        raise Unfit from None
