"""A report has a section for each job: how it ended, what its destination holds, and what each try did."""

from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from typing import Any, Literal, Self

from airflow_llm_provider.checkpoint.counts import check_failures
from airflow_llm_provider.checkpoint.tries import RunStats, Try, read_tries
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.errors import Paused, ProviderError, TooManyErrors
from airflow_llm_provider.planning import OpenJob, PlannedJob
from airflow_llm_provider.reporting.report.advice import NextStep, next_steps
from airflow_llm_provider.reporting.report.asked import add_prompts
from airflow_llm_provider.reporting.report.survey import Survey

#: From the worst to the best. A job has *gaps* if it finished, but some rows failed or were cut off.
State = Literal["failed", "paused", "gaps", "well", "skipped"]


@dataclass
class Section:
    opened: OpenJob
    #: When this task began.
    began: datetime
    #: Why the job didn't finish, if it didn't.
    error: ProviderError | None = None
    #: This is None if the job was never planned, or its destination can't be read.
    survey: Survey | None = None
    #: The tries of all runs in the destination, oldest first.
    tries: list[Try] = field(default_factory=list)

    @classmethod
    def read(cls, planned: PlannedJob, began: datetime, error: ProviderError | None, most_rows: int) -> Self:
        survey, pending = Survey(planned, most_rows), {part.shard.number for part in planned.pending}
        section = cls(planned, began, error, survey, read_tries(planned.destination))
        if section.own_tries:  # A shard that earlier runs have finished is not read again.
            add_prompts(planned, [row for row in survey.rows if row.part.shard.number in pending])
        return section

    @property
    def name(self) -> str:
        return self.opened.job.name or self.opened.job.folder

    @property
    def state(self) -> State:
        if self.error:
            return "paused" if isinstance(self.error, Paused) else "failed"
        return "skipped" if self.survey is None else "gaps" if self.survey.kinds else "well"

    @property
    def planned_rows(self) -> int:
        return self.opened.plan.rows if isinstance(self.opened, PlannedJob) else 0

    @cached_property
    def steps(self) -> list[NextStep]:
        return next_steps(self.opened.job, self.survey) if self.survey else []

    @cached_property
    def own_tries(self) -> list[Try]:
        """The tries of this task, or of its group's workers, since the Dag run began or was last cleared."""
        run, plan_id = self.opened.run, self.opened.plan.id if isinstance(self.opened, PlannedJob) else None
        tasks = {run.task_id, *(one.task_id for one in self.tries if one.plan_id == plan_id)}
        return [one for one in self.tries if one.run_id == run.id and one.task_id in tasks]

    @cached_property
    def last_tries(self) -> list[Try]:
        """Each worker's last try in this run. With a batch API, one try has a record for each time that it woke."""
        last = {one.worker: one for one in self.own_tries}
        return [one for one in self.own_tries if one is last[one.worker] or _is_same_try(one, last[one.worker])]

    @cached_property
    def broken_off(self) -> list[Try]:
        """This run's tries that were killed or stopped, and so have no report of their own."""
        return [one for one in self.own_tries if one.state == "stopped" or self.was_killed(one)]

    def was_killed(self, one: Try) -> bool:
        """Say whether a try has left no word of its end, and can't be running any more."""
        later = (other for other in self.tries if other.started_at > one.started_at)
        is_replaced = any(other.worker == one.worker or other.plan_id != one.plan_id for other in later)
        return one.state == "running" and (is_replaced or (one.workers == 1 and one.started_at < self.began))

    @property
    def cause(self) -> str:
        """Why the job didn't finish. Failures are counted again, since more may have come in while it stopped."""
        try:
            if isinstance(self.error, TooManyErrors) and self.survey:
                check_failures(self.opened.job, self.planned_rows, self.survey.counts)
        except TooManyErrors as recounted:
            return str(recounted)
        return str(self.error)

    @property
    def price(self) -> Price | None:
        return Price.of(self.opened.job.engine.price)

    @property
    def engine_version(self) -> str | None:
        return next(filter(None, (one.stats.engine_version for one in reversed(self.tries))), None)

    @property
    def max_tokens(self) -> int | None:
        most: int | None = self.opened.job.make_mode().sampling.get("max_tokens")
        return most


def _is_same_try(one: Try, other: Try) -> bool:
    return one.through_batch and one.state == "finished" and one.try_number == other.try_number


def summed(tries: list[Try]) -> RunStats:
    """Add up every figure of these tries."""
    numbers = [name for name in RunStats.__struct_fields__ if isinstance(getattr(RunStats(), name), int | float)]
    sums: dict[str, Any] = {name: sum(getattr(one.stats, name) for one in tries) for name in numbers}
    return RunStats(**sums)
