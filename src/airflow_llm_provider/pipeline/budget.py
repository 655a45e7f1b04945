"""How many rows may fail."""

from __future__ import annotations

import math
from fractions import Fraction

from airflow_llm_provider.errors import TooManyErrors
from airflow_llm_provider.job import Job
from airflow_llm_provider.pipeline.results.counts import Counts

_LASTING = " Rows with a lasting error are asked again only once the engine's options have changed."


def allowed_failures(job: Job, rows: int) -> int:
    """A preview is there to show its errors."""
    return rows if job.preview else math.ceil(Fraction(str(job.max_error_rate)) * rows)


def check_failures(job: Job, rows: int, counts: Counts) -> None:
    """Raise if more of the job's ``rows`` have failed than it allows, or all that were asked have."""
    allowed = min(allowed_failures(job, rows), rows - counts.skipped - 1)
    if not counts.failed or counts.failed <= allowed:
        return
    everything = counts.failed == rows - counts.skipped
    limit = "" if everything else f", and max_error_rate ({job.max_error_rate:g}) allows {allowed:,}"
    raise TooManyErrors(
        f"{counts.failed:,} of {rows:,} rows have failed{limit}:\n{counts.explain_errors()}\n"
        f"Finished rows are kept. Mend the cause{'' if everything else ' or raise max_error_rate'}, and run it again."
        f"{_LASTING if counts.lasting and counts.answered else ''}",
        retryable=counts.lasting <= allowed,
    )
