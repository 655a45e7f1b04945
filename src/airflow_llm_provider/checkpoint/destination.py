"""The destination folder. There are no locks: around each change a run checks that the plan is still its own."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.counts import Counts
from airflow_llm_provider.checkpoint.packs import Packs
from airflow_llm_provider.checkpoint.plan import FORMAT_VERSION, PART_NAME, RESULTS_VERSION, Plan, Provenance
from airflow_llm_provider.checkpoint.row_keys import RowKeys
from airflow_llm_provider.errors import InvalidInput, NotFound, PlanReplaced
from airflow_llm_provider.storage import Entry, Storage, join
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Answer

T = TypeVar("T")

PLAN, MANIFEST, REPORT, SUCCESS = "_plan.json", "_manifest.json", "_report.html", "_SUCCESS"
CALLS, COPIES = "_calls", "_source"
_ROW_GROUP_BYTES = 64 << 20
#: This file is there from when a run pauses until the job is finished.
PAUSED = "_PAUSED"
_FOOTER_KEY, _ROW_KEYS_KEY = b"airflow_llm_provider", b"airflow_llm_provider.rows"


class Footer(msgspec.Struct, frozen=True, kw_only=True):
    """What a part says of itself in its Parquet metadata."""

    format_version: int = RESULTS_VERSION
    provenance: Provenance = msgspec.field(name="seal")
    counts: Counts


def encode_part(table: pa.Table, footer: Footer, keys: RowKeys) -> bytes:
    """Return the bytes of a part's Parquet file."""
    sink = pa.BufferOutputStream()
    # A part is only this large where samples repeat large carried values, which a dictionary stores once in a group.
    groups = table.nbytes // _ROW_GROUP_BYTES + 1
    dictionary = _ROW_GROUP_BYTES if groups > 1 else None
    with pq.ParquetWriter(sink, table.schema, compression="zstd", dictionary_pagesize_limit=dictionary) as writer:
        writer.write_table(table, max(1, -(-len(table) // groups)))
        metadata = {_FOOTER_KEY: footer, _ROW_KEYS_KEY: keys}
        writer.add_key_value_metadata({name: msgspec.json.encode(value) for name, value in metadata.items()})
    data: bytes = sink.getvalue().to_pybytes()
    return data


class Versioned(msgspec.Struct):
    format_version: int


class Destination:
    def __init__(self, storage: Storage, url: str) -> None:
        self.url = url
        self._storage = storage
        self._plan_id: str | None = None
        self._plan_stamp: str | None = None
        self._footers: dict[str, tuple[str, Footer | None]] = {}

    def files(self, *subfolder: str) -> dict[str, Entry]:
        """List all the files, or those of a subfolder, by their path below the destination."""
        entries = self._storage.list(join(self.url, *subfolder) if subfolder else self.url)
        return {entry.url.removeprefix(f"{self.url}/"): entry for entry in entries}

    def read(self, name: str) -> bytes | None:
        try:
            return self._storage.read(join(self.url, name))
        except NotFound:
            return None

    def read_json(self, name: str, shape: type[T], newest: int = FORMAT_VERSION) -> T | None:
        if (data := self.read(name)) is None:
            return None
        try:
            self.check_version(name, msgspec.json.decode(data, type=Versioned), newest)
            return msgspec.json.decode(data, type=shape)
        except msgspec.DecodeError as error:
            raise InvalidInput(
                f"{join(self.url, name)} is damaged, or is another program's ({error}). Use another destination."
            ) from error

    def check_version(self, name: str, stored: Versioned, newest: int) -> None:
        if stored.format_version > newest:
            raise InvalidInput(
                f"{join(self.url, name)} has format version {stored.format_version}, which a later release wrote. "
                "Upgrade airflow-llm-provider to use it."
            )

    def read_plan(self) -> Plan | None:
        return self.read_json(PLAN, Plan, RESULTS_VERSION)

    def take_over(self, plan: Plan) -> None:
        self._storage.write(join(self.url, PLAN), msgspec.json.encode(plan))
        self._plan_id = plan.id

    def join(self, plan_id: str) -> Plan:
        """Work under the plan that another task wrote."""
        self._plan_id = plan_id
        return self._own_plan()

    def check_plan(self) -> None:
        """Raise if another run has replaced the plan that this one has taken over or joined."""
        if self._plan_id is None:
            return
        entry = self._storage.stat(join(self.url, PLAN))
        if not entry or entry.stamp != self._plan_stamp:
            self._own_plan()
            self._plan_stamp = entry.stamp if entry else None

    def _own_plan(self) -> Plan:
        plan = self.read_plan()
        if not (plan and plan.id == self._plan_id):
            raise PlanReplaced(
                f"The plan in {self.url} was {'replaced' if plan else 'removed'} while this run worked, so it stops. "
                "A later try has taken over, or another job has the same destination: give each job its own."
            )
        return plan

    def write(self, name: str, data: bytes) -> None:
        self.check_plan()
        self._storage.write(join(self.url, name), data)

    def write_result(self, name: str, data: bytes) -> None:
        """Write a part or ``_SUCCESS``. An upload that lands after another run's end must not pass for that run's."""
        self.write(name, data)
        try:
            self.check_plan()
        except PlanReplaced:
            if not self.is_whole():
                self._storage.delete(join(self.url, SUCCESS))
            raise

    def delete(self, names: Iterable[str]) -> None:
        def delete_one(name: str) -> None:
            self.check_plan()
            self._storage.delete(join(self.url, name))

        list(in_parallel(delete_one, names))

    def is_whole(self) -> bool:
        """Say whether the folder holds exactly the parts of its plan, each with all its rows."""
        files, plan = self.files(), self.read_plan()
        if plan is None:
            return False
        manifest = self.read_json(MANIFEST, dict[str, Any]) or {}
        if manifest.get("plan") == plan.id and manifest.get("parts") == part_stamps(files):
            return True  # No part has been touched since the job checked them all.
        footers = self.footers(files)
        return not plan.parts or footers.keys() == accepted(plan, footers).keys() == plan.parts.keys()

    def withdraw_success(self) -> None:
        """Remove the report too. If this run were killed, it would go on describing results that have changed."""
        self._storage.delete(join(self.url, SUCCESS))
        self._storage.delete(join(self.url, REPORT))

    def read_answers(self, name: str, fields: Mapping[str, str] = {}) -> tuple[Provenance, list[Answer]] | None:
        """Read a part's results back. A part of format version 1 doesn't say which ``fields`` its columns hold."""
        if (data := self.read(name)) is None:
            return None
        file = pq.ParquetFile(pa.BufferReader(data))
        stored = (file.metadata.metadata or {}).get(_ROW_KEYS_KEY)
        keys = msgspec.json.decode(stored, type=RowKeys) if stored else RowKeys(dict(fields), b"")
        if not ((footer := self._footer(name, file.metadata)) and keys.fields):
            return None
        return footer.provenance, keys.answers(file.read(list(keys.fields), use_threads=False))

    def read_keys(self, name: str) -> RowKeys:
        """Read what a part says of its rows' keys. One of format 1 says nothing."""
        with self._storage.open(join(self.url, name), "rb") as file:
            stored = (pq.read_metadata(file).metadata or {}).get(_ROW_KEYS_KEY)
        return msgspec.json.decode(stored, type=RowKeys) if stored else RowKeys({}, b"")

    def read_columns(self, name: str, columns: Iterable[str]) -> pa.Table:
        """Read some of a part's columns, without fetching the others."""
        with self._storage.open(join(self.url, name), "rb") as file:
            footer = pq.read_metadata(file)
            # A part has several row groups only where samples repeat large values, which a dictionary holds once.
            leaves = [footer.schema.column(number).path for number in range(footer.num_columns)]
            repeated = leaves if footer.num_row_groups > 1 else None
            parquet = pq.ParquetFile(file, metadata=footer, pre_buffer=False, read_dictionary=repeated)
            return parquet.read(list(columns), use_threads=False)

    def calls(self, model: str) -> Packs:
        """Open the folder of the calls that rows made after their first requests."""
        return Packs(self._storage, join(self.url, CALLS), model)

    def footers(self, files: dict[str, Entry]) -> dict[str, Footer | None]:
        """Read the footer of each file that has a part's name. A file that is damaged, or isn't ours, has None."""
        parts = {name: entry for name, entry in files.items() if PART_NAME.fullmatch(name)}
        unread = [name for name, entry in parts.items() if self._footers.get(name, ("",))[0] != entry.stamp]
        for name, footer in zip(unread, in_parallel(self._read_footer, unread), strict=True):
            self._footers[name] = (parts[name].stamp, footer)
        return {name: self._footers[name][1] for name in parts}

    def _read_footer(self, name: str) -> Footer | None:
        with contextlib.suppress(NotFound, pa.ArrowInvalid), self._storage.open(join(self.url, name), "rb") as file:
            return self._footer(name, pq.read_metadata(file))
        return None

    def _footer(self, name: str, metadata: pq.FileMetaData) -> Footer | None:
        data = (metadata.metadata or {}).get(_FOOTER_KEY, b"")
        with contextlib.suppress(msgspec.DecodeError):
            self.check_version(name, msgspec.json.decode(data, type=Versioned), RESULTS_VERSION)
            footer = msgspec.json.decode(data, type=Footer)
            return footer if footer.counts.rows - footer.counts.forgotten == metadata.num_rows else None
        return None


def part_stamps(files: Mapping[str, Entry]) -> dict[str, str]:
    return {name: entry.stamp for name, entry in files.items() if PART_NAME.fullmatch(name)}


def accepted(plan: Plan, footers: Mapping[str, Footer | None]) -> dict[str, Footer]:
    """Return the footers of those parts that this plan would make."""
    return {
        name: footer
        for name, footer in footers.items()
        if footer and plan.accepts(name, footer.provenance)
        if footer.counts.rows == (plan.parts[name].stop - plan.parts[name].start) * plan.samples
    }
