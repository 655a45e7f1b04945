"""A database's table or query. Dag files import this module, so the readers beside it load only when a task runs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources.spec import SourceSpec
from airflow_llm_provider.sources.sql.login import DatabaseId
from airflow_llm_provider.sources.sql.statement import Statement, name_parts

if TYPE_CHECKING:
    from airflow_llm_provider.sources.base import Source, Surroundings


@dataclass(kw_only=True)
class SQL(SourceSpec):
    """A query or a table as a job's ``source``, or a table to publish to.

    :param conn_id: A Connection that has a ``DbApiHook``, or one of the type ``duckdb``.
    :param query: One statement that returns rows. It names a parameter as ``:name``.
    :param table: In place of a query, a table's exact name, or ``schema.table``.
    :param parameters: The values of the query's parameters, which are bound and never pasted in.
    """

    kind = "sql"

    conn_id: str
    query: str | None = None
    table: str | None = None
    parameters: Mapping[str, Any] | None = None

    def checked(self) -> Self:
        if bool(self.query and self.query.strip()) == bool(self.table):
            raise InvalidJob("SQL takes either a query or a table. Give one of the two.")
        if self.table:
            name_parts(self.table)
            if self.parameters:
                raise InvalidJob("SQL takes parameters only with a query. Write one, or leave them out.")
        return self

    def conn_ids(self) -> list[str]:
        return [DatabaseId(self.conn_id)]

    def statement(self) -> Statement:
        return Statement(self.query, self.table, self.parameters or {})

    def open(self, surroundings: Surroundings) -> Source:
        from airflow_llm_provider.sources.sql.source import QuerySource

        return QuerySource(self.statement(), surroundings.logins[self.conn_id], surroundings)
