"""Says which rows are to be erased. It holds only hashes of the values, so that it can be stored."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date, time
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources.columns import find_column


@dataclass(frozen=True)
class Where:
    """A row matches if, in each of these columns, it has one of that column's values."""

    hashes: dict[str, list[str]]

    @classmethod
    def parse(cls, given: object) -> Self:
        if not (isinstance(given, Mapping) and given):
            raise InvalidJob('where must map a column to a value, or to a list of them, such as {"customer": 42}.')
        hashes = {}
        for column, values in given.items():
            values = values if isinstance(values, Sequence | set) and not isinstance(values, str | bytes) else [values]
            # A template that renders to nothing must not erase all the rows that have no value.
            if not values or any(value in (None, "") or isinstance(value, Mapping | list | tuple) for value in values):
                raise InvalidJob(f"The value of {column!r} in where is empty, or is no text or number. Give it one.")
            hashes[str(column)] = sorted(set(map(_hash, values)))
        return cls(hashes)

    def columns_in(self, schema: pa.Schema) -> list[str] | None:
        """Name the columns that must be read, or return None if the schema lacks one."""
        paths = [_path(name, schema) for name in self.hashes]
        return list(dict.fromkeys(path[0] for path in paths)) if all(paths) else None

    def rows_in(self, table: pa.Table) -> list[int]:
        rows = set(range(len(table)))
        for name, hashes in self.hashes.items():
            column, *fields = _path(name, table.schema)
            values, wanted = pc.struct_field(table[column], fields) if fields else table[column], set(hashes)
            rows &= {row for row, value in enumerate(values.to_pylist()) if _has(value, wanted)}
        return sorted(rows)

    def names(self, text: str) -> bool:
        """Say whether a text is one of the values."""
        return any(_hash(text) in hashes for hashes in self.hashes.values())


def as_text(value: object) -> str:
    """Write a value as a person would on a command line."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return value.isoformat() if isinstance(value, date | time) else str(value)


def _hash(value: object) -> str:
    return hashlib.sha256(as_text(value).encode(errors="replace")).hexdigest()[:32]


def _has(value: object, wanted: set[str]) -> bool:
    if isinstance(value, list):
        return any(_has(one, wanted) for one in value)
    return value is not None and _hash(value) in wanted


def _path(name: str, schema: pa.Schema) -> list[str]:
    """Return a column's name, with those of the fields below it if the name is like ``customer.id``."""
    if column := find_column(name, schema):
        return [column]
    first, _, rest = name.partition(".")
    if rest and (column := find_column(first, schema)) and pa.types.is_struct(kind := schema.field(column).type):
        return [column, *below] if (below := _path(rest, pa.schema(list(kind)))) else []
    return []
