"""A Delta Lake table. deltalake is given only the rows that change, and commits them onto the version that was read."""

import itertools
import re

import duckdb
import pyarrow as pa
from deltalake import CommitProperties, DeltaTable, write_deltalake
from deltalake.exceptions import DeltaProtocolError, SchemaMismatchError

from airflow_llm_provider.errors import InvalidInput, InvalidJob, StorageError
from airflow_llm_provider.publish.lake import LakeTable
from airflow_llm_provider.publish.merge import Merge, MergeCounts
from airflow_llm_provider.publish.table import Overtaken
from airflow_llm_provider.redaction import Redactor, has_secret_name
from airflow_llm_provider.sources.lake.delta import open_delta
from airflow_llm_provider.sources.schemas import plain_schema
from airflow_llm_provider.storage import Storage, join

#: A first publish that was killed leaves these: data files, and a first commit that isn't in its place yet.
_LEFT_BEHIND = re.compile(r"part-\d+-[0-9a-f-]{36}-c\d+[\w.]*\.parquet(#\d+)?|_delta_log/[^/]*(\.tmp|#\d+)")
#: deltalake's merge holds all the changes in memory several times over, and so too the data files that it scans.
#: Beyond these sizes, the table is streamed instead.
_MERGED_BYTES, _SCANNED_BYTES = 32 << 20, 128 << 20
#: deltalake holds several whole files in memory while it writes.
_FILE_BYTES = 32 << 20


class DeltaLakeTable(LakeTable):
    def __init__(self, scratch: duckdb.DuckDBPyConnection, root: str, storage: Storage) -> None:
        self._root, self._storage = root, storage
        snapshot = None if self._is_missing() else open_delta(root, None, None, storage, None)
        super().__init__(scratch, f"the Delta table {root}", snapshot.schema if snapshot else None, snapshot)

    def _is_missing(self) -> bool:
        names = (entry.url.removeprefix(f"{self._root}/") for entry in self._storage.scan(self._root))
        return all(map(_LEFT_BEHIND.fullmatch, names))

    def _load_present(self, merge: Merge) -> None:
        super()._load_present(merge)
        key = f"c{merge.key[0]}"
        self.ask(f"create table spans as select file, min({key}) as low, max({key}) as high from present group by file")

    def _fits_a_merge(self, merge: Merge, counts: MergeCounts) -> bool:
        """A merge scans each data file whose range of keys overlaps that of the changes."""
        key = f"c{merge.key[0]}"
        overlaps = f"low <= (select max({key}) from changes) and high >= (select min({key}) from changes)"
        scanned = sum(self._files[file].size for (file,) in self.ask(f"select file from spans where {overlaps}"))
        return self._bytes_of(sum(counts)) <= _MERGED_BYTES and scanned <= _SCANNED_BYTES

    def _commit(self, merge: Merge, counts: MergeCounts) -> None:
        url, options = self._storage.object_store(self._root)
        # deltalake would commit behind another writer's new rows, which could have the same keys.
        only_first = CommitProperties(max_commit_retries=0)
        try:
            if self._snapshot is None:
                schema = pa.schema(pa.field(each.name, each.arrow, not each.required) for each in merge.columns)
                rows = pa.RecordBatchReader.from_batches(schema, self._inserted(merge, schema, {}))
                write_deltalake(
                    url, rows, storage_options=options, target_file_size=_FILE_BYTES, commit_properties=only_first
                )
                return
            table = DeltaTable(url, self._snapshot.pin.snapshot, options)
            if self._fits_a_merge(merge, counts):
                self._merge_into(table, merge, only_first)
            else:
                self._stream_into(table, merge, bool(counts.updated or counts.deleted), only_first)
        except Exception as error:  # deltalake raises the base class for some of its errors.
            if self._has_moved_on():
                raise Overtaken(f"Another writer kept changing {self.name}. Publish again when it has done.") from None
            secrets = [value for name, value in options.items() if has_secret_name(name) or "sas" in name]
            said = Redactor(secrets, {}).message(str(error))
            if re.search("Invalid data found|Invariant|constraint", said, re.IGNORECASE):
                raise InvalidInput(
                    f"A row breaks a constraint of {self.name}, or leaves a required column out. Nothing was written."
                ) from None
            failure = InvalidJob if isinstance(error, DeltaProtocolError | SchemaMismatchError) else StorageError
            raise failure(f"deltalake can't write {self.name}: {' '.join(said.split())[:500]}") from None

    def _has_moved_on(self) -> bool:
        following = self._snapshot.pin.snapshot + 1 if self._snapshot else 0
        return bool(self._storage.stat(join(self._root, "_delta_log", f"{following:020}.json")))

    def _merge_into(self, table: DeltaTable, merge: Merge, properties: CommitProperties) -> None:
        names = [f"`{column.name.replace('`', '``')}`" for column in merge.columns]
        values = {name: f"s.c{index}" for index, name in enumerate(names)}
        match = " and ".join(f"t.{names[index]} = s.c{index}" for index in merge.key)
        schema = pa.schema([*((f"c{at}", each.arrow) for at, each in enumerate(merge.columns)), ("gone", pa.bool_())])
        batches = (pa.record_batch([*own.values(), *gone], schema) for own, gone in self._changes(merge, "", "gone"))
        source = pa.RecordBatchReader.from_batches(schema, batches)
        merger = table.merge(source, match, "s", "t", commit_properties=properties)
        merger.when_matched_delete("s.gone").when_matched_update(values).when_not_matched_insert(values).execute()

    def _stream_into(self, table: DeltaTable, merge: Merge, rewrite: bool, properties: CommitProperties) -> None:
        assert self._snapshot
        schema = plain_schema(self._snapshot.schema, self.name)
        files = range(len(self._files) if rewrite else 0)
        rewritten = (batch for file in files for batch in self._rewritten(file, merge, schema))
        rows = pa.RecordBatchReader.from_batches(schema, itertools.chain(rewritten, self._inserted(merge, schema, {})))
        if rewrite:
            write_deltalake(table, rows, mode="overwrite", commit_properties=properties)
        else:
            write_deltalake(table, rows, mode="append", commit_properties=properties)
