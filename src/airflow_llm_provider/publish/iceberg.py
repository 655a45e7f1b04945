"""An Iceberg table. The data files that hold a changed row are written again, and one snapshot swaps them in.

pyiceberg's own ``upsert`` builds a filter with a term for each key, takes minutes for a million, and commits three
snapshots.
"""

import itertools
import uuid
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import duckdb
import pyarrow as pa
from pyiceberg.exceptions import (
    CommitFailedException,
    NoSuchNamespaceError,
    NoSuchTableError,
    TableAlreadyExistsError,
    ValidationException,
)
from pyiceberg.io.pyarrow import _dataframe_to_data_files, _pyarrow_to_schema_without_ids, schema_to_pyarrow
from pyiceberg.schema import Schema, assign_fresh_schema_ids
from pyiceberg.table import Table, TableProperties, Transaction

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.publish.iceberg_io import WritingIO
from airflow_llm_provider.publish.lake import LakeTable
from airflow_llm_provider.publish.merge import Merge, MergeCounts
from airflow_llm_provider.publish.table import Overtaken
from airflow_llm_provider.sources.lake.iceberg import snapshot_of
from airflow_llm_provider.sources.lake.iceberg_catalog import catalog_errors, open_catalog, storage_url
from airflow_llm_provider.sources.schemas import plain_schema
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login

_FILE_BYTES = 64 << 20


class IcebergTable(LakeTable):
    def __init__(self, scratch: duckdb.DuckDBPyConnection, identifier: str, login: Login, storage: Storage) -> None:
        self._identifier, self._login = identifier, login
        self._table: Table | None = None
        with catalog_errors(identifier, login):
            self._catalog = open_catalog(login, WritingIO.properties_for(storage), writable=True)
            with suppress(NoSuchTableError, NoSuchNamespaceError):
                self._table = self._catalog.load_table(identifier)
        schema = schema_to_pyarrow(self._table.schema(), include_field_ids=False) if self._table else None
        snapshot = snapshot_of(self._table, identifier, storage) if self._table else None
        super().__init__(scratch, f"the Iceberg table {identifier}", schema, snapshot)

    def _commit(self, merge: Merge, counts: MergeCounts) -> None:
        with catalog_errors(self._identifier, self._login):
            try:
                transaction = self._continued(self._table) if self._table else self._created(merge)
                defaults = self._defaults(merge, transaction.table_metadata.schema()) if counts.inserted else {}
                self._write(transaction, merge, defaults)
                transaction.commit_transaction()
            except (CommitFailedException, ValidationException, TableAlreadyExistsError):
                raise Overtaken(f"Another writer kept changing {self.name}. Publish again when it has done.") from None

    def _continued(self, table: Table) -> Transaction:
        """pyiceberg would commit behind another writer's new rows, which could have the same keys."""
        once = {**table.properties, TableProperties.COMMIT_NUM_RETRIES: "0"}
        table.metadata = table.metadata.model_copy(update={"properties": once})
        return table.transaction()

    def _created(self, merge: Merge) -> Transaction:
        fields = pa.schema(pa.field(each.name, each.arrow, not each.required) for each in merge.columns)
        schema = assign_fresh_schema_ids(_pyarrow_to_schema_without_ids(fields))
        schema = Schema(*schema.fields, identifier_field_ids=[schema.fields[index].field_id for index in merge.key])
        self._catalog.create_namespace_if_not_exists(self._catalog.namespace_from(self._identifier))
        return self._catalog.create_table_transaction(self._identifier, schema)

    def _write(self, transaction: Transaction, merge: Merge, defaults: dict[str, Any]) -> None:
        metadata, io = transaction.table_metadata, transaction._table.io
        stored = schema_to_pyarrow(metadata.schema(), include_field_ids=False)
        schema = plain_schema(stored, self.name)
        touched = [file for (file,) in self.ask("select distinct file from changes where file is not null")]
        urls = {self._files[file].url for file in touched}
        rewritten = (batch for file in touched for batch in self._rewritten(file, merge, schema))
        batches = itertools.chain(rewritten, self._inserted(merge, schema, defaults))
        update, run, numbers = transaction.update_snapshot(), uuid.uuid4(), itertools.count()
        with update.overwrite() if touched else update.fast_append() as snapshot:
            for task in self._table.scan().plan_files() if self._table and touched else ():
                if storage_url(task.file.file_path) in urls:
                    snapshot.delete_data_file(task.file)
            for rows in _gathered(batches):
                for file in _dataframe_to_data_files(metadata, rows.cast(stored), io, run, numbers):
                    snapshot.append_data_file(file)

    def _defaults(self, merge: Merge, schema: Schema) -> dict[str, Any]:
        """Return what a new row has in the columns that aren't published."""
        others = [field for field in schema.fields if all(field.name != each.name for each in merge.columns)]
        for field in others:
            if field.required and field.write_default is None:
                raise InvalidJob(f"A new row of {self.name} needs the column {field.name!r}. Name it in columns.")
        return {field.name: field.write_default for field in others}


def _gathered(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    held, size = [], 0
    for batch in filter(len, batches):
        held.append(batch)
        if (size := size + batch.nbytes) >= _FILE_BYTES:
            yield pa.Table.from_batches(held)
            held, size = [], 0
    if held:
        yield pa.Table.from_batches(held)
