"""Opens the table that results are published to."""

from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

from airflow_llm_provider.errors import InvalidJob, needs_extra
from airflow_llm_provider.publish.spec import Publication
from airflow_llm_provider.publish.table import Table
from airflow_llm_provider.sources import SQL, Delta
from airflow_llm_provider.sources.sql.connecting import connect, explaining
from airflow_llm_provider.sources.sql.statement import name_parts
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login


@contextmanager
def open_table(publication: Publication, logins: Mapping[str, Login]) -> Iterator[Table]:
    if isinstance(to := publication.to, SQL):
        with _in_database(str(to.table), logins[to.conn_id]) as table:
            yield table
        return
    storage = Storage(logins.get(publication.to_conn_id or ""))
    with needs_extra(to.kind, f"The table {to}"), explaining(f"Can't publish to {to}"):
        from airflow_llm_provider.publish.lake import scratch_database

        with scratch_database() as scratch:
            if isinstance(to, Delta):
                from airflow_llm_provider.publish.delta import DeltaLakeTable

                yield DeltaLakeTable(scratch, str(to), storage)
            else:
                from airflow_llm_provider.publish.iceberg import IcebergTable

                yield IcebergTable(scratch, str(to), logins[str(to.catalog_conn_id)], storage)


@contextmanager
def _in_database(table: str, login: Login) -> Iterator[Table]:
    if login.conn_type not in ("postgres", "sqlite", "duckdb"):
        raise InvalidJob(
            f"Results can be published to a Connection of the type postgres, sqlite or duckdb, and {login.conn_id!r} "
            f"has the type {login.conn_type!r}. Load the destination's Parquet files with that database's own tools."
        )
    parts, name = name_parts(table), f"the table {table!r} on Connection {login.conn_id!r}"
    with explaining(f"Can't publish to {name}", login), closing(connect(login)) as connection:
        if login.conn_type == "postgres":
            from airflow_llm_provider.publish.postgres import PostgresTable

            yield PostgresTable(connection, parts, name)
        elif login.conn_type == "sqlite":
            from airflow_llm_provider.publish.sqlite import SqliteTable

            yield SqliteTable(connection, parts, name)
        else:
            from airflow_llm_provider.publish.duck import DuckTable

            yield DuckTable(connection, parts, name)
