"""What Delta Lake and Iceberg share. Rows are staged and compared in a scratch DuckDB, which spills to the disk."""

import fcntl
import os
import shutil
import tempfile
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.memory import give_large_buffers_back
from airflow_llm_provider.publish.duck import insert, type_of
from airflow_llm_provider.publish.merge import STAGE, Column, Merge, MergeCounts
from airflow_llm_provider.publish.table import Table
from airflow_llm_provider.publish.values import fit, storable
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.lake.snapshot import Snapshot
from airflow_llm_provider.sources.schemas import plain

_SPILL = "airflow-llm-publish-"
#: DuckDB works on this many rows at once, however large they are.
_BATCH_ROWS = 2048
_MEMORY = 256 << 20


@contextmanager
def scratch_database() -> Iterator[duckdb.DuckDBPyConnection]:
    """DuckDB's spilt files have names. So their folder is locked, and one that a killed task left is removed."""
    give_large_buffers_back()
    for left in Path(tempfile.gettempdir()).glob(f"{_SPILL}*/spill"):
        with suppress(OSError), _locked(left.parent):
            shutil.rmtree(left.parent)
    with tempfile.TemporaryDirectory(prefix=_SPILL) as folder, _locked(Path(folder)):
        settings: dict[str, Any] = {"threads": 2, "temp_directory": f"{folder}/spill"}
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
        self._staged_rows, self._staged_bytes, self._memory = 0, 0, _MEMORY
        self._files = snapshot.shards() if snapshot else []
        self.columns = schema and [self._column(each.name, plain(each.type), not each.nullable) for each in schema]

    @abstractmethod
    def _commit(self, merge: Merge, counts: MergeCounts) -> None:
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

    def load(self, batch: pa.RecordBatch) -> None:
        self._staged_rows += len(batch)
        self._staged_bytes += batch.nbytes
        self._memory = max(self._memory, 8 * self._bytes_of(_BATCH_ROWS))
        self.ask(f"set memory_limit = '{self._memory}B'")
        insert(self._scratch, STAGE, batch)

    def merge(self, merge: Merge) -> MergeCounts:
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
        self.ask(f"drop table present; drop table {STAGE}; set memory_limit = '{self._memory // 2}B'")
        rows, replaced, gone = self.ask("select count(*), count(file), count(*) filter (gone) from changes")[0]
        counts = MergeCounts(inserted=rows - replaced, updated=replaced - gone, deleted=gone)
        if rows or self.columns is None:
            self._commit(merge, counts)
        return counts

    def _bytes_of(self, rows: int) -> int:
        """Estimate the size of so many staged rows."""
        return self._staged_bytes * rows // self._staged_rows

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
        rows = max(1, min(_BATCH_ROWS, limits.BATCH_BYTES // (self._bytes_of(1) + 1)))
        with closing(self._scratch.cursor()) as cursor:
            batches: Any = cursor.execute("set timezone = 'UTC'").sql(query).to_arrow_reader(rows)
            for batch in batches:
                arrays = batch.columns
                yield {each.name: fit(arrays.pop(0), each.arrow) for each in merge.columns}, arrays

    def _inserted(self, merge: Merge, schema: pa.Schema, defaults: Mapping[str, Any]) -> Iterator[pa.RecordBatch]:
        """Yield the new rows, with all the table's columns."""
        for own, (gone,) in self._changes(merge, "where file is null", "gone"):
            others = (each for each in schema if each.name not in own)
            own |= {each.name: pa.repeat(pa.scalar(defaults.get(each.name), each.type), len(gone)) for each in others}
            yield pa.record_batch([own[name] for name in schema.names], schema)

    def _rewritten(self, file: int, merge: Merge, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        """Yield the rows that a data file is to have. A changed row keeps the columns that aren't published."""
        for first, batch in self._rows_of(file, schema):
            clauses = f"where file = {file} and position >= {first} and position < {first + len(batch)}"
            kept = set(range(len(batch)))
            for own, (positions, gone) in self._changes(merge, clauses, f"position - {first}", "gone"):
                kept.difference_update(positions.to_pylist())
                old = batch.take(positions)
                new = pa.record_batch([own.get(name, old[name]) for name in schema.names], schema)
                yield new.filter(pc.invert(gone))
            yield batch.take(pa.array(sorted(kept), pa.int64()))
