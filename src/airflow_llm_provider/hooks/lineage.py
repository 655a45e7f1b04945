"""Names a source's or a publish's tables as Airflow's own providers do, so that lineage and assets join up."""

from typing import Any
from urllib.parse import quote, urlsplit

from airflow_llm_provider.hooks.connections import connection
from airflow_llm_provider.hooks.databases import hook_of
from airflow_llm_provider.sources import SQL, Iceberg
from airflow_llm_provider.sources.spec import SourceSpec
from airflow_llm_provider.sources.sql.statement import name_parts

#: OpenLineage's namespace and name of a dataset.
Name = tuple[str, str]


def dataset_names(source: list[str] | SourceSpec) -> list[Name]:
    if isinstance(source, SQL):
        return _tables(source)
    if isinstance(source, Iceberg) and source.catalog_conn_id:
        return [(f"iceberg://{source.catalog_conn_id}", str(source))]
    if isinstance(source, list):
        return list(map(_files, source))
    inner = [each for each in vars(source).values() if isinstance(each, SourceSpec)]
    return [name for each in inner for name in dataset_names(each)] if inner else dataset_names(source.urls())


def asset_uri(table: SourceSpec) -> str:
    """Return a table's URI. PostgreSQL's is that of Airflow's provider, ``postgres://host:port/db/schema/table``."""
    if not isinstance(table, SQL):
        return next(iter(table.urls()), None) or "/".join(dataset_names(table)[0])
    namespace, parts = _place(connection(table.conn_id), name_parts(str(table.table)))
    return "/".join([namespace, *(quote(part, safe="") for part in parts)])


def _files(url: str) -> Name:
    address = urlsplit(url)
    return (
        (f"{address.scheme}://{address.netloc}", address.path.lstrip("/") or "/") if address.scheme else ("file", url)
    )


def _tables(source: SQL) -> list[Name]:
    found = connection(source.conn_id)
    tables = [name_parts(source.table)] if source.table else _parsed(source)
    return [(namespace, ".".join(parts)) for namespace, parts in (_place(found, each) for each in tables)]


def _parsed(source: SQL) -> list[list[str]]:
    """Find the tables that a query reads, with the parser that the OpenLineage provider brings."""
    from openlineage_sql import parse

    try:
        tables = parse([source.statement().text()]).in_tables
    except RuntimeError:  # It doesn't know every dialect.
        return []
    return [list(filter(None, (table.database, table.schema, table.name))) for table in tables]


def _place(found: Any, parts: list[str]) -> tuple[str, list[str]]:
    """Return a database's namespace, and a table's name there in full."""
    if found.conn_type == "postgres":
        defaults = [found.schema or found.login or "postgres", "public"]
        return f"postgres://{found.host or 'localhost'}:{found.port or 5432}", [*defaults[: 3 - len(parts)], *parts]
    if found.conn_type in ("sqlite", "duckdb"):
        return f"{found.conn_type}://{found.host}", parts
    hook = hook_of(found)
    if (about := hook.get_openlineage_database_info(found)) is None:
        return f"{found.conn_type}://{found.host or found.conn_id}", parts
    defaults = [about.database, hook.get_openlineage_default_schema()]
    if not about.database:
        defaults = [defaults[1] or found.schema]
    full = [*defaults[: max(0, len(defaults) + 1 - len(parts))], *parts]
    return f"{about.scheme}://{about.authority}", [about.normalize_name_method(part) for part in full if part]
