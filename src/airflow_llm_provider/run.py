"""A whole run, top to bottom: check, plan, serve, ask, write, finish."""

import asyncio
import contextlib
import functools
import logging
import operator
from collections.abc import Awaitable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.checkpoint.counts import Counts
from airflow_llm_provider.checkpoint.tries import RunStats
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.dispatch.order import Item, item_for, sort_block
from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.errors import Paused, ProviderError
from airflow_llm_provider.estimate import estimate_after_preview
from airflow_llm_provider.job import InferenceOptions, Job
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning import OpenJob, PlannedJob, deployment_for, open_jobs, plan_job, plan_jobs, take_over
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.chain import refuse_chains
from airflow_llm_provider.planning.identity import LoadedModel
from airflow_llm_provider.planning.joining import check_same_code, identify_as_planned, join_plan
from airflow_llm_provider.planning.opened import Logins
from airflow_llm_provider.reporting.outcome import JobOutcome, summaries_of
from airflow_llm_provider.reporting.report import RunReport
from airflow_llm_provider.reporting.summary import Summary, summarise
from airflow_llm_provider.threads import all_of, off_loop
from airflow_llm_provider.types import Answer, RunInfo
from airflow_llm_provider.working.batches.looking import look_in, look_in_until_ended, uses_batches
from airflow_llm_provider.working.batches.outbox import Commitments
from airflow_llm_provider.working.batches.round import answer_in_batches
from airflow_llm_provider.working.batches.waiting import Wait, Waiting, Watch
from airflow_llm_provider.working.early_start import EarlyStart
from airflow_llm_provider.working.finish import finish
from airflow_llm_provider.working.ledger import Ledger
from airflow_llm_provider.working.turns import Turn, taking_turns
from airflow_llm_provider.working.worker import answer_rows

log = logging.getLogger(__name__)


async def run(
    jobs: Sequence[Job],
    logins: Logins,
    loaded: LoadedModel | None = None,
    *,
    info: RunInfo | None = None,
    wait: Wait = Watch.wait,
) -> list[Summary]:
    """Run the jobs on one load of their model. All are checked before it loads, and all run even if one fails.

    :param loaded: A model that is loaded already, and is to stay so.
    :param info: The Dag run or the command that this is a try of. By default it is a run of its own.
    :param wait: Waits for a service's batches, after which the run begins again.
    """
    info = info or RunInfo.new()
    while True:
        try:
            return await _run_once(jobs, logins, loaded, info)
        except Waiting as waiting:
            watch = waiting.watch
        await wait(watch, logins)


async def _run_once(jobs: Sequence[Job], logins: Logins, loaded: LoadedModel | None, info: RunInfo) -> list[Summary]:
    async with contextlib.AsyncExitStack() as stack:
        opened = stack.enter_context(_opened(jobs, logins, info))
        report, early = RunReport(opened), EarlyStart(opened, loaded, stack)
        commitments = Commitments(await look_in(opened))
        model, plans = await plan_jobs(opened, loaded, meanwhile=early.while_planning)
        ledger = Ledger(opened)
        for planned in filter(None, plans):
            await _begin(planned, ledger, report)
        ended = {one: asyncio.Future[JobOutcome | Watch]() for one in opened}

        async def run_job(job: OpenJob, planned: PlannedJob | None, turn: Turn) -> Summary:
            with turn:
                upstream = _unless_waiting([await ended[other] for other in job.upstream])
                if _have_results(job, upstream) and (planned := await plan_job(job, Caches(model, writable=False))):
                    await _begin(planned, ledger, report)
                if planned is None:
                    return _skipped(job)
                if uses_batches(job.job):
                    stats = await answer_in_batches(planned, turn, commitments)
                else:
                    stats = [await answer_rows(planned, turn)]
            return await off_loop(finish, planned, stats, report)

        async def end_job(job: OpenJob, planned: PlannedJob | None, turn: Turn) -> None:
            try:
                ended[job].set_result(await _outcome(job, run_job(job, planned, turn), report))
            except Waiting as waiting:
                ended[job].set_result(waiting.watch)

        dispatcher = early.dispatcher(model)
        async with report.at_the_end():
            async with taking_turns(dispatcher, model, ledger, len(jobs), keep_engine=bool(loaded)) as turns:
                await all_of(*map(end_job, opened, plans, turns))
            summaries = summaries_of(_unless_waiting([ended[one].result() for one in opened]))
            await estimate_after_preview(plans, summaries, model)
            return summaries


