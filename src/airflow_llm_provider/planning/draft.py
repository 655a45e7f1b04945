"""Drafts a plan from the previous plan, the job and one listing of the source. This writes nothing."""

import logging
import uuid
from dataclasses import dataclass

import pyarrow as pa
from msgspec.structs import replace

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.checkpoint.counts import allowed_failures
from airflow_llm_provider.checkpoint.destination import is_final
from airflow_llm_provider.checkpoint.plan import PART_NAME, READING_VERSION, Plan, PlannedShard
from airflow_llm_provider.errors import InvalidJob, NoRows
from airflow_llm_provider.job import Job
from airflow_llm_provider.modes import Mode
from airflow_llm_provider.planning.context import JobContext
from airflow_llm_provider.planning.fingerprint import engine_stamp, fingerprint
from airflow_llm_provider.planning.listing import Listing, list_shards, plan_shards
from airflow_llm_provider.planning.older import finished_plan
from airflow_llm_provider.planning.reading import RenderedPart, read_parts
from airflow_llm_provider.planning.stored import StoredResults, refuse_to_mix
from airflow_llm_provider.sources.columns import require_column
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Answer
from airflow_llm_provider.working.pausing import refuse_paused_sources

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Draft:
    plan: Plan
    #: The parts that must be made, or mended.
    pending: set[str]
    #: Whether any part will be written or removed.
    changes_parts: bool
    #: Whether the destination holds results that the plan doesn't accept, some of whose answers may still be right.
    replaces_answers: bool

    def __str__(self) -> str:
        plan = self.plan
        return (
            f"{plan.rows:,} rows from {len(plan.shards):,} shard(s), "
            f"with {len(self.pending):,} of {len(plan.parts):,} part(s) left to make."
        )

    def rows_left(self, workers: int, samples: int) -> list[int]:
        """Count the output rows of the pending parts in each worker's share."""
        rows = [(part.stop - part.start) * (name in self.pending) for name, part in self.plan.parts.items()]
        return [sum(rows[worker::workers]) * samples for worker in range(workers)]


def draft_plan(context: JobContext, stored: StoredResults, weights: str | None) -> Draft | None:
    """Check one job, and draft its plan. Return None if it has no rows and is to be skipped."""
    job = context.job
    if stored.plan and (pin := stored.plan.pin) and not stored.finished and context.source.stay_at(pin):
        log.info("%s isn't finished, so it stays at %s. To move on, name a later one in the source.", job.folder, pin)
    files, stamp = list_shards(context, stored.plan), _engine_stamp(job, stored)
    refuse_paused_sources(context, files)
    if as_it_is := finished_plan(context, stored, files, weights, stamp):
        return Draft(as_it_is, set(), changes_parts=False, replaces_answers=False)
    found = plan_shards(context, files, stored.plan)
    empty = not any(shard.rows for shard in found.shards)
    if empty and job.if_empty != "succeed":
        what = f"The {len(found.shards)} file(s) in" if found.shards else "There is no file in"
        problem = f"{what} {context.source}{' hold no rows' if found.shards else ''}."
        if job.if_empty == "fail":
            raise NoRows(f'{problem} Check the path. If a night may be empty, set if_empty to "skip" or "succeed".')
        log.info("%s Skipping, as if_empty says.", problem)
        return None
    carried = pa.schema([]) if empty else _check_columns(context, found)
    plan = Plan(
        reading=READING_VERSION,
        id=uuid.uuid4().hex,
        fingerprint=stored.plan.fingerprint if empty and stored.plan else fingerprint(job, weights, carried),
        revision=job.engine.revision,
        prompt=context.prompt.value,
        prompt_sample="",
        engine_stamp=stamp,
        columns=found.schema.serialize().to_pybytes(),
        wanted=found.wanted,
        shards=found.shards,
        next_number=found.next_number,
        pin=context.source.pin,
    )
    if not empty:
        mode = context.mode(plan.schema)
        first = context.first_part = next(read_parts(context.source, plan, mode, [next(iter(plan.parts.values()))]))
        _check_first_rows(job, plan, first)
        if callable(job.prompt) or job.preview:
            sample = first.digest.partition("-")[2] if context.prompt.complete and not job.preview else plan.id
            plan = replace(plan, prompt_sample=sample)
        plan = replace(plan, shards=_with_digests(context, stored, plan, mode))
    refuse_to_mix(job, stored, plan)
    pending = {name for name in plan.parts if not is_final(plan, name, stored.footers.get(name))}
    changes_parts = bool(pending or stored.footers.keys() - plan.parts.keys())
    return Draft(plan, pending, changes_parts, bool(pending) and not all(plan.accepts(*one) for one in stored.found))


def _engine_stamp(job: Job, stored: StoredResults) -> str:
    """Make a new stamp if nothing was ever answered, since the cause may have been mended on a remote server."""
    current = engine_stamp(job.engine)
    if stored.answered and stored.plan and stored.plan.engine_stamp.startswith(current):
        return stored.plan.engine_stamp
    return f"{current}-{uuid.uuid4().hex[:8]}"


def _check_columns(context: JobContext, found: Listing) -> pa.Schema:
    """Return the columns to carry over. Names are checked against all that were seen, for the best suggestion."""
    job = context.job
    for name in job.keep_columns or ():
        require_column(name, found.seen, "keep_columns")
    mode = context.mode(found.seen)
    mode.check_columns()
    return ResultColumns(job, mode, found.schema).carried


def _check_first_rows(job: Job, plan: Plan, first: RenderedPart) -> None:
    errors = [row.error for row in first.rows if isinstance(row, Answer) and row.error]
    if len(errors) == len(first.rows) and len(errors) >= min(plan.rows, allowed_failures(job, plan.rows) + 1):
        raise InvalidJob(f"None of the first {len(first.table):,} rows makes a prompt. The first: {errors[0].message}")
    requests = (request for row in first.rows if not isinstance(row, Answer) for request in row.requests[:1])
    if job.samples > 1 and {request.deterministic for request in requests} == {True}:
        log.warning("With a temperature of 0, a row's %d samples will all be the same.", job.samples)


def _with_digests(context: JobContext, stored: StoredResults, plan: Plan, mode: Mode) -> list[PlannedShard]:
    """Read those shards again whose stamps have changed, so that their stored results can be known by their digests."""
    if stored.plan is None or stored.plan.fingerprint != plan.fingerprint:
        return plan.shards
    before = {part.stamp: part.shard for part in stored.plan.parts.values()}
    with_results = {int(match[1]) for name, _ in stored.found if (match := PART_NAME.fullmatch(name))}

    def add_digests(shard: PlannedShard) -> PlannedShard:
        parts = list(plan.parts_of(shard))
        if parts and parts[0].stamp in before:
            return replace(shard, digests=before[parts[0].stamp].digests)
        if not parts or shard.number not in with_results:
            return shard
        return replace(shard, digests=frozenset(part.digest for part in read_parts(context.source, plan, mode, parts)))

    return list(in_parallel(add_digests, plan.shards, width=1 if callable(context.job.prompt) else 4))
