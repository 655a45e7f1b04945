"""A table in PostgreSQL. Rows reach a temporary table by COPY, and the server checks each against its column's type."""

import hashlib
from typing import Any

import psycopg
import pyarrow as pa
from pyarrow import types

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.publish.merge import STAGE, Column, Merge
from airflow_llm_provider.publish.postgres_csv import encode
from airflow_llm_provider.publish.table import DatabaseTable
from airflow_llm_provider.publish.values import Unfit, storable
from airflow_llm_provider.sources.schemas import is_list
from airflow_llm_provider.sources.sql.connecting import cause_of
from airflow_llm_provider.sources.sql.postgres import SETTINGS
from airflow_llm_provider.sources.sql.statement import quoted

_NAME_BYTES = 63
_TYPES = {
    pa.bool_(): "boolean",
    pa.int32(): "integer",
    pa.int64(): "bigint",
    pa.float32(): "real",
    pa.float64(): "double precision",
    pa.binary(): "bytea",
    pa.date32(): "date",
    pa.timestamp("us"): "timestamp",
    pa.timestamp("us", "UTC"): "timestamptz",
    pa.uuid(): "uuid",
}
#: The server would take any text for bytes, and drop the time of a day.
_CONVERTED = {"bytea": pa.binary(), "date": pa.date32()}
#: Other types are compared as text, since some have no equality, and in others it overlooks a difference.
_COMPARABLE = {"bool", "int2", "int4", "int8", "float4", "float8", "numeric", "text", "varchar", "bytea", "uuid"}
_COMPARABLE |= {"date", "timestamp", "timestamptz", "jsonb", "vector", "halfvec"}
_COLUMNS = """
select a.attname::text, format_type(a.atttypid, a.atttypmod), a.attnotnull, coalesce(base.typname, own.typname)::text,
       own.typcategory = 'A', nullif(a.attcollation, own.typcollation)::regcollation::text
from pg_attribute a join pg_type own on own.oid = a.atttypid left join pg_type base on base.oid = own.typbasetype
where a.attrelid = to_regclass(%s) and a.attnum > 0 and not a.attisdropped order by a.attnum
"""
_PGVECTOR = "select extnamespace::regnamespace::text from pg_extension where extname = 'vector'"
_COPY = f"copy {STAGE} from stdin (format csv)".encode()
_UNIQUE = """
select array(select attname::text from pg_attribute where attrelid = indrelid and attnum = any(indkey))
from pg_index where indrelid = to_regclass(%s) and indisunique and indisvalid and indpred is null and indexprs is null
"""


class PostgresTable(DatabaseTable):
    _overriding = "overriding system value"

    def __init__(self, connection: psycopg.Connection[Any], parts: list[str], name: str) -> None:
        self._connection, self._sql, self.name = connection, quoted(*map(_short, parts)), name
        #: By a column's name, how its values are spelt: as ``json``, a ``vector``, an ``array`` or plainly.
        self._spellings: dict[str, str] = {}
        connection.isolation_level = psycopg.IsolationLevel.READ_COMMITTED
        connection.execute(f"{SETTINGS}; set local work_mem = '64MB'; set local jit = off")
        # Publishes take turns even while the table is still to be made, and whether or not they name its schema.
        turn = int.from_bytes(hashlib.sha256(parts[-1].encode()).digest()[:8], signed=True)
        connection.execute("select pg_advisory_xact_lock(%s::bigint)", [turn])
        self.columns = [self._column(*row) for row in connection.execute(_COLUMNS, [self._sql])] or None

    def _column(self, name: str, kind: str, required: bool, base: str, array: bool, collation: str | None) -> Column:
        spelling = {"json": "json", "jsonb": "json", "vector": "vector", "halfvec": "vector"}.get(base, "")
        self._spellings[name] = "array" if array else spelling
        as_text = '{}::text collate "C" is distinct from {}::text'
        differs = Column.differs if base in _COMPARABLE and not collation else as_text
        return Column(
            name, f"{kind} collate {collation}" if collation else kind, _CONVERTED.get(base), required, differs
        )

    def new_column(self, name: str, kind: pa.DataType, dimensions: int | None) -> Column:
        if dimensions is None:
            return self._column(_short(name), base := _type_for(kind), False, base, base.endswith("[]"), None)
        spelt = f"{self._vector()}({dimensions})" if dimensions else self._vector()
        return self._column(_short(name), spelt, False, "vector", False, None)

    def _vector(self) -> str:
        try:
            self.ask("create extension if not exists vector")
        except (psycopg.ProgrammingError, psycopg.NotSupportedError, psycopg.errors.UndefinedFile) as error:
            raise InvalidJob(
                f"Making {self.name} with embeddings needs pgvector ({cause_of(error)}). Have CREATE EXTENSION vector "
                "run in the database, or make the table yourself, with a column of the type real[]."
            ) from None
        return f"{self.ask(_PGVECTOR)[0][0]}.vector"

    def ask(self, statement: str) -> list[Any]:
        cursor = self._connection.execute(statement.encode())
        return cursor.fetchall() if cursor.description else []

    def prepare(self, batch: pa.RecordBatch, merge: Merge) -> tuple[bytes, int]:
        spellings = [self._spellings[column.name] for column in merge.columns]
        return encode(super().prepare(batch, merge), spellings, exact={*merge.key, merge.scope})

    def load(self, batch: tuple[bytes, int]) -> None:
        data, dropped = batch
        try:
            with self._connection.transaction(), self._connection.cursor().copy(_COPY) as copy:
                copy.write(data)
        except (psycopg.DataError, psycopg.IntegrityError, psycopg.errors.ProgramLimitExceeded):
            raise Unfit from None
        self.nuls_dropped += dropped

    def _begin(self) -> None:
        if self.columns is not None:
            self.ask(f"lock table {self._sql} in share row exclusive mode")

    def _prepare_joins(self, merge: Merge) -> None:
        planned = (f"c{index}" for index in {*merge.key, merge.scope} if index is not None)
        self.ask(f"analyze {STAGE} (failed, {', '.join(planned)})")

    def _has_unique(self, key: set[str]) -> bool:
        return any(set(columns) <= key for (columns,) in self._connection.execute(_UNIQUE, [self._sql]))

    def _change(self, statement: str) -> int:
        return self._connection.execute(statement.encode()).rowcount

    def _commit(self) -> None:
        self._connection.commit()


def _short(name: str) -> str:
    if len(name.encode()) > _NAME_BYTES:
        raise InvalidJob(f"PostgreSQL would cut the name {name!r} short at {_NAME_BYTES} bytes. Choose a shorter one.")
    return name


def _type_for(kind: pa.DataType) -> str:
    if is_list(kind) and not types.is_nested(kind.value_type):
        return f"{_type_for(kind.value_type)}[]"
    if types.is_nested(kind) or getattr(kind, "extension_name", "") == "arrow.json":
        return "jsonb"
    if types.is_decimal(kind) or kind == pa.uint64():
        return "numeric"
    if types.is_time(kind) or types.is_duration(kind):
        return "time" if types.is_time(kind) else "interval"
    return _TYPES.get(kind if kind == pa.uuid() else storable(kind), "text")
