"""Matches the results' columns to the table's, and brings the rows into the stage, where bad ones are found."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.errors import InvalidInput, InvalidJob, nearest
from airflow_llm_provider.publish.merge import Column, Merge
from airflow_llm_provider.publish.results import Path, Results
from airflow_llm_provider.publish.spec import Publication
from airflow_llm_provider.publish.table import Table
from airflow_llm_provider.publish.values import Unfit
from airflow_llm_provider.sources.columns import find_column

T = TypeVar("T")


class Staging:
    def __init__(self, publication: Publication, results: Results, table: Table) -> None:
        self._results, self._table = results, table
        self._columns: list[Column] = []
        #: Where each column's values are in the results.
        self.paths: list[Path] = []
        listed = publication.columns
        for name, source in ({name: name for name in results.schema.names} if listed is None else listed).items():
            self._add(name, source, "columns")
        key = list(dict.fromkeys(self._position(name, "key") for name in publication.key))
        version = self._position(name, "version_column") if (name := publication.version_column or "") else None
        scope = self._position(name, "delete_missing") if (name := publication.scope or "") else None
        if version is not None:
            self._refuse_numbers_as_text(self._columns[version], self.paths[version])
        #: These say which row is meant, so even a failed row has them staged.
        self._roles = {index for index in (*key, version, scope) if index is not None}
        self.merge = Merge(
            columns=[replace(each, required=each.required or at in key) for at, each in enumerate(self._columns)],
            key=key,
            version=version,
            deletes=bool(publication.delete_missing),
            scope=scope,
            max_delete_share=publication.max_delete_share,
            # A row's id is its place in tonight's source, which moves whenever a row before it does.
            uncompared={at for at, path in enumerate(self.paths) if path == (f"{results.prefix}row_id",)} - self._roles,
        )

    def _refuse_numbers_as_text(self, version: Column, path: Path) -> None:
        kind = self._results.find(".".join(path), "version_column")[1]
        is_number = pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)
        if is_number and version.type.strip('"').lower().startswith(("text", "char", "varchar")):
            raise InvalidJob(
                f"version_column is a number, which {self._table.name} would hold as text, where 9 is later than 10. "
                f"Give {version.name!r} a numeric type in the table, or cast it to an integer in the job's source."
            )

    def _position(self, name: str, argument: str) -> int:
        names = [column.name for column in self._columns]
        if (found := _among(name, names if self._table.columns is None else self._names())) not in names:
            return self._add(name, name, argument)
        return names.index(str(found))

    def _names(self) -> list[str]:
        return [column.name for column in self._table.columns or ()]

    def _add(self, name: str, source: str, argument: str) -> int:
        path, kind = self._results.find(source, argument)
        if not name or "\0" in name:
            raise InvalidJob(f"{name!r} can't be the name of a table's column. Give it another in columns.")
        if self._table.columns is None:
            column = self._table.new_column(name, kind, self._results.dimensions(path))
        elif found := _among(name, self._names()):
            column = self._table.columns[self._names().index(found)]
        else:
            raise InvalidJob(
                f"There is no column {name!r} in {self._table.name}. {nearest(name, self._names())} Add it to the "
                "table, or say in columns which of the table's columns get which results."
            )
        if any(each.name == column.name for each in self._columns):
            raise InvalidJob(f"Two results would go into the column {column.name!r}. Name it once in columns.")
        self._columns.append(column)
        self.paths.append(path)
        return len(self.paths) - 1

    def load(self, check_stop: Callable[[], None]) -> int:
        """Stage and check every row, and return the number of those that have failed."""
        failures = 0
        self._table.ask(self.merge.stage())
        for batch, prepared in _one_ahead((batch, self._prepared(batch)) for batch in self._batches()):
            check_stop()
            if not self._loads(prepared):
                raise self._unfit(batch)
            failures += batch["failed"].true_count
        if places := self.merge.repeated(self._table.ask):
            key = ", ".join(repr(self._columns[index].name) for index in self.merge.key)
            raise InvalidInput(
                f"The key {key} repeats in the results: {' and '.join(map(self._results.row_name, places))} have the "
                "same. Nothing was written. Add a column to key, or remove the repeated rows from the job's source."
            )
        return failures

    def _batches(self) -> Iterator[pa.RecordBatch]:
        """Yield the results with the stage's columns."""
        place, names = 0, [*(f"c{index}" for index in range(len(self.paths))), "place", "failed"]
        for columns, failed in self._results.batches(self.paths):
            self._refuse_nulls(columns, failed, place)
            rows = pc.cumulative_sum(pa.repeat(1, len(failed)), start=-1)
            if failed.true_count:
                answered = pc.if_else(failed, None, rows)
                columns = [each if at in self._roles else each.take(answered) for at, each in enumerate(columns)]
            yield pa.record_batch([*columns, pc.add(rows, place), failed], names)
            place += len(failed)

    def _refuse_nulls(self, columns: list[pa.Array], failed: pa.Array, place: int) -> None:
        for index, (column, values) in enumerate(zip(self.merge.columns, columns, strict=True)):
            if values.null_count and (column.required or index in self._roles):
                # Without its key, a failed row can't keep its last value from being deleted.
                always = index in self.merge.key and self.merge.deletes and self.merge.scope is None
                nulls = values.is_null() if always else pc.and_not(values.is_null(), failed)
                if nulls.true_count:
                    row = self._results.row_name(place + pc.index(nulls, True).as_py())
                    role = "the key" if index in self.merge.key else "the column"
                    raise InvalidInput(
                        f"In {row}, {role} {column.name!r} is null, and it needs a value. Nothing was written. "
                        "Fill it in or leave the row out in the job's source."
                    )

    def _prepared(self, batch: pa.RecordBatch) -> Any:
        try:
            return self._table.prepare(batch, self.merge)
        except Unfit:
            return None

    def _loads(self, prepared: Any) -> bool:
        try:
            if prepared is not None:
                self._table.load(prepared)
        except Unfit:
            return False
        return prepared is not None

    def _unfit(self, batch: pa.RecordBatch) -> InvalidInput:
        """Find the row and the column by halving, since a database's own message would quote the value."""
        while len(batch) > 1:
            half = len(batch) // 2
            batch = batch[half:] if self._loads(self._prepared(batch[:half])) else batch[:half]
        row = self._results.row_name(batch["place"][0].as_py())
        for index, column in enumerate(self._columns):
            value, batch = batch.column(index), batch.set_column(index, f"c{index}", pa.nulls(1))
            if self._loads(self._prepared(batch)):
                sized = pa.types.is_nested(value.type) and not pa.types.is_struct(value.type)
                what = f"{len(value[0]):,} items" if sized else f"the type {value.type}"
                return InvalidInput(
                    f"The column {column.name!r} of {self._table.name} is {column.type}, and can't hold the value of "
                    f"{'.'.join(self.paths[index])} in {row}, which has {what}. Nothing was written. "
                    "Change the column's type, or mend that row."
                )
        return InvalidInput(f"The types of the columns of {self._table.name} refuse {row}. Nothing was written.")


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Make the next batch while the database is busy with this one."""
    with ThreadPoolExecutor(1) as reader:
        coming = reader.submit(next, items, None)
        while (item := coming.result()) is not None:
            coming = reader.submit(next, items, None)
            yield item


def _among(name: str, names: list[str]) -> str | None:
    return find_column(name, pa.schema((each, pa.null()) for each in names))
