"""Measures what a row costs, by asking a sample or from the results of a preview."""

import asyncio
import math
import statistics
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import NoReturn

from airflow_llm_provider.checkpoint.counts import Counts, allowed_failures
from airflow_llm_provider.checkpoint.paid import paid_by
from airflow_llm_provider.checkpoint.reuse import Reuse, is_cacheable
from airflow_llm_provider.checkpoint.row_asker import RowAsker
from airflow_llm_provider.checkpoint.tries import RunStats, Try, read_tries
from airflow_llm_provider.dispatch.allowance import Allowance
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.dispatch.order import Item, item_for
from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.errors import Paused, ProviderError
from airflow_llm_provider.estimate.backlog import Unanswered
from airflow_llm_provider.estimate.pace import Timed, seconds_per_row
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.reporting.summary import Summary
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import Answer, Bill

# An engine on a GPU works on hundreds of requests at once.
_PREVIEW_THAT_FILLS = 2000


@dataclass(frozen=True, kw_only=True)
class Cost:
    """What one row costs on average, and the sample that says so."""

    prompt_tokens: float
    completion_tokens: float
    #: All that the sample was billed for.
    bill: Bill = field(default_factory=Bill)
    seconds: float
    startup_seconds: float
    #: Those that answered, and what was paid for before they could. A wait for a place takes time, but holds none.
    accelerators: int
    startup_accelerator_seconds: float
    filled_engine: bool
    #: Each sampled row's prompt and completion tokens, whose spread gives the range.
    tokens: list[tuple[int, int]]
    failed: int
    #: How many of the sampled rows the answer cache has gained.
    cached: int = 0
    #: What else the sample has shown, in sentences.
    notes: Sequence[str] = ()


async def ask_sample(
    planned: PlannedJob,
    reuse: Reuse,
    rows: Sequence[Unanswered],
    engine: Dispatcher,
    allowance: Allowance,
    tries: list[Try],
) -> Cost:
    """Ask the rows as a run would. Their answers go to the answer cache, and nowhere else.

    :param tries: The records of the samples before this one, which it joins.
    """
    share = {"worker": 0, "workers": 1, "rows": len(rows), "done_rows": 0, "stats": (stats := RunStats())}
    tries.append(record := Try.begin(planned.job, planned.run, planned.plan.id, state="failed", **share))
    mode, timed = planned.new_mode(), list[Timed]()
    tokens: list[tuple[int, int]] = []
    counts, cached, completion = Counts(), 0, 0

    async def ask(item: Item[Unanswered]) -> None:
        nonlocal cached, completion
        row, group = item.work, RequestGroup(queue)
        asker = RowAsker(group, reuse, row.row_id, row.sample)
        answer = await mode.answer(row.prepared, asker)
        made = max(0, (answer.completion_tokens or 0) - asker.recalled_tokens)
        tokens.append((answer.prompt_tokens or 0, made))
        completion += made
        shard, _, number = row.row_id.rpartition(":")
        counts.count(answer, shard, int(number))
        if group.sent_at:
            timed.append(Timed(group.sent_at, time.monotonic(), made or 1))
        if row.prepared.direct and not asker.followed_up:
            reuse.add_to_cache(row.prepared.requests[0], row.key, answer)
            cached += bool(reuse.cache and is_cacheable(row.prepared.requests[0], answer))

    async def ask_all() -> None:
        for item in sorted(item_for(number, row.prepared.requests, row.key, row) for number, row in enumerate(rows)):
            await queue.start(ask, item)
        await queue.join()

    async def stop_at_budget() -> None:
        limit = await queue.paused()
        if len(tokens) < len(rows):
            raise Paused(f"The sample alone has reached {limit}, so there is no estimate. Try fewer --rows.")

    def note() -> None:
        stats.bill, stats.paid_tokens, record.saved_at = queue.bill, queue.paid_tokens, datetime.now(UTC)
        stats.accelerator_seconds, record.done_rows = pool.accelerator_seconds - leased, len(tokens)

    async def watch_cost() -> NoReturn:
        while True:
            await asyncio.sleep(0.02)
            note()
            if (paid_by(tries).cost or 0) >= (planned.job.cost_budget or math.inf):
                allowance.reach("cost_budget")

    record.through_batch, reuse.origin = False, planned.job.folder  # A sample is asked live.
    pool, leased = engine.pool, engine.pool.accelerator_seconds
    with engine.open(planned.job.limits(mode), allowance) as queue:
        try:
            await first_of(ask_all(), stop_at_budget(), watch_cost())
        finally:
            note()
    record.state = "finished"
    if counts.failed == len(rows):
        raise ProviderError(f"Every row of the sample has failed, so there is no estimate:\n{counts.explain_errors()}")
    working = pool.accelerators_at_work * (time.monotonic() - queue.ready_at) if queue.ready_at else 0
    seconds, filled = seconds_per_row(timed) if timed else (0, True)
    return Cost(
        # The bill has a server's probe too, and the results have the tokens of stored answers.
        prompt_tokens=min(queue.bill.prompt_tokens, counts.prompt_tokens or math.inf) / len(rows),
        completion_tokens=completion / len(rows),
        bill=queue.bill,
        seconds=seconds * len(timed) / len(rows),
        startup_seconds=queue.ready_at - queue.needed_at if queue.ready_at and queue.needed_at else 0,
        accelerators=pool.accelerators_at_work,
        startup_accelerator_seconds=max(0, pool.accelerator_seconds - leased - working),
        filled_engine=filled,
        tokens=tokens,
        failed=counts.failed,
        cached=cached,
        notes=list(_notes(planned, counts, *pool.readiness)),
    )


