"""The first stage makes every cheap check, and a plan for each job that keeps what is still right."""

import logging
from collections.abc import Mapping, Sequence

from airflow_llm_provider.checkpoint.tries import write_shares
from airflow_llm_provider.errors import InvalidJob, Paused, ProviderError
from airflow_llm_provider.job import Job, upstream_jobs
from airflow_llm_provider.models.weights import is_hub_name
from airflow_llm_provider.planning.carry_over import carry_over
from airflow_llm_provider.planning.chain import check_against_upstream, link_jobs
from airflow_llm_provider.planning.context import JobContext, watched
from airflow_llm_provider.planning.draft import Draft, draft_plan
from airflow_llm_provider.planning.identity import ModelIdentity
from airflow_llm_provider.planning.stored import StoredResults, read_stored
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Login
from airflow_llm_provider.working.pausing import paused_by_upstream

log = logging.getLogger(__name__)


def check_jobs(
    contexts: Sequence[JobContext], logins: Mapping[str, Login], loaded: Deployment | None = None
) -> list[Draft | None]:
    """Check the jobs and draft their plans, without writing anything.

    A job gets None if it is to be skipped, or must wait for the results of another.

    :param loaded: The model, if it is loaded already, so that its weights are no longer ours to choose.
    """
    stored = [read_stored(context.destination, context.job) for context in contexts]
    weights = _weights(loaded or Deployment(contexts[0].job.engine, logins), stored, loaded=bool(loaded))
    if any(context.job.answer_cache for context in contexts):
        ModelIdentity(Deployment(contexts[0].job.engine, logins, weights))
    followers, drafts = link_jobs(contexts), []
    for context, found in zip(contexts, stored, strict=True):
        context.weights = weights
        drafts.append(None if context.upstream else draft_plan(context, found, weights))
    schemas = {context: draft.plan.schema for context, draft in zip(contexts, drafts, strict=True) if draft}
    for context in followers:
        check_against_upstream(context, schemas)
    return drafts


def refuse_chains(jobs: Sequence[Job]) -> None:
    for number, upstream in upstream_jobs(jobs).items():
        if upstream:
            raise InvalidJob(
                f"A group plans all its jobs at once, but {jobs[number].label} reads the results of "
                f"{jobs[upstream[0]].label}. Put it in a second group, or run both in one BatchInferenceOperator."
            )


async def plan_after_upstream(context: JobContext) -> None:
    """Wait for the jobs whose results this one reads, if there are any, and plan it then."""
    for other in context.upstream:
        await other.ended.wait()
        if isinstance(other.failure, Paused):
            raise paused_by_upstream(context, other)
        if other.failure:
            failure = ProviderError(f"It was not run, because it reads the results of {other.job.label}, which failed.")
            failure.retryable = other.failure.retryable
            raise failure
    if context.upstream and any(other.plan for other in context.upstream):
        stored = await off_loop(read_stored, context.destination, context.job)
        draft = await watched([context], off_loop(draft_plan, context, stored, context.weights))
        await watched([context], off_loop(write_plans, [context], [draft]))


def write_plans(contexts: Sequence[JobContext], drafts: Sequence[Draft | None], workers: int = 1) -> None:
    """Take the destinations over, which also shows that they can be written."""
    for context, draft in zip(contexts, drafts, strict=True):
        if draft:
            if draft.changes_parts:
                context.destination.withdraw_success()
            context.destination.take_over(draft.plan)
            context.plan, context.rows_left = draft.plan, draft.rows_left(workers, context.job.samples)
            if workers > 1:
                write_shares(context.destination, draft.plan.id, context.rows_left)
            log.info("Planned for %s: %s", context.job.folder, draft)
            pending = [part for name, part in draft.plan.parts.items() if name in draft.pending]
            context.pending_shards = {part.shard.number for part in pending}
            if draft.replaces_answers and (rows := carry_over(context, draft.plan, pending)):
                log.info("%s of those rows ask what they asked before, and keep their answers.", f"{rows:,}")


def join_plans(contexts: Sequence[JobContext], plan_ids: Sequence[str | None]) -> None:
    """Work under the plans that a group's first task wrote."""
    for context, plan_id in zip(contexts, plan_ids, strict=True):
        context.plan = context.destination.join(plan_id) if plan_id else None
        if context.plan and context.plan.pin:
            context.source.stay_at(context.plan.pin)


def deployment_for(contexts: Sequence[JobContext], logins: Mapping[str, Login]) -> Deployment:
    """Say what must be served for the planned jobs."""
    weights = next((plan.weights for context in contexts if (plan := context.plan) and plan.parts), None)
    jobs = [context.job for context in contexts]
    samplings = [job.make_mode().sampling for job in jobs]
    return Deployment(
        jobs[0].engine, logins, weights or contexts[0].weights, frozenset(job.mode for job in jobs), samplings
    )


def _weights(deployment: Deployment, stored: Sequence[StoredResults], *, loaded: bool) -> str | None:
    """Choose the weights. A model on the Hub stays at the commit that the destination first used."""
    engine = deployment.engine
    earlier = [
        found.plan.weights
        for found in stored
        if found.plan and found.answered
        if (found.plan.fingerprint["engine"].get("model"), found.plan.revision) == (engine.model, engine.revision)
    ]
    if earlier and is_hub_name(deployment.model) and not (loaded and earlier[0]):
        return earlier[0]
    return (deployment.weights if loaded else engine.runtime.identify(deployment)) or next(iter(earlier), None)
