"""Says beforehand what a job will cost, from a sample of its rows."""

import logging
from collections.abc import Sequence
from datetime import UTC, datetime

import msgspec

from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.paid import money, paid_by
from airflow_llm_provider.checkpoint.tries import Try
from airflow_llm_provider.dispatch.allowance import Allowance
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.estimate.backlog import survey_backlog
from airflow_llm_provider.estimate.figures import JobEstimate, describe
from airflow_llm_provider.estimate.sample import ask_sample, cost_of_preview
from airflow_llm_provider.job import Job
from airflow_llm_provider.job.job import is_preview
from airflow_llm_provider.job.limits import pause_time
from airflow_llm_provider.planning import OpenJob, PlannedJob, deployment_for, open_jobs, plan_jobs
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.draft import draft
from airflow_llm_provider.planning.identity import ModelIdentity, identify
from airflow_llm_provider.planning.opened import Logins
from airflow_llm_provider.reporting.summary import Summary
from airflow_llm_provider.storage import join
from airflow_llm_provider.threads import off_loop

log = logging.getLogger(__name__)

#: The most rows that are read, to count duplicates and stored answers. A preview is meant to be quick.
_MOST_READ, _MOST_READ_FOR_PREVIEW = 1_000_000, 50_000
_MOST_TEXT_BYTES_FOR_PREVIEW = 256 << 20
_NIGHT_SECONDS = 8 * 3600


async def estimate(jobs: Sequence[Job], logins: Logins, rows: int, within: float | None) -> str:
    """Ask a sample of each job's rows, and describe the whole. Nothing is written but to the answer cache."""
    opened = _open_whole(jobs, logins)
    model, plans = await plan_jobs(opened)
    caches, allowance, surveyed, estimates = Caches(model, writable=True), Allowance(), [], []
    tries = list[Try]()
    if budget := jobs[0].token_budget:
        allowance.lower_to(budget)
    for planned in filter(None, plans):  # All reading is done before the engine starts.
        cache = await off_loop(caches.open, planned.job)
        backlog = await off_loop(survey_backlog, planned, cache, rows, _MOST_READ)
        surveyed.append((planned, planned.reuse(cache, with_calls=False), backlog))
    try:
        async with Dispatcher(deployment_for(opened, model)) as engine:
            for planned, reuse, backlog in surveyed:
                cost = None
                if backlog.sample:
                    log.info("Asking a sample of %s rows for %s.", f"{len(backlog.sample):,}", planned.job.folder)
                    cost = await ask_sample(planned, reuse, backlog.sample, engine, allowance, tries)
                estimates.append(JobEstimate(planned.job.folder, backlog, cost))
    finally:
        await off_loop(model.check_unchanged)
        for store in (store for _, reuse, _ in surveyed for store in reuse.stores):
            await off_loop(store.save)
        await off_loop(_keep_records, opened[0], tries)
    later = [f"This leaves out {one.job.label}, which reads another's results." for one in opened if one.upstream]
    paid = [f"The sample has cost {money(spent)}."] if (spent := paid_by(tries).cost) else []
    return "\n".join([_describe(opened[0], model, estimates, within), *later, *paid])


def _keep_records(opened: OpenJob, tries: Sequence[Try]) -> None:
    """Record what the samples have paid beside their answers, since the destination is to stay as it is."""
    try:
        for one in tries:
            if one.answer_cache:
                opened.outputs.write(join(one.answer_cache, one.name), msgspec.json.encode(one))
    except ProviderError as error:
        log.warning("What the sample has paid can't be recorded in the cache. %s", error)


async def estimate_after_preview(
    plans: Sequence[PlannedJob | None], summaries: Sequence[Summary], model: ModelIdentity | None = None
) -> None:
    """Log what the previewed jobs would cost as a whole. This asks nothing, and can't fail the preview."""
    previews = [
        (planned, summary)
        for planned, summary in zip(plans, summaries, strict=True)
        if planned and planned.job.preview and not any(map(is_preview, planned.job.source_urls))
    ]
    if not previews:
        return
    try:
        model = model or await off_loop(identify, previews[0][0].deployment, [previews[0][0].plan])
        estimates = [await off_loop(_from_preview, one, summary, model) for one, summary in previews]
        advice = "These answers were to the first rows only. `airflow-llm estimate` asks rows from all over."
        log.info("%s\n%s", _describe(previews[0][0], model, estimates, None), advice)
    except ProviderError as error:
        log.info("There is no estimate for the whole job. %s", error)


def _from_preview(preview: PlannedJob, summary: Summary, model: ModelIdentity) -> JobEstimate:
    (whole,) = _open_whole([preview.job], preview.logins)
    # Counting the rows of a text file means reading all of it.
    if sum(one.size for one in whole.source.shards() if ".parquet" not in one.url) > _MOST_TEXT_BYTES_FOR_PREVIEW:
        raise ProviderError("Its source would take too long to count. Use `airflow-llm estimate`.")
    if not (planned := draft(whole, Inventory(whole.destination), model)):
        raise ProviderError("Its source has no rows.")
    backlog = survey_backlog(planned, Caches(model, writable=False).open(whole.job), 2000, _MOST_READ_FOR_PREVIEW)
    cost = cost_of_preview(preview, summary, backlog.sample) if backlog.sample else None
    if backlog.sample and not cost:
        raise ProviderError("The preview asked the engine nothing. Use `airflow-llm estimate`.")
    return JobEstimate(whole.job.folder, backlog, cost)


def _open_whole(jobs: Sequence[Job], logins: Logins) -> list[OpenJob]:
    return open_jobs([job.model_copy(update={"preview": None}) for job in jobs], logins, writes=False)


def _describe(opened: OpenJob, model: ModelIdentity, estimates: Sequence[JobEstimate], within: float | None) -> str:
    job, now = opened.job, datetime.now(UTC)
    if job.pause_at and not within:
        within = (pause_time(job.pause_at, now, opened.run.zone) - now).total_seconds()
    return describe(
        estimates,
        within=within or _NIGHT_SECONDS,
        budget=job.token_budget,
        own_engine=not model.is_remote,
        price=Price.of(job.engine.price),
        cost_budget=job.cost_budget,
        through_batch=job.engine.runtime.kind == "batch",
    )
