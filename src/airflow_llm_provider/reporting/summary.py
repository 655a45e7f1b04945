"""Sums a run up in a few numbers, for the XCom and for the log."""

import logging
from collections.abc import Sequence
from typing import Any

from airflow_llm_provider.checkpoint.counts import Counts
from airflow_llm_provider.checkpoint.paid import money, paid_by
from airflow_llm_provider.checkpoint.plan import FORMAT_VERSION
from airflow_llm_provider.checkpoint.tries import RunStats, Try
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.job import Job
from airflow_llm_provider.reporting.progress import duration

log = logging.getLogger(__name__)

Summary = dict[str, Any]

_COUNTED = ("rows", "failed", "skipped", "cut_off", "empty", "truncated", "prompt_tokens", "completion_tokens")
_SUMMED = ("new_rows", "reused", "new_tokens", "cached_tokens", "duplicates", "retries", "restarts")


def counted_rows(counts: Counts) -> Summary:
    found = {name: getattr(counts, name) for name in _COUNTED}
    return found | {"rows": counts.rows - counts.forgotten, "erased": counts.forgotten}


def summarise(job: Job, counts: Counts, by_worker: Sequence[RunStats], tries: Sequence[Try] = ()) -> Summary:
    """Sum up what the results hold, what this try's workers did, and what all the run's ``tries`` paid for."""

    def summed(name: str) -> Any:
        return sum(getattr(stats, name) for stats in by_worker)

    def longest(name: str) -> float:
        return round(float(max((getattr(stats, name) for stats in by_worker), default=0)), 2)

    return {
        "format_version": FORMAT_VERSION,
        "model": str(job.engine.model),
        "models": sorted(counts.models),
        "destination": job.folder,
        "preview": job.preview,
        "paused": False,
        "rows_left": 0,
        **counted_rows(counts),
        **{name: summed(name) for name in _SUMMED},
        "startup_seconds": longest("startup_seconds"),
        "run_seconds": longest("run_seconds"),
        "accelerator_hours": round(summed("accelerator_seconds") / 3600, 4),
        "paid": paid_by(tries, Price.of(job.engine.price)).as_json(),
    }


def log_summary(job: Job, summary: Summary, counts: Counts) -> None:
    said = "Done: {rows:,} rows ({new_rows:,} new" + (", {reused:,} reused" if summary["reused"] else "")
    said += "), {failed:,} failed, {cut_off:,} cut off. "
    said += "{prompt_tokens:,} prompt tokens and {completion_tokens:,} completion tokens. "
    if seconds := summary["run_seconds"]:
        said += f"Start-up took {duration(summary['startup_seconds'])} and inference {duration(seconds)}, "
        said += f"at {summary['new_tokens'] / seconds:,.0f} tokens/s, with {{restarts}} restart(s). "
    elif not summary["new_rows"]:
        said += "Nothing was left to ask. "
    if (cost := summary["paid"]["cost"]) is not None:
        said += f"This run has cost {money(cost)}. "
    log.info("%s%sResults: %s", f"{job.name}: " if job.name else "", said.format_map(summary), summary["destination"])
    if counts.failed:
        log.warning("Failed rows have their error in the results:\n%s", counts.explain_errors())
    if counts.empty:
        log.warning("%s answer(s) are empty.", f"{counts.empty:,}")
    if len(counts.models) > 1:
        log.info("The server answered under several names: %s.", ", ".join(map(repr, summary["models"])))
    if counts.truncated:
        log.warning("%d rows had their truncate_column shortened to fit the model.", counts.truncated)
