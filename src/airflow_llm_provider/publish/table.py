"""What a publish needs of a table. Rows are first staged beside it, where they are checked, and then merged in."""

from abc import ABC, abstractmethod
from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.publish.merge import STAGE, Column, Merge, MergeCounts
from airflow_llm_provider.publish.values import fit
from airflow_llm_provider.sources.sql.statement import quoted


class Overtaken(StorageError):
    """Another writer changed the table first. Nothing was written, and the publish can start again."""


class Table(ABC):
    """It is closed without a change unless ``merge`` has returned."""

    #: What messages call it.
    name: str
    #: Its columns, or None if it is still to be made.
    columns: list[Column] | None
    #: The NUL characters that were left out of its texts.
    nuls_dropped = 0

    @abstractmethod
    def new_column(self, name: str, kind: pa.DataType, dimensions: int | None) -> Column:
        """Choose the column for a result's values. An embedding has ``dimensions``, which are 0 if unknown."""

    @abstractmethod
    def ask(self, statement: str) -> list[Any]:
        """Run a statement where the stage is, and return its rows."""

    def prepare(self, batch: pa.RecordBatch, merge: Merge) -> Any:
        """Make what ``load`` takes, or raise ``Unfit``. This runs on another thread, so it uses no connection."""
        for index, column in enumerate(merge.columns):
            if column.arrow is not None:
                batch = batch.set_column(index, f"c{index}", fit(batch.column(index), column.arrow))
        return batch

    @abstractmethod
    def load(self, batch: Any) -> None:
        """Add rows to the stage, or raise ``Unfit`` and stay ready for more."""

    @abstractmethod
    def merge(self, merge: Merge) -> MergeCounts:
        """Make the table if it is missing, and change it, all at once."""


class DatabaseTable(Table):
    """A table in the same database as its stage, and so changed by statements in one transaction."""

    #: Its name, as a statement spells it.
    _sql: str
    #: What stands between the columns and the rows of an ``insert``.
    _overriding = ""

    @abstractmethod
    def _change(self, statement: str) -> int:
        """Run a statement, and return the number of rows that it changed."""

    def _begin(self) -> None:
        """Keep other writers out from here on, unless opening the table has done that."""

    def _prepare_joins(self, merge: Merge) -> None:
        """Help the database to join the stage with the table."""

    def _has_unique(self, key: set[str]) -> bool:
        """Say whether an index is known to keep these columns' values from repeating."""
        return False

    def merge(self, merge: Merge) -> MergeCounts:
        table, names = self._sql, [quoted(column.name) for column in merge.columns]
        insert = f"insert into {table} ({', '.join(names)}) {self._overriding} select {merge.staged}"
        self._begin()
        if self.columns is None:
            self.ask(f"create table {table} ({merge.definition()})")
        if not self.ask(f"select 1 from {table} limit 1"):
            counts = MergeCounts(inserted=self._change(f"{insert} from {STAGE} s where not s.failed"))
        else:
            self._prepare_joins(merge)
            if not self._has_unique({merge.columns[index].name for index in merge.key}):
                merge.refuse_repeats_in(self.ask, table, self.name)
            match, changed, new, doomed = merge.changes(self.ask, table, self.name)
            values = ", ".join(f"{name} = s.c{index}" for index, name in enumerate(names) if index not in merge.key)
            update = f"update {table} as t set {values} from {STAGE} s where {match} and {changed}"
            deleted = self._change(f"delete from {table} as t where {doomed}") if doomed else 0
            updated = self._change(update) if values else 0
            counts = MergeCounts(self._change(f"{insert} {new}"), updated, deleted)
        self._commit()
        return counts

    def _commit(self) -> None:
        self.ask("commit")
