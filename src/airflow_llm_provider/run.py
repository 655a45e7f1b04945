"""A whole run, top to bottom: check, plan, serve, ask, write, finish."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.checkpoint.tries import RunStats
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.dispatch.order import Item, item_for, sort_block
from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.estimate import estimate_after_preview
from airflow_llm_provider.job import InferenceOptions, Job
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning import (
    check_jobs,
    deployment_for,
    join_plans,
    plan_after_upstream,
    refuse_chains,
    write_plans,
)
from airflow_llm_provider.planning.context import JobContext, raise_failures, watched
from airflow_llm_provider.reporting.report import RunReport
from airflow_llm_provider.reporting.summary import Summary
from airflow_llm_provider.threads import all_of, off_loop
from airflow_llm_provider.types import Answer, Login, RunInfo
from airflow_llm_provider.working.finish import finish
from airflow_llm_provider.working.ledger import Ledger
from airflow_llm_provider.working.pausing import summaries_of
from airflow_llm_provider.working.turns import Turn, taking_turns
from airflow_llm_provider.working.worker import answer_rows

Logins = Mapping[str, Login]


async def run(
    jobs: Sequence[Job], logins: Logins, loaded: Dispatcher | None = None, *, info: RunInfo | None = None
) -> list[Summary]:
    """Run the jobs on one load of their model. All are checked before it loads, and all run even if one fails.

    :param loaded: A dispatcher whose model is loaded already, and is to stay so.
    :param info: The Dag run or the command that this is a try of. By default it is a run of its own.
    """
    contexts = _contexts(jobs, logins, info)
    report = RunReport(contexts)
    drafts = await watched(contexts, off_loop(check_jobs, contexts, logins, loaded.pool.deployment if loaded else None))
    await watched(contexts, off_loop(write_plans, contexts, drafts))
    summaries: dict[JobContext, Summary] = {}

    async def run_job(context: JobContext, turn: Turn) -> None:
        with context.keeping_failure():
            with turn:
                await plan_after_upstream(context)
                stats = await watched([context], answer_rows(context, turn))
            summaries[context] = await off_loop(finish, context, [stats], report)

    dispatcher = loaded or Dispatcher(deployment_for(contexts, logins))
    async with report.at_the_end():
        async with taking_turns(dispatcher, Ledger(contexts), len(jobs), keep_engine=bool(loaded)) as turns:
            await all_of(*map(run_job, contexts, turns))
        return await _conclude(contexts, logins, summaries)


async def plan_shares(
    jobs: Sequence[Job], logins: Logins, workers: int, *, info: RunInfo | None = None
) -> tuple[list[str | None], list[int]]:
    """Do the first step of a group. Return the plans' ids, and the numbers of the workers that have work."""
    refuse_chains(jobs)
    contexts = _contexts(jobs, logins, info)
    drafts = await watched(contexts, off_loop(check_jobs, contexts, logins))
    await watched(contexts, off_loop(write_plans, contexts, drafts, workers))
    busy = {worker for context in contexts for worker, rows in enumerate(context.rows_left) if rows}
    return [draft.plan.id if draft else None for draft in drafts], sorted(busy)


async def work_share(
    jobs: Sequence[Job],
    logins: Logins,
    plan_ids: Sequence[str | None],
    index: int,
    workers: int,
    *,
    info: RunInfo | None = None,
) -> list[dict[str, Any]]:
    """Be one of a group's workers, and return what it did for each job."""
    contexts = _contexts(jobs, logins, info)
    await off_loop(join_plans, contexts, plan_ids)
    done: dict[JobContext, RunStats] = {}

    async def work(context: JobContext, turn: Turn) -> None:
        with context.keeping_failure(), turn:
            done[context] = await watched([context], answer_rows(context, turn, index, workers))

    ledger = Ledger(contexts, index, workers)
    async with RunReport(contexts, worker=index).at_the_end():
        async with taking_turns(Dispatcher(deployment_for(contexts, logins), workers), ledger, len(jobs)) as turns:
            await all_of(*map(work, contexts, turns))
        raise_failures(contexts)
    await ledger.log_end()
    return [msgspec.json.decode(msgspec.json.encode(done[context])) for context in contexts]


async def finish_shares(
    jobs: Sequence[Job],
    logins: Logins,
    plan_ids: Sequence[str | None],
    by_worker: Sequence[Sequence[dict[str, Any]]],
    *,
    info: RunInfo | None = None,
) -> list[Summary]:
    """Do the last step of a group, given what each of its workers did."""
    contexts = _contexts(jobs, logins, info)
    await off_loop(join_plans, contexts, plan_ids)
    summaries, report = {}, RunReport(contexts)
    async with report.at_the_end():
        for number, context in enumerate(contexts):
            with context.keeping_failure():
                stats = [msgspec.convert(done[number], RunStats) for done in by_worker]
                summaries[context] = await off_loop(finish, context, stats, report)
        return await _conclude(contexts, logins, summaries)


def _contexts(jobs: Sequence[Job], logins: Logins, info: RunInfo | None) -> list[JobContext]:
    info = info or RunInfo.new()
    return [JobContext(job, logins, info) for job in jobs]


async def _conclude(contexts: list[JobContext], logins: Logins, finished: dict[JobContext, Summary]) -> list[Summary]:
    summaries = summaries_of(contexts, finished)
    await estimate_after_preview(contexts, logins, summaries)
    return summaries


async def generate(dispatcher: Dispatcher, options: InferenceOptions, prompts: Sequence[Any]) -> list[Answer]:
    """Answer prompts that are in memory, with a job's order, window, retries and restarts."""
    mode = options.make_mode(pa.schema({"prompt": pa.string()}))
    rows = [mode.prepare({"prompt": prompt})[0] for prompt in prompts]
    answers = {number: row for number, row in enumerate(rows) if isinstance(row, Answer)}
    prepared = [(number, row) for number, row in enumerate(rows) if isinstance(row, Prepared)]
    items = [item_for(number, row.requests, row.requests[0].digest(b""), row) for number, row in prepared]

    async def answer(item: Item[Prepared]) -> None:
        answers.update(dict.fromkeys(item.rows, await mode.answer(item.work, Asker(RequestGroup(queue)))))

    with dispatcher.open(options.limits(mode)) as queue:
        for item in sort_block(items):
            await queue.start(answer, item)
        await queue.join()
    return [answers[number] for number in range(len(prompts))]
