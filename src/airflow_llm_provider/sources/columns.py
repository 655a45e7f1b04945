"""The one rule for matching a name that a user typed to a column."""

import re
from collections.abc import Collection

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob, nearest
from airflow_llm_provider.sources.roles import has_role


def folded(name: str) -> str:
    return name.strip().casefold()


def words(name: str) -> tuple[str, ...]:
    return tuple(re.split(r"[\s_-]+", folded(name)))


def find_column(name: str, schema: pa.Schema) -> str | None:
    """Return the column of exactly that name, or else the only one that differs in letter case or word separators."""
    if name in schema.names:
        return name
    for spelling in (folded, words):
        if len(alike := [column for column in schema.names if spelling(column) == spelling(name)]) == 1:
            return str(alike[0])
    return None


def require_column(name: str, schema: pa.Schema, argument: str) -> str:
    if (column := find_column(name, schema)) is None:
        raise InvalidJob(f"{argument} names the column {name!r}, which the source lacks. {nearest(name, schema.names)}")
    return column


def only_columns(schema: pa.Schema, names: Collection[str] | None) -> pa.Schema:
    """Keep the columns that any of these folded names could mean. None stands for all."""
    found = {find_column(name, schema) for name in names or ()}
    found |= {field.name for field in schema if has_role(field)}
    kept = [field for field in schema if names is None or folded(field.name) in names or field.name in found]
    return pa.schema(kept, schema.metadata)
