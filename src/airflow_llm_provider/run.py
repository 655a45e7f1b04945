"""A whole run, top to bottom: check, plan, serve, dispatch, finish. Many workers take the same steps apart."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import msgspec

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.job import Job
from airflow_llm_provider.models.weights import identify
from airflow_llm_provider.pipeline.context import Context
from airflow_llm_provider.pipeline.finishing.finish import finish
from airflow_llm_provider.pipeline.finishing.summary import Summary
from airflow_llm_provider.pipeline.planning import planner
from airflow_llm_provider.pipeline.results.plan import Plan
from airflow_llm_provider.pipeline.working.progress import Effort
from airflow_llm_provider.pipeline.working.share import Share
from airflow_llm_provider.pipeline.working.worker import Worker
from airflow_llm_provider.serving.pool import EnginePool
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)

T = TypeVar("T")
Logins = Mapping[str, Login]


async def run(jobs: Sequence[Job], logins: Logins) -> list[Summary]:
    """Run the jobs on one load of their model. All are checked before it, and all run even if one fails."""
    contexts, engine = [Context(job, logins) for job in jobs], jobs[0].engine
    drafts = await off_loop(planner.plan, contexts, partial(identify, engine, logins))
    plans = [draft.plan if draft else None for draft in drafts]
    async with _pool(jobs, logins, plans) as pool:
        return await _each(partial(_work_and_finish, pool, contexts[-1]), contexts, plans)


async def run_on(pool: EnginePool, jobs: Sequence[Job], logins: Logins) -> list[Summary]:
    """Run the jobs on a model that is loaded, and leave it so."""
    contexts = [Context(job, logins) for job in jobs]
    drafts = await off_loop(planner.plan, contexts, lambda: pool.weights, loaded=True)
    plans = [draft.plan if draft else None for draft in drafts]
    return await _each(partial(_work_and_finish, pool, None), contexts, plans)


async def plan_shares(jobs: Sequence[Job], logins: Logins, workers: int) -> tuple[list[str | None], list[int]]:
    """The plans' ids, and those of the workers that have something to do."""
    contexts = [Context(job, logins) for job in jobs]
    drafts = await off_loop(planner.plan, contexts, partial(identify, jobs[0].engine, logins))
    busy = {
        position % workers
        for draft in filter(None, drafts)
        for position, name in enumerate(draft.plan.parts)
        if name in draft.pending
    }
    return [draft.plan.id if draft else None for draft in drafts], sorted(busy)


async def work_share(
    jobs: Sequence[Job], logins: Logins, plan_ids: Sequence[str | None], index: int, workers: int
) -> list[dict[str, Any]]:
    """Be one of the workers. Returns its effort for each job."""
    contexts, plans = await off_loop(_join, jobs, logins, plan_ids)
    async with _pool(jobs, logins, plans) as pool:

        async def contribute(context: Context, plan: Plan | None) -> dict[str, Any]:
            effort = await _work(context, plan, pool, last=context is contexts[-1], index=index, workers=workers)
            return msgspec.json.decode(msgspec.json.encode(effort), type=dict)

        return await _each(contribute, contexts, plans)


async def finish_shares(
    jobs: Sequence[Job], logins: Logins, plan_ids: Sequence[str | None], by_worker: Sequence[Sequence[dict[str, Any]]]
) -> list[Summary]:
    contexts, plans = await off_loop(_join, jobs, logins, plan_ids)

    async def conclude(context: Context, plan: Plan | None) -> Summary:
        efforts = [msgspec.convert(reports[contexts.index(context)], Effort) for reports in by_worker]
        return await off_loop(finish, context, plan, efforts)

    return await _each(conclude, contexts, plans)


async def _work_and_finish(pool: EnginePool, last: Context | None, context: Context, plan: Plan | None) -> Summary:
    effort = await _work(context, plan, pool, last=context is last)
    return await off_loop(finish, context, plan, [effort])


async def _work(
    context: Context, plan: Plan | None, pool: EnginePool, *, last: bool, index: int = 0, workers: int = 1
) -> Effort:
    """The engine starts only once there is something to ask it, and goes as soon as the last job has its answers."""
    if not (plan and plan.parts and (share := await off_loop(Share, context, plan, index, workers)).pending):
        return Effort()
    used = pool.device_seconds
    effort = await Worker(context, plan, share, pool, pool.release if last else lambda: None).run()
    effort.accelerator_seconds = pool.device_seconds - used
    return effort


async def _each(
    step: Callable[[Context, Plan | None], Awaitable[T]], contexts: Sequence[Context], plans: Sequence[Plan | None]
) -> list[T]:
    outcomes, failures = [], {}
    for context, plan in zip(contexts, plans, strict=True):
        try:
            outcomes.append(await step(context, plan))
        except ProviderError as error:
            if len(contexts) == 1:
                raise
            log.error("The job for %s failed: %s", context.job.folder, error)
            failures[context.job.folder] = error
        finally:
            context.give_up()
    if failures:
        listed = "".join(f"\n- {folder}: {error}" for folder, error in failures.items())
        combined = ProviderError(f"{len(failures)} of {len(contexts)} jobs failed:{listed}")
        combined.retryable = any(error.retryable for error in failures.values())
        raise combined
    return outcomes


def _join(
    jobs: Sequence[Job], logins: Logins, plan_ids: Sequence[str | None]
) -> tuple[list[Context], list[Plan | None]]:
    contexts = [Context(job, logins) for job in jobs]
    pairs = zip(contexts, plan_ids, strict=True)
    return contexts, [context.destination.join(plan_id) if plan_id else None for context, plan_id in pairs]


def _pool(jobs: Sequence[Job], logins: Logins, plans: Sequence[Plan | None]) -> EnginePool:
    weights = next((plan.weights for plan in plans if plan and plan.parts), None)
    return EnginePool(jobs[0].engine, logins, weights, {job.mode for job in jobs})
