"""What Delta Lake and Iceberg share. Rows are staged and compared in a scratch DuckDB, which spills to the disk."""

import fcntl
import os
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from airflow_llm_provider.publish.duck import insert, type_of
from airflow_llm_provider.publish.merge import STAGE, Column, Counts, Merge
from airflow_llm_provider.publish.table import Table, fitted
from airflow_llm_provider.publish.values import fit, storable
from airflow_llm_provider.sources.lake.snapshot import Snapshot
from airflow_llm_provider.sources.schemas import plain

_SPILL = "airflow-llm-publish-"
_BATCH_ROWS = 2048


@contextmanager
def scratch_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """DuckDB's spilt files have names. So their folder is locked, and one that a killed task left is removed."""
    for left in Path(tempfile.gettempdir()).glob(f"{_SPILL}*/spill"):
        with suppress(OSError), _locked(left.parent):
            shutil.rmtree(left.parent)
    with tempfile.TemporaryDirectory(prefix=_SPILL) as folder, _locked(Path(folder)):
        settings: dict[str, Any] = {"memory_limit": "256MB", "threads": 2, "temp_directory": f"{folder}/spill"}
        with closing(duckdb.connect(":memory:", config=settings | {"preserve_insertion_order": False})) as database:
            yield database.execute("set timezone = 'UTC'; set enable_progress_bar = false")


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


class LakeTable(Table):
    """:param snapshot: The table's rows as they are now, if it has any."""

    def __init__(
        self, scratch: duckdb.DuckDBPyConnection, name: str, schema: pa.Schema | None, snapshot: Snapshot | None
    ) -> None:
        self._scratch, self.name, self._snapshot = scratch, name, snapshot
        self._files = snapshot.shards() if snapshot else []
        self.columns = schema and [self._column(each.name, plain(each.type), not each.nullable) for each in schema]

    @abstractmethod
    def _commit(self, merge: Merge, counts: Counts) -> None:
        """Write the scratch table ``changes`` as one commit, or raise ``Overtaken`` if any other came first.

        It has the stage's columns, the number of the data ``file`` and the ``position`` of the row that is replaced,
        which are null for a new row, and whether that row is ``gone``.
        """

    def _column(self, name: str, kind: pa.DataType, required: bool) -> Column:
        return Column(name, type_of(self._scratch, kind), kind, required)

    def new_column(self, name: str, kind: pa.DataType, dimensions: int | None) -> Column:
        return self._column(name, storable(kind), False)

    def ask(self, statement: str) -> list[Any]:
        return self._scratch.execute(statement).fetchall()

    def load(self, batch: pa.RecordBatch, merge: Merge) -> None:
        insert(self._scratch, STAGE, fitted(batch, merge))

    def merge(self, merge: Merge) -> Counts:
        self._load_present(merge)
        # There the table's columns are named as the stage's, so that none is taken for one of ours.
        inner = replace(merge, columns=[replace(each, name=f"c{index}") for index, each in enumerate(merge.columns)])
        inner.refuse_repeats_in(self.ask, "present", self.name)
        match, changed, new, doomed = inner.changes(self.ask, "present", self.name)
        self.ask(f"create table changes as select {merge.staged}, t.file, t.position, false as gone {new}")
        self.ask(
            f"insert into changes select {merge.staged}, t.file, t.position, false "
            f"from present t join {STAGE} s on {match} where {changed}"
        )
        self.ask(f"insert into changes select t.*, true from present t where {doomed or 'false'}")
        self.ask(f"drop table present; drop table {STAGE}")
        rows, replaced, gone = self.ask("select count(*), count(file), count(*) filter (gone) from changes")[0]
        counts = Counts(inserted=rows - replaced, updated=replaced - gone, deleted=gone)
        if rows or self.columns is None:
            self._commit(merge, counts)
        return counts

    def _load_present(self, merge: Merge) -> None:
        self.ask(f"create table present as select {merge.staged}, 0 as file, place as position from {STAGE} s limit 0")
        schema = pa.schema((column.name, column.arrow) for column in merge.columns)
        for file in range(len(self._files)):
            for position, batch in self._rows_of(file, schema):
                places = [pa.repeat(file, len(batch)), pa.array(range(position, position + len(batch)), pa.int64())]
                names = list(map(str, range(batch.num_columns + 2)))
                insert(self._scratch, "present", pa.record_batch([*batch.columns, *places], names))

    def _rows_of(self, file: int, schema: pa.Schema) -> Iterator[tuple[int, pa.RecordBatch]]:
        """Yield a data file's live rows, each batch with the position of its first."""
        assert self._snapshot
        position = 0
        for batch in self._snapshot.read(self._files[file], schema):
            yield position, batch
            position += len(batch)

    def _changes(
        self, merge: Merge, clauses: str, *others: str
    ) -> Iterator[tuple[dict[str, pa.Array], list[pa.Array]]]:
        """Yield the published columns of some changes by their names, and these other columns of theirs."""
        query = f"select {', '.join([merge.staged, *others])} from changes s {clauses}"
        with closing(self._scratch.cursor()) as cursor:
            batches: Any = cursor.execute("set timezone = 'UTC'").sql(query).to_arrow_reader(_BATCH_ROWS)
            for batch in batches:
                arrays = batch.columns
                yield {each.name: fit(arrays.pop(0), each.arrow) for each in merge.columns}, arrays