def _notes(planned: PlannedJob, counts: Counts, ready: int, replicas: int) -> Iterator[str]:
    yield from counts.explain_errors().splitlines()
    if counts.failed > allowed_failures(planned.job, counts.rows):
        yield f"At that rate, the job would fail at its max_error_rate of {planned.job.max_error_rate:g}."
    if 0 < ready < replicas:
        yield f"The sample ended with only {ready} of the {replicas} replicas ready, and the time is for that many."


def cost_of_preview(planned: PlannedJob, summary: Summary, spread: Sequence[Unanswered]) -> Cost | None:
    """Take a preview's figures, and scale its prompt tokens to the length of the prompts all over the source."""
    answers: list[Answer] = []
    for name in planned.plan.parts:
        _, some = planned.destination.read_answers(name) or (None, [])
        answers += [answer for answer in some if answer.finish_reason != "skipped"]
    asked = summary["new_rows"] - summary["duplicates"] - summary["skipped"]
    if asked <= 0 or not (answers and summary["run_seconds"]):
        return None
    parts = planned.render(planned.plan.parts.values())
    first = _mean_length(row for part in parts for row in part.rows if isinstance(row, Prepared))
    tokens = [(answer.prompt_tokens or 0, answer.completion_tokens or 0) for answer in answers]
    accelerators = max((one.stats.accelerators for one in read_tries(planned.destination, planned.run.id)), default=0)
    audio_seconds = summary["paid"]["audio_seconds"] * len(answers) / asked
    return Cost(
        prompt_tokens=summary["prompt_tokens"] / len(answers) * _mean_length(row.prepared for row in spread) / first,
        completion_tokens=summary["completion_tokens"] / len(answers),
        bill=Bill(summary["prompt_tokens"], summary["cached_tokens"], summary["completion_tokens"], audio_seconds),
        seconds=summary["run_seconds"] / asked,
        startup_seconds=summary["startup_seconds"],
        accelerators=accelerators,
        startup_accelerator_seconds=max(0, summary["accelerator_hours"] * 3600 - accelerators * summary["run_seconds"]),
        filled_engine=asked >= _PREVIEW_THAT_FILLS,
        tokens=tokens,
        failed=summary["failed"],
    )


def _mean_length(rows: Iterable[Prepared]) -> float:
    lengths = [1 + sum(len(text) for request in row.requests for text in request.texts()) for row in rows]
    return statistics.fmean(lengths or [1])
