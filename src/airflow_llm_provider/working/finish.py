"""The last stage checks that every part is there and right, and writes the manifest, the report and ``_SUCCESS``."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

import msgspec

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.checkpoint.counts import Counts, check_failures, total
from airflow_llm_provider.checkpoint.destination import MANIFEST, PAUSED, SUCCESS, Footer, accepted, encode_part
from airflow_llm_provider.checkpoint.journal import segment_names
from airflow_llm_provider.checkpoint.plan import Provenance
from airflow_llm_provider.checkpoint.tries import RunStats
from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.planning.context import JobContext
from airflow_llm_provider.reporting.preview import show_preview
from airflow_llm_provider.reporting.report import RunReport
from airflow_llm_provider.reporting.summary import Summary, log_summary, summarise
from airflow_llm_provider.storage import TEMPORARY_NAME
from airflow_llm_provider.working.pausing import raise_if_paused

log = logging.getLogger(__name__)

_EMPTY_PART = "part-00000000-000000.parquet"


def finish(context: JobContext, by_worker: Sequence[RunStats], report: RunReport) -> Summary:
    """Finish a job, given what its workers did, and return its summary."""
    job, destination, plan = context.job, context.destination, context.plan
    if plan is None:
        return summarise(job, Counts(), []) | {"job_skipped": True}
    destination.check_plan()
    raise_if_paused(context, by_worker)
    files = destination.files()
    footers = destination.footers(files)
    right = accepted(plan, footers)
    if missing := [name for name in plan.parts if name not in right]:
        raise StorageError(
            f"{len(missing):,} of the {len(plan.parts):,} parts in {destination.url} are missing or out of date, such "
            f"as {missing[0]}. A worker didn't finish, or an earlier try's upload landed late. Run the job again."
        )
    counts = total(footer.counts for footer in right.values())
    check_failures(job, plan.rows, counts)
    destination.delete([*(footers.keys() - right.keys()), *segment_names(files), *filter(TEMPORARY_NAME.search, files)])
    destination.delete(files.keys() & {PAUSED})
    if not plan.parts:  # Readers fail on a folder without a file.
        columns = ResultColumns(job, context.mode(plan.schema), plan.schema)
        footer = Footer(provenance=Provenance("", "", ""), counts=Counts())
        destination.write(_EMPTY_PART, encode_part(columns.schema.empty_table(), footer, columns.row_keys([])))

    summary = summarise(job, counts, by_worker)
    earlier = destination.read_json(MANIFEST, dict[str, Any]) or {}
    versions = [one.engine_version for one in by_worker] if summary["new_rows"] else [earlier.get("engine_version")]
    manifest = {
        **summary,
        "engine_version": next(filter(None, versions), None),
        "revision": plan.weights,
        "errors": counts.errors,
        "finished_at": datetime.now(UTC).isoformat(timespec="seconds"),
        "job": job.describe(),
        "parts": {name: files[name].stamp for name in plan.parts},
    }
    report.write_job(context)
    destination.write(MANIFEST, msgspec.json.format(msgspec.json.encode(manifest)))
    if job.preview:
        show_preview(context, plan)
    else:
        destination.write(SUCCESS, b"")
    log_summary(job, summary, counts)
    return summary
