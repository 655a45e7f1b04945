"""The last step checks that every part is there and right, and writes the manifest, the report and ``_SUCCESS``."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from airflow_llm_provider.checkpoint.counts import Counts, check_failures, total
from airflow_llm_provider.checkpoint.destination import MANIFEST, PAUSED, SUCCESS, Footer, encode_part, part_stamps
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.journal import journal_names
from airflow_llm_provider.checkpoint.paid import money
from airflow_llm_provider.checkpoint.plan import Provenance
from airflow_llm_provider.checkpoint.tries import RunStats, read_tries, try_of_manifest
from airflow_llm_provider.checkpoint.wordings import WORDINGS
from airflow_llm_provider.erasure.waiting import erase_what_waits
from airflow_llm_provider.errors import Paused, StorageError
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.reporting.preview import show_preview
from airflow_llm_provider.reporting.report import RunReport
from airflow_llm_provider.reporting.summary import Summary, log_summary, summarise
from airflow_llm_provider.storage import TEMPORARY_NAME
from airflow_llm_provider.types import TRANSIENT_KINDS
from airflow_llm_provider.working.departures import remove_traces

_EMPTY_PART = "part-00000000-000000.parquet"


def finish(planned: PlannedJob, by_worker: Sequence[RunStats], report: RunReport) -> Summary:
    """Finish a job, given what its workers did, and return its summary. This blocks."""
    job, destination, plan = planned.job, planned.destination, planned.plan
    destination.check_plan()
    _raise_if_paused(planned, by_worker)
    inventory = Inventory(destination, with_journal=False)
    files, right = inventory.files, inventory.right_parts(plan)
    if missing := [name for name in plan.parts if name not in right]:
        raise StorageError(
            f"{len(missing):,} of the {len(plan.parts):,} parts in {destination.url} are missing or out of date, such "
            f"as {missing[0]}. A worker didn't finish, or an earlier try's upload landed late. Run the job again."
        )
    if erase_what_waits(planned, files):
        report.blank_earlier(planned)
        inventory = Inventory(destination, with_journal=False)
        files, right = inventory.files, inventory.right_parts(plan)
    counts = total(footer.counts for footer in right.values())
    check_failures(job, plan.rows, counts)
    remove_traces(planned, inventory, report)
    leftovers = [*journal_names(files), *filter(TEMPORARY_NAME.search, files), *(files.keys() & {PAUSED})]
    leftovers += files.keys() & {WORDINGS} if counts.forgotten else ()  # An erased row may have been rendered again.
    destination.delete([*(inventory.footers.keys() - right.keys()), *leftovers])
    if not plan.parts:  # Readers fail on a folder without a file.
        footer, columns = Footer(provenance=Provenance("", "", ""), counts=Counts()), planned.columns
        destination.write(_EMPTY_PART, encode_part(columns.schema.empty_table(), footer, columns.row_keys([])))

    summary = summarise(job, counts, by_worker, read_tries(destination, planned.run.id))
    earlier = destination.read_json(MANIFEST, dict[str, Any]) or {}
    versions = [one.engine_version for one in by_worker] if summary["new_rows"] else [earlier.get("engine_version")]
    stamps = {name: files[name].stamp for name in plan.parts}
    manifest = {
        **summary,
        "engine_version": next(filter(None, versions), None),
        "revision": plan.sealed["revision"],
        "errors": counts.errors,
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "job": job.describe(),
        "plan": plan.id,
        "parts": stamps,
    }
    for first in try_of_manifest(destination) if "reused" not in earlier else ():  # It would go with that manifest.
        destination.write(first.name, msgspec.json.encode(first))
    report.write_job(planned)
    destination.write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    if job.preview:
        show_preview(planned)
    else:
        destination.write_result(SUCCESS, b"")
        # An upload that lands from now on finds _SUCCESS there, and withdraws it.
        if plan.parts and part_stamps(destination.files()) != stamps and not destination.is_whole():
            destination.delete([SUCCESS])
            raise StorageError(f"An earlier try's upload has landed late in {destination.url}. Run the job again.")
    planned.source.tidy()
    log_summary(job, summary, counts)
    return summary


def _raise_if_paused(planned: PlannedJob, by_worker: Sequence[RunStats]) -> None:
    """Raise ``Paused``, with the job's summary, if one of its workers has paused."""
    job, plan = planned.job, planned.plan
    if not (limit := next(filter(None, (stats.paused for stats in by_worker)), None)):
        return
    in_parts, in_journal = Inventory(planned.destination).count(plan)
    left = plan.rows - in_parts.rows - in_journal.rows + sum(in_parts.errors.get(kind, 0) for kind in TRANSIENT_KINDS)
    if not (left or in_journal.rows):  # Another try has done the rest.
        return
    which = {
        "pause_at": f"pause_at, {job.pause_at}",
        "token_budget": f"its token_budget of {job.token_budget or 0:,}",
        "cost_budget": f"its cost_budget of {money(job.cost_budget or 0)}",
    }[limit]
    tries = read_tries(planned.destination, planned.run.id)
    carry_on = "clear the Dag run" if planned.run.dag_id else "run it again"
    if limit == "pause_at" and "T" in (job.pause_at or ""):
        carry_on = f"set a later pause_at, and {carry_on}"
    raise Paused(
        f"The run has paused at {which}, with {left:,} of {plan.rows:,} rows left. Its answers are saved in "
        f"{job.folder}. To carry on, {carry_on}.",
        summarise(job, total([in_parts, in_journal]), by_worker, tries) | {"paused": True, "rows_left": left},
    )
