"""The rules by which staged rows change a table, in the SQL that PostgreSQL, SQLite and DuckDB share.

The stage has the published columns as ``c0``, ``c1`` and so on, and each row's ``place`` in the results and whether it
has ``failed``. In a statement, ``t`` is the table and ``s`` is the stage.
"""

import logging
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.sources.sql.statement import quoted

log = logging.getLogger(__name__)

STAGE, _SCOPES = "airflow_llm_stage", "airflow_llm_scopes"

#: Runs a statement, and returns its rows.
Ask = Callable[[str], list[Any]]


@dataclass(frozen=True)
class Column:
    """A column of the table."""

    name: str
    #: Its type, as a statement spells it.
    type: str
    #: The type that its values are given before they are sent. With None, the database converts them.
    arrow: pa.DataType | None = None
    required: bool = False
    #: The condition that two of its values differ.
    differs: str = "{} is distinct from {}"


class MergeCounts(NamedTuple):
    inserted: int = 0
    updated: int = 0
    deleted: int = 0


class Changes(NamedTuple):
    """Conditions for the rows that change."""

    #: A row of ``t`` and one of ``s`` have the same key.
    match: str
    #: Such a row is to be replaced.
    changed: str
    #: This is a FROM and a WHERE clause, for the rows of ``s`` that are to be inserted.
    new: str
    #: A row of ``t`` is to be deleted. It is None if there is no such row.
    doomed: str | None


@dataclass(frozen=True)
class Merge:
    """The roles of columns are given by their positions."""

    columns: Sequence[Column]
    key: Sequence[int]
    version: int | None
    deletes: bool
    scope: int | None
    max_delete_share: float
    #: A row that differs only in these is unchanged.
    uncompared: Collection[int]

    @property
    def staged(self) -> str:
        return ", ".join(f"s.c{index}" for index in range(len(self.columns)))

    def stage(self) -> str:
        columns = ", ".join(f"c{index} {column.type}" for index, column in enumerate(self.columns))
        return f"create temporary table {STAGE} ({columns}, place bigint, failed boolean)"

    def definition(self) -> str:
        """Return what ``create table`` has in its brackets."""
        columns = (f"{quoted(each.name)} {each.type}{' not null' * each.required}" for each in self.columns)
        return f"{', '.join(columns)}, primary key ({', '.join(quoted(self.columns[at].name) for at in self.key)})"

    def repeated(self, ask: Ask) -> tuple[int, int] | None:
        """Find the places of two staged rows that the table would take for one."""
        key = [f"c{index}" for index in self.key]
        found = ask(f"select min(place), max(place) from {STAGE} {_repeating(key)}")
        return (found[0][0], found[0][1]) if found else None

    def refuse_repeats_in(self, ask: Ask, table: str, name: str) -> None:
        if ask(f"select 1 from {table} t {_repeating([self._own(index) for index in self.key])}"):
            raise InvalidJob(
                f"{name} has several rows with one value of the key, so the key doesn't say which row is meant. "
                "Name all the columns of the table's key in key, or remove the repeated rows."
            )

    def changes(self, ask: Ask, table: str, name: str) -> Changes:
        """Work out the conditions, and refuse to delete too much. Nothing is written yet."""
        match = " and ".join(f"{self._own(index)} = s.c{index}" for index in self.key)
        differences = [
            column.differs.format(self._own(index), f"s.c{index}")
            for index, column in enumerate(self.columns)
            if index not in self.key and index not in self.uncompared
        ]
        changed = f"not s.failed and ({' or '.join(differences) or 'false'})"
        if self.version is not None:
            changed += f" and ({self._own(self.version)} is null or {self._own(self.version)} <= s.c{self.version})"
        insertable, deletable = self._where_current(ask, table, name) if self.deletes else ("true", "false")
        new = f"from {STAGE} s left join {table} t on {match} "
        new += f"where {self._own(self.key[0])} is null and not s.failed and {insertable}"
        keyed = " and ".join(f"{self._own(index)} is not null" for index in self.key)
        doomed = f"{deletable} and {keyed} and not exists (select 1 from {STAGE} s where {match})"
        if not (deleted := self.deletes and ask(f"select count(*) from {table} t where {doomed}")[0][0]):
            return Changes(match, changed, new, None)
        if deleted > self.max_delete_share * (rows := ask(f"select count(*) from {table}")[0][0]):
            raise InvalidInput(
                f"This would delete {deleted:,} of the {rows:,} rows of {name}, which is more than max_delete_share, "
                f"{self.max_delete_share:g}. Nothing was written. If the results are complete, raise that limit."
            )
        return Changes(match, changed, new, doomed)

    def _where_current(self, ask: Ask, table: str, name: str) -> tuple[str, str]:
        """Say where rows may be inserted, and where deleted.

        Where the table has a later version than the results, it is the table that knows which rows exist.
        """
        stale = "The results are older than %s, by version_column. So no row is inserted or deleted there."
        if self.scope is None:
            newer = f"select 1 from {table} t where {self._own(self.version or 0)} > "
            if self.version is not None and ask(f"{newer}(select max(c{self.version}) from {STAGE}) limit 1"):
                log.info(stale, name)
                return "false", "false"
            return "true", "true"
        scope, version = f"c{self.scope}", self.version
        # A failed row without a whole key, such as a file that couldn't be read, may stand for any row of its scope.
        keyless = " or ".join(f"c{index} is null" for index in self.key)
        ask(
            f"create temporary table {_SCOPES} as select {scope} as scope, false as stale, "
            f"max(case when {keyless} then 1 else 0 end) as keyless"
            f"{'' if version is None else f', max(c{version}) as newest'} from {STAGE} group by {scope}"
        )
        if version is not None:
            ask(
                f"update {_SCOPES} set stale = true where scope in (select n.scope from {_SCOPES} n join {table} t "
                f"on {self._own(self.scope)} = n.scope where {self._own(version)} > n.newest)"
            )
            if count := ask(f"select count(*) from {_SCOPES} where stale")[0][0]:
                log.info(stale, f"{name} for {count:,} value(s) of the column in delete_missing")
        current = f"select scope from {_SCOPES} where not stale"
        return f"s.{scope} in ({current})", f"{self._own(self.scope)} in ({current} and keyless = 0)"

    def _own(self, index: int) -> str:
        return f"t.{quoted(self.columns[index].name)}"


def _repeating(key: Sequence[str]) -> str:
    whole = " and ".join(f"{column} is not null" for column in key)
    return f"where {whole} group by {', '.join(key)} having count(*) > 1 limit 1"
