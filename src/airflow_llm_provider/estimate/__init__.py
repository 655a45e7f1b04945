"""Says beforehand what a job will cost, from a sample of its rows."""

import logging
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime

from airflow_llm_provider.checkpoint.plan import Plan
from airflow_llm_provider.dispatch.allowance import Allowance
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.estimate.backlog import Backlog, survey_backlog
from airflow_llm_provider.estimate.figures import Estimate, describe
from airflow_llm_provider.estimate.sample import ask_sample, cost_of_preview
from airflow_llm_provider.job.limits import pause_time
from airflow_llm_provider.planning import check_jobs, deployment_for
from airflow_llm_provider.planning.context import JobContext, watched
from airflow_llm_provider.planning.draft import draft_plan
from airflow_llm_provider.planning.stored import StoredResults
from airflow_llm_provider.reporting.summary import Summary
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Login
from airflow_llm_provider.working.reuse import Caches, Reuse

log = logging.getLogger(__name__)

Logins = Mapping[str, Login]

#: The most rows that are read, to count duplicates and stored answers. A preview is meant to be quick.
_MOST_READ, _MOST_READ_FOR_PREVIEW = 1_000_000, 50_000
_MOST_TEXT_BYTES_FOR_PREVIEW = 256 << 20
_NIGHT_SECONDS = 8 * 3600


async def estimate(contexts: Sequence[JobContext], logins: Logins, rows: int, within: float | None) -> str:
    """Ask a sample of each job's rows, and describe the whole. Nothing is written but to the answer cache."""
    contexts = [_without_preview(context, logins) for context in contexts]
    drafts = await watched(contexts, off_loop(check_jobs, contexts, logins))
    deployment, surveyed, estimates = deployment_for(contexts, logins), [], []
    caches, allowance = Caches(deployment), Allowance()
    if budget := contexts[0].job.token_budget:
        allowance.lower_to(budget)
    for context, draft in zip(contexts, drafts, strict=True):  # All reading is done before the engine starts.
        if draft:
            found = await watched([context], off_loop(_survey, context, draft.plan, caches, rows, _MOST_READ))
            surveyed.append((context, context.mode(draft.plan.schema), *found))
    try:
        async with Dispatcher(deployment) as engine:
            for context, mode, reuse, backlog in surveyed:
                cost = None
                if backlog.sample:
                    log.info("Asking a sample of %s rows for %s.", f"{len(backlog.sample):,}", context.job.folder)
                    cost = await ask_sample(context, mode, reuse, backlog.sample, engine, allowance)
                estimates.append(Estimate(context.job.folder, backlog, cost))
    finally:
        for store in (store for _, _, reuse, _ in surveyed for store in reuse.stores):
            await off_loop(store.save)
    later = [f"This leaves out {one.job.label}, which reads another's results." for one in contexts if one.upstream]
    return "\n".join([_describe(contexts[0], estimates, within), *later])


async def estimate_after_preview(contexts: Sequence[JobContext], logins: Logins, summaries: Sequence[Summary]) -> None:
    """Log what the previewed jobs would cost as a whole. This asks nothing, and can't fail the preview."""
    previews = [
        (context, context.plan, summary)
        for context, summary in zip(contexts, summaries, strict=True)
        if context.job.preview and context.plan and not context.upstream
    ]
    try:
        if estimates := [await watched([one[0]], off_loop(_from_preview, logins, *one)) for one in previews]:
            advice = "These answers were to the first rows only. `airflow-llm estimate` asks rows from all over."
            log.info("%s\n%s", _describe(contexts[0], estimates, None), advice)
    except ProviderError as error:
        log.info("There is no estimate for the whole job. %s", error)


def _from_preview(logins: Logins, preview: JobContext, previewed: Plan, summary: Summary) -> Estimate:
    whole = _without_preview(preview, logins)
    # Counting the rows of a text file means reading all of it.
    if sum(one.size for one in whole.source.shards() if ".parquet" not in one.url) > _MOST_TEXT_BYTES_FOR_PREVIEW:
        raise ProviderError("Its source would take too long to count. Use `airflow-llm estimate`.")
    if not (draft := draft_plan(whole, StoredResults(None), previewed.weights)):
        raise ProviderError("Its source has no rows.")
    whole.plan = draft.plan
    caches = Caches(whole.deployment(), read_only=True)
    _, backlog = _survey(whole, draft.plan, caches, 2000, _MOST_READ_FOR_PREVIEW)
    cost = cost_of_preview(preview, previewed, summary, backlog.sample) if backlog.sample else None
    if backlog.sample and not cost:
        raise ProviderError("The preview asked the engine nothing. Use `airflow-llm estimate`.")
    return Estimate(whole.job.folder, backlog, cost)


def _without_preview(context: JobContext, logins: Logins) -> JobContext:
    return JobContext(context.job.model_copy(update={"preview": None}), logins, context.run)


def _survey(context: JobContext, plan: Plan, caches: Caches, rows: int, most_read: int) -> tuple[Reuse, Backlog]:
    reuse = Reuse(context, plan, caches.open(context), with_calls=False)
    return reuse, survey_backlog(context, plan, reuse, rows, most_read)


def _describe(context: JobContext, estimates: Sequence[Estimate], within: float | None) -> str:
    job, now = context.job, datetime.now(UTC)
    if job.pause_at and not within:
        within = (pause_time(job.pause_at, now, context.run.zone) - now).total_seconds()
    own_engine = not job.engine.runtime.addresses(context.deployment())
    return describe(estimates, within=within or _NIGHT_SECONDS, budget=job.token_budget, own_engine=own_engine)