async def plan_shares(
    jobs: Sequence[Job], logins: Logins, workers: int, *, info: RunInfo | None = None
) -> tuple[list[str | None], list[int]]:
    """Do the first step of a group. Return the plans' ids, and the numbers of the workers that have work."""
    refuse_chains(jobs)
    with _opened(jobs, logins, info) as opened:
        await look_in_until_ended(opened)
        _, plans = await plan_jobs(opened, workers=workers)
        for planned in filter(None, plans):
            await off_loop(take_over, planned, workers)
    busy = {worker for planned in filter(None, plans) for worker, rows in enumerate(planned.rows_left(workers)) if rows}
    if any(map(uses_batches, jobs)):
        log.info("The service does the work, so the group needs no workers. Its last task sends the batches.")
        busy = set()
    return [planned.plan.id if planned else None for planned in plans], sorted(busy)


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
    with _opened(jobs, logins, info) as opened:
        plans, report = await _join(opened, plan_ids), RunReport(opened, worker=index)
        model = await off_loop(identify_as_planned, opened[0], list(filter(None, plans)))
        ledger, outcomes = Ledger(opened, index, workers), dict[OpenJob, JobOutcome]()
        for planned in filter(None, plans):
            report.expect(planned)
            await ledger.expect(planned)

        async def work(planned: PlannedJob | None, turn: Turn) -> dict[str, Any]:
            with turn:
                stats = await answer_rows(planned, turn, index, workers) if planned else RunStats()
            return msgspec.json.decode(msgspec.json.encode(stats), type=dict)

        async def end_job(job: OpenJob, planned: PlannedJob | None, turn: Turn) -> None:
            outcomes[job] = await _outcome(job, work(planned, turn), report)

        async with report.at_the_end():
            dispatcher = Dispatcher(deployment_for(opened, model), workers)
            async with taking_turns(dispatcher, model, ledger, len(jobs)) as turns:
                await all_of(*map(end_job, opened, plans, turns))
            done = summaries_of([outcomes[one] for one in opened])
        await ledger.log_end()
        return done


async def finish_shares(
    jobs: Sequence[Job],
    logins: Logins,
    plan_ids: Sequence[str | None],
    by_worker: Sequence[Sequence[dict[str, Any]]],
    *,
    info: RunInfo | None = None,
    wait: Wait = Watch.wait,
) -> list[Summary]:
    """Do the last step of a group, given what each of its workers did."""
    if any(map(uses_batches, jobs)):
        return await run(jobs, logins, info=info, wait=wait)
    with _opened(jobs, logins, info) as opened:
        plans, report = await _join(opened, plan_ids), RunReport(opened)

        def finish_job(number: int) -> Summary:
            if (planned := plans[number]) is None:
                return _skipped(opened[number])
            report.expect(planned)
            check_same_code(planned)
            return finish(planned, [msgspec.convert(done[number], RunStats) for done in by_worker], report)

        async with report.at_the_end():
            outcomes = [await _outcome(job, off_loop(finish_job, number), report) for number, job in enumerate(opened)]
            summaries = summaries_of(outcomes)
            await estimate_after_preview(plans, summaries)
            return summaries


@contextlib.contextmanager
def _opened(jobs: Sequence[Job], logins: Logins, info: RunInfo | None) -> Iterator[list[OpenJob]]:
    opened = open_jobs(jobs, logins, info)
    try:
        yield opened
    finally:  # Threads that the run has left behind stop retrying.
        for storage in (storage for one in opened for storage in (one.inputs, one.outputs)):
            storage.give_up()


async def _join(opened: Sequence[OpenJob], plan_ids: Sequence[str | None]) -> list[PlannedJob | None]:
    return [await off_loop(join_plan, one, plan_id) for one, plan_id in zip(opened, plan_ids, strict=True)]


async def _begin(planned: PlannedJob, ledger: Ledger, report: RunReport) -> None:
    await off_loop(take_over, planned)
    report.expect(planned)
    await ledger.expect(planned)


def _unless_waiting(ends: Sequence[JobOutcome | Watch]) -> list[JobOutcome]:
    """Return the jobs' outcomes, or raise ``Waiting`` for all those that have none yet."""
    if watches := [end for end in ends if isinstance(end, Watch)]:
        raise Waiting(functools.reduce(operator.or_, watches))
    return [end for end in ends if isinstance(end, JobOutcome)]


def _have_results(job: OpenJob, upstream: Sequence[JobOutcome]) -> bool:
    """Say whether the jobs that this one reads have left it results. If one hasn't finished, this one can't."""
    for other in upstream:
        cause = f"It was not run, because it reads the results of {other.opened.job.label}, which"
        if isinstance(other.error, Paused):
            raise Paused(f"{cause} has paused.", summarise(job.job, Counts(), []) | {"paused": True, "rows_left": None})
        if other.error:
            failure = ProviderError(f"{cause} failed.")
            failure.retryable = other.error.retryable
            raise failure
    return any(isinstance(other.result, dict) and "job_skipped" not in other.result for other in upstream)


def _skipped(job: OpenJob) -> Summary:
    return summarise(job.job, Counts(), []) | {"job_skipped": True}


async def _outcome(job: OpenJob, work: Awaitable[Summary], report: RunReport) -> JobOutcome:
    """Keep a job's failure as its outcome, so that the task's other jobs can still run."""
    try:
        return JobOutcome(job, await work)
    except ProviderError as error:
        if not isinstance(error, Paused):
            cause = str(error).partition("\n")[0].removesuffix("Its last log lines:").rstrip(": ")
            log.info("There is a failure in %s, which is explained at the end: %s", job.job.label, cause)
        report.failed(job, error)
        return JobOutcome(job, error)


async def generate(dispatcher: Dispatcher, options: InferenceOptions, prompts: Sequence[Any]) -> list[Answer]:
    """Answer prompts that are in memory, with a job's order, window, retries and restarts."""
    mode = options.make_mode(pa.schema({"prompt": pa.string()}))
    mode.for_caller = True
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
