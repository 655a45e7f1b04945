"""A query as a source. Its rows are streamed once into a copy, and the job runs on that."""

import hashlib
import logging
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import closing

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.errors import InvalidInput, ProviderError, StorageError
from airflow_llm_provider.scratch import Scratch
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.base import Layout, Pin, Shard, Source, Surroundings
from airflow_llm_provider.sources.batches import conform
from airflow_llm_provider.sources.schemas import plain_schema, unify
from airflow_llm_provider.sources.sql import copies
from airflow_llm_provider.sources.sql.connecting import connect, explaining
from airflow_llm_provider.sources.sql.copies import Copy, Record
from airflow_llm_provider.sources.sql.cursors import Batches, from_cursor, from_duckdb, unreadable
from airflow_llm_provider.sources.sql.statement import Statement
from airflow_llm_provider.storage import join
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)

_KIND = "sql"
_FILE_BYTES, _GROUP_ROWS = 4 * limits.BATCH_BYTES, 10_000


class QuerySource(Source):
    def __init__(self, statement: Statement, login: Login, surroundings: Surroundings) -> None:
        self._statement, self._login, self._around = statement, login, surroundings
        self._storage, self._folder = surroundings.copies_storage, surroundings.copies
        asked = repr((statement.text(), sorted(statement.parameters.items()), surroundings.first_rows))
        self._id = f"{self} ({hashlib.sha256(asked.encode()).hexdigest()[:12]})"
        self._copy: Copy | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        what = f"the table {self._statement.table!r}" if self._statement.table else "the query"
        return f"{what} on Connection {self._login.conn_id!r}"

    def stay_at(self, pin: Pin) -> bool:
        if (pin.kind, pin.table) == (_KIND, self._id):
            for number, _, copy in copies.whole_copies(self._storage, self._folder, self._id):
                if number == pin.snapshot:
                    self.pin, self._copy = pin, copy
        return self.pin == pin

    def shards(self) -> list[Shard]:
        return self._copied().shards()

    def describe(self, shard: Shard) -> Layout:
        return self._copied().describe(shard)

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        return self._copied().read(shard, schema, start=start, stop=stop)

    def explain_no_rows(self, shards: int) -> str:
        return f"There are no rows in {self}."

    def tidy(self) -> None:
        if self.pin and not self._around.scratch_only:
            copies.remove_copies(self._storage, self._folder, but=join(self._folder, str(self.pin.snapshot)))

    def _copied(self) -> Copy:
        with self._lock:
            self._copy = self._copy or self._query()
            return self._copy

    def _query(self) -> Copy:
        """Copy the rows. If an earlier copy has the same ones, in whatever order, that one is used."""
        log.info("Copying the rows of %s.", self)
        number, began = time.time_ns() // 1000, time.monotonic()
        folder = join(self._folder or str(self), str(number))
        try:
            copy, rows = self._write(folder)
        except ProviderError as error:
            if not (self._around.scratch_only or isinstance(error, StorageError)):
                self._discard(folder)
            raise
        log.info("Copied %s rows in %.1f s.", f"{rows:,}", time.monotonic() - began)
        earlier = list(copies.whole_copies(self._storage, self._folder, self._id)) if self._folder else []
        alike = [(each, old) for each, record, old in earlier if record.rows == rows]
        digest = copies.rows_digest(copy) if alike else None
        if same := next(((each, old) for each, old in alike if copies.rows_digest(old) == digest), None):
            log.info("They are the rows of the copy that is in %s already.", self._folder)
            self._discard(folder)
            number, copy = same
        elif rows and not self._around.scratch_only:
            record = Record(statement=self._id, files=len(copy.found), rows=rows)
            self._storage.write(join(folder, copies.RECORD), msgspec.json.encode(record))
        self.pin = Pin(_KIND, self._id, number)
        return copy

    def _discard(self, folder: str) -> None:
        if not self._around.scratch_only:
            copies.remove_copies(self._storage, folder)

    def _write(self, folder: str) -> tuple[Copy, int]:
        scratch, unstored, rows = Scratch(), Copy(self._storage, [folder]), 0
        with closing(self._batches()) as batches:
            for index, table in enumerate(_files(batches, str(self))):
                name, data, rows = f"rows-{index:06}.parquet", _parquet(table), rows + len(table)
                if self._around.scratch_only:
                    unstored.kept[name] = scratch.keep(data)
                    unstored.found.append(Shard(name, join(folder, name), len(data), hashlib.sha256(data).hexdigest()))
                else:
                    self._storage.write(join(folder, name), data)
        return unstored if self._around.scratch_only or not rows else copies.stored_copy(self._storage, folder), rows

    def _batches(self) -> Batches:
        login, left = self._login, self._around.first_rows
        with explaining(f"Can't read {self}", login), closing(connect(login, read_only=True)) as connection:
            if login.conn_type == "postgres":
                from airflow_llm_provider.sources.sql.postgres import from_postgres

                batches = from_postgres(connection, self._statement)
            elif login.conn_type == "duckdb":
                batches = from_duckdb(connection, self._statement)
            else:
                batches = from_cursor(connection, self._statement, login.conn_type)
            with closing(batches):
                for batch in batches:
                    yield batch[:left]
                    if left is not None and (left := left - len(batch)) <= 0:
                        return


def _files(batches: Iterable[pa.RecordBatch], where: str) -> Iterator[pa.Table]:
    """Gather batches into the table of each file. A file's types are never narrower than those before it."""
    held: list[pa.RecordBatch] = []
    schema, latest, size = pa.schema([]), None, 0

    def table() -> pa.Table:
        shard = Shard("", where, 0, "")
        return pa.Table.from_batches([each if each.schema == schema else conform(each, schema, shard) for each in held])

    for batch in batches:
        if batch.schema != latest:
            latest, schema = batch.schema, _widened(schema, plain_schema(batch.schema, where))
        held.append(batch)
        if (size := size + batch.get_total_buffer_size() + len(batch)) >= _FILE_BYTES:
            yield table()
            held, size = [], 0
    if held:
        yield table()


def _widened(schema: pa.Schema, other: pa.Schema) -> pa.Schema:
    for before, after in zip(schema, other, strict=False):
        try:
            if before != after:
                unify([("", pa.schema([before])), ("", pa.schema([after]))])
        except InvalidInput:
            raise unreadable(after.name) from None
    return unify([("", schema), ("", other)])


def _parquet(table: pa.Table) -> bytes:
    try:
        pq.write_table(table, sink := pa.BufferOutputStream(), _GROUP_ROWS, write_statistics=False)
    except pa.ArrowNotImplementedError as error:
        raise InvalidInput(f"Parquet can't hold one of the query's columns ({error}). Cast it to text.") from None
    return bytes(sink.getvalue())
