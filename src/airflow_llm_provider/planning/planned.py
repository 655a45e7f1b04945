"""What planning returns: a job with all that is needed to work on it, to report on it or to estimate it."""

import functools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.classifier import Classifier
from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.checkpoint.inventory import Inventory, Saved
from airflow_llm_provider.checkpoint.plan import Part, Plan, Provenance
from airflow_llm_provider.checkpoint.reuse import Reuse
from airflow_llm_provider.modes import Mode
from airflow_llm_provider.planning.opened import OpenJob
from airflow_llm_provider.planning.reading import RenderedPart, read_parts
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.types import Bill


@dataclass(frozen=True, eq=False, kw_only=True)
class PlannedJob(OpenJob):
    plan: Plan
    #: The parts that must be made, or mended.
    pending: Sequence[Part]
    #: Whether any part will be written or removed.
    changes_parts: bool = False
    #: Whether the destination holds results that the plan doesn't accept, some of whose answers may still be right.
    replaces_answers: bool = False
    #: Whether the destination may have calls of rows that have left the source before any result of theirs was saved.
    strands_calls: bool = False
    #: Results that no stamp could vouch for, and that have proved to be right.
    confirmed: Sequence[Saved] = ()
    #: What planning has paid for asking a remote server its model's name.
    probed: Bill = field(default_factory=Bill)

    def __str__(self) -> str:
        plan = self.plan
        return (
            f"{plan.rows:,} rows from {len(plan.shards):,} shard(s), "
            f"with {len(self.pending):,} of {len(plan.parts):,} part(s) left to make."
        )

    @property
    def deployment(self) -> Deployment:
        return Deployment(self.job.engine, self.logins, self.plan.weights)

    @functools.cached_property
    def columns(self) -> ResultColumns:
        return ResultColumns(self.job, self.new_mode(), self.plan.schema)

    def new_mode(self) -> Mode:
        return self.mode(self.plan.schema)

    def render(self, parts: Iterable[Part], mode: Mode | None = None) -> Iterator[RenderedPart]:
        return read_parts(self.source, self.plan, mode or self.new_mode(), parts)

    def rows_left(self, workers: int) -> list[int]:
        """Count the output rows of the pending parts in each worker's share."""
        pending = {part.name for part in self.pending}
        rows = [(part.stop - part.start) * (name in pending) for name, part in self.plan.parts.items()]
        return [sum(rows[worker::workers]) * self.job.samples for worker in range(workers)]

    def provenance(self, rendered: RenderedPart) -> Provenance:
        """Describe results that are made now."""
        stamp = "" if rendered.names_files else rendered.part.stamp
        return Provenance(stamp, rendered.digest, self.plan.engine_stamp, self.plan.id, self.code)

    def reuse(self, cache: AnswerCache | None, *, with_calls: bool = True, refresh: bool = False) -> Reuse:
        """Open the job's stored answers. With ``refresh`` this reads the keys of its calls, and blocks."""
        # A preview is there to show what the job does now.
        calls = self.destination.calls(self.plan.model) if with_calls and not self.job.preview else None
        if calls and refresh:
            calls.refresh()
        counts_tokens = "truncate_column" in self.job.engine.features
        return Reuse(self.plan, calls, cache, None if counts_tokens else self.deployment.endpoint())

    def classifier(self, inventory: Inventory, cache: AnswerCache | None) -> Classifier:
        reuse = self.reuse(cache, refresh=inventory.has_calls)
        return Classifier(inventory, self.plan, self.new_mode(), reuse, self.columns.fields)
