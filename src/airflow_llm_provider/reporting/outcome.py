"""How each of a task's jobs has ended, and what that makes of the task."""

from collections.abc import Sequence
from dataclasses import dataclass

from airflow_llm_provider.errors import JobsFailed, Paused, ProviderError
from airflow_llm_provider.planning import OpenJob
from airflow_llm_provider.reporting.summary import Summary


@dataclass(frozen=True)
class JobOutcome:
    #: It is a ``PlannedJob``, if the job got that far.
    opened: OpenJob
    #: The summary of a job that has finished, or why it hasn't.
    result: Summary | ProviderError

    @property
    def error(self) -> ProviderError | None:
        return self.result if isinstance(self.result, ProviderError) else None


def summaries_of(outcomes: Sequence[JobOutcome]) -> list[Summary]:
    """Return each job's summary. If jobs have paused and none has failed, raise ``Paused`` with that list."""
    errors = {one.opened.job.name or one.opened.job.folder: one.error for one in outcomes if one.error}
    listed = "".join(f"\n- {name}: {error}" for name, error in errors.items())
    alone = outcomes[0].error if len(outcomes) == 1 else None
    if not all(isinstance(error, Paused) for error in errors.values()):
        reasons = {one.opened.job.folder: str(one.error) for one in outcomes if one.error}
        failed = JobsFailed(f"{len(errors)} of {len(outcomes)} jobs failed:{listed}", reasons)
        failed.retryable = any(error.retryable for error in errors.values())
        raise alone or failed
    summaries = [one.result if isinstance(one.result, dict) else getattr(one.result, "summary") for one in outcomes]  # noqa: B009
    if errors:
        raise Paused(str(alone or f"{len(errors)} of {len(outcomes)} jobs have paused:{listed}"), summaries)
    return summaries
