"""Erases rows from one destination. What shows where they are goes last, so that a kill leaves them to be found."""

from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from airflow_llm_provider.checkpoint.counts import Counts, total
from airflow_llm_provider.checkpoint.destination import (
    CALLS,
    MANIFEST,
    REPORT,
    Destination,
    Footer,
    encode_part,
    part_stamps,
)
from airflow_llm_provider.checkpoint.dropping import Unwanted, drop_answers
from airflow_llm_provider.checkpoint.erased import Erasure, write_erasure
from airflow_llm_provider.checkpoint.in_use import KeysInUse
from airflow_llm_provider.checkpoint.journal import (
    JournalFile,
    decode_answers,
    encode_answers,
    read_journal,
)
from airflow_llm_provider.checkpoint.row_keys import ERASED, RowKeys
from airflow_llm_provider.checkpoint.tries import RUNS, read_tries
from airflow_llm_provider.checkpoint.wordings import WORDINGS
from airflow_llm_provider.erasure.search import Found, rows_of
from airflow_llm_provider.erasure.where import Where
from airflow_llm_provider.reporting.report.blanking import blank_reports, reports_of_runs
from airflow_llm_provider.reporting.summary import counted_rows
from airflow_llm_provider.sources.sql.copies import RECORD
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.types import Answer


def unwanted_calls(found: Found, in_use: KeysInUse) -> Unwanted:
    """Say which calls go. In an unfinished destination, one that no result uses may be of a row that is under way."""

    def unwanted(key: bytes, row_id: str | None) -> bool:
        may_be_theirs = found.has_unknown_keys if row_id is None else row_id in found.ids
        return (found.is_finished or may_be_theirs or key in found.keys) and key not in in_use

    return unwanted


def erase(storage: Storage, destination: Destination, found: Found, where: Where, in_use: KeysInUse) -> None:
    files, plan = destination.files(), found.plan
    if found.rows:
        if plan and found.in_shards:
            theirs = (shard for shard in plan.shards if shard.name in found.in_shards)
            shards = [(shard.name, shard.rows, sorted(found.in_shards[shard.name])) for shard in theirs]
            write_erasure(destination, Erasure(shards=shards))
        blank_reports(destination, [REPORT, *reports_of_runs(destination)])
        destination.delete([WORDINGS])
        drop_answers(storage, join(found.url, CALLS), unwanted_calls(found, in_use))
    if found.has_columns:
        _erase_from_journal(destination, found, list(files))
        blank_reports(destination, _reports_of_format_2(destination, list(files)))
    for name, footer in destination.footers(files).items():
        if footer and (numbers := found.results.get(rows_of(name, footer.provenance))):
            _erase_from_part(destination, found, name, footer, numbers)
    if found.is_finished:
        _recount(destination)
    for name in found.copies:
        _erase_from_copy(destination, name, where)


def _reports_of_format_2(destination: Destination, files: list[str]) -> list[str]:
    """Name the earlier reports that may show rows which have left since. Format 2 didn't blank those."""
    reports = sorted(name for name in files if name.startswith(f"{RUNS}/") and name.endswith(REPORT))
    tries = read_tries(destination) if reports[1:] else []
    later = {one.run_id for one in tries if one.model}
    return (
        [name for name in reports[:-1] if name.split("/")[1] not in later]
        if any(not one.model for one in tries)
        else []
    )


def _erase_from_journal(destination: Destination, found: Found, files: list[str]) -> None:
    for file, entries in read_journal(destination, files):
        kept = {}
        for name, entry in entries.items():
            numbers = found.results.get(rows_of(name, entry.provenance))
            if numbers:  # A row that has no result yet gets this one too, and so is never asked.
                answers = decode_answers(entry.answers) | dict.fromkeys(numbers, ERASED)
                kept[name] = replace(entry, answers=msgspec.Raw(encode_answers(answers)))
            elif numbers is not None or (found.plan and found.plan.accepts(name, entry.provenance)):
                kept[name] = entry
        if not kept:
            destination.delete([file])
        elif kept != entries:
            destination.write(file, msgspec.msgpack.encode(JournalFile(entries=kept)))


def _erase_from_part(destination: Destination, found: Found, name: str, footer: Footer, numbers: set[int]) -> None:
    if (data := destination.read(name)) is None:
        return
    # The table's metadata has the old footer, which may quote an error.
    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False).replace_schema_metadata(None)
    prefix = found.plan.fingerprint.get("column_prefix", "llm_") if found.plan else "llm_"
    if not (keys := destination.read_keys(name)).fields:  # Format 1 doesn't say which columns hold the answers.
        fields = {prefix + one: one for one in Answer.__struct_fields__ if one != "parsed"} | {
            f"{prefix}response": "text"
        }
        keys = RowKeys({column: one for column, one in fields.items() if column in table.column_names}, b"")
    places = keys.stored_rows(len(table))
    if numbers.isdisjoint(places):
        return
    answers = [ERASED if number in numbers else answer for number, answer in enumerate(keys.answers(table))]
    ids = dict(zip(places, table[_column_of(keys, "row_id")].to_pylist(), strict=True))
    counts = Counts()
    for number, answer in enumerate(answers):
        shard, _, row = ids.get(number, ":0").rpartition(":")
        counts.count(answer, shard, int(row))
    rest = table.filter(pa.array([number not in numbers for number in places], pa.bool_()))
    destination.write_result(name, encode_part(rest, replace(footer, counts=counts), RowKeys.of(answers, keys.fields)))


def _column_of(keys: RowKeys, name: str) -> str:
    """Name a result column, with the prefix that this very part has."""
    return next(column.removesuffix("error") for column, field in keys.fields.items() if field == "error") + name


def _recount(destination: Destination) -> None:
    files, manifest = destination.files(), destination.read_json(MANIFEST, dict[str, Any])
    footers = destination.footers(files).values()
    counts = total(footer.counts for footer in footers if footer)
    if manifest and counts.forgotten != manifest.get("erased", 0) and destination.is_whole():
        manifest |= counted_rows(counts) | {"errors": counts.errors, "parts": part_stamps(files)}
        destination.write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))


def _erase_from_copy(destination: Destination, name: str, where: Where) -> None:
    """Write a file of a query's copy again, and let the copy's record count the rows that are left."""
    if (data := destination.read(name)) is None:
        return
    table = pq.ParquetFile(pa.BufferReader(data)).read(use_threads=False)
    gone = set(where.rows_in(table))
    rest = table.filter(pa.array([row not in gone for row in range(len(table))], pa.bool_()))
    pq.write_table(rest, sink := pa.BufferOutputStream(), 10_000, write_statistics=False)
    destination.write(name, sink.getvalue().to_pybytes())
    if record := destination.read_json(record_name := f"{name.rpartition('/')[0]}/{RECORD}", dict[str, Any]):
        destination.write(record_name, msgspec.json.encode(record | {"rows": record["rows"] - len(gone)}))
