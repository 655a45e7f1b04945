"""Reads, dispatches, journals and commits at once, so that the engine waits for none of it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import aclosing
from functools import partial
from typing import NoReturn

from airflow_llm_provider.errors import PlanReplaced, ProviderError
from airflow_llm_provider.pipeline.budget import check_failures
from airflow_llm_provider.pipeline.context import Context
from airflow_llm_provider.pipeline.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.pipeline.dispatch.issue import issue
from airflow_llm_provider.pipeline.dispatch.order import arrange
from airflow_llm_provider.pipeline.dispatch.ticket import Ticket
from airflow_llm_provider.pipeline.reading import Rendered
from airflow_llm_provider.pipeline.results.journal import Journal
from airflow_llm_provider.pipeline.results.plan import Plan
from airflow_llm_provider.pipeline.working.open_part import OpenPart
from airflow_llm_provider.pipeline.working.progress import Effort, Progress
from airflow_llm_provider.pipeline.working.share import Share
from airflow_llm_provider.threads import each_off_loop, first_of, off_loop
from airflow_llm_provider.types import Answer, Pool

log = logging.getLogger(__name__)

JOURNAL_SECONDS = 5
_LAST_FLUSH_SECONDS = 3
# No new block is begun while more than this many are in memory.
_BLOCKS_HELD = 1.6
_UPLOADS = 4


class Worker:
    """:param done_with_engine: Called as soon as no further request will be made."""

    def __init__(
        self, context: Context, plan: Plan, share: Share, pool: Pool, done_with_engine: Callable[[], object]
    ) -> None:
        self._job, self._destination, self._plan, self._share = context.job, context.destination, plan, share
        self._done_with_engine = done_with_engine
        self._dispatcher = Dispatcher(pool, self._job, context.source if self._job.image_columns else None)
        self._journal = Journal(context.destination, share.segments)
        self._progress = Progress(share.rows, share.finished)
        self._complete: asyncio.Queue[OpenPart] = asyncio.Queue()
        self._unanswered = len(share.pending)
        self._held = 0.0
        self._released, self._answered = asyncio.Event(), asyncio.Event()
        self._clearing = asyncio.Lock()
        self._cleared = self._warned = False

    async def run(self) -> Effort:
        uploads = [self._commit() for _ in range(_UPLOADS)]
        try:
            await first_of(self._answer_all(), self._keep_journal(), self._prune_journal(), *uploads)
        except BaseException as error:
            self._done_with_engine()
            if not isinstance(error, PlanReplaced):
                await self._save_what_is_left(
                    patience=None if isinstance(error, ProviderError) else _LAST_FLUSH_SECONDS
                )
            raise
        await self._journal.settle()
        return self._progress.effort

    async def _answer_all(self) -> None:
        dispatcher, effort = self._dispatcher, self._progress.effort
        progress = self._progress.show(lambda: dispatcher.ready_at, lambda: dispatcher.in_flight)
        await first_of(self._feed(), dispatcher.run(), progress)
        self._done_with_engine()
        effort.restarts, effort.retries = dispatcher.restarts, dispatcher.retries
        effort.engine_version = dispatcher.engine_version
        if dispatcher.started_at and dispatcher.ready_at:
            effort.startup_seconds = dispatcher.ready_at - dispatcher.started_at
            effort.run_seconds = time.monotonic() - dispatcher.ready_at
        await self._complete.join()

    async def _feed(self) -> None:
        """Blocks follow each other in one queue, so there is no barrier at the end of a part, a shard or a block."""
        block: list[Ticket] = []
        weight, begun = 0.0, time.monotonic()
        async with aclosing(each_off_loop(self._share.open_parts())) as parts:
            async for opened, read in parts:
                block += self._open(opened, read)
                weight += opened.weight
                if block:
                    self._dispatcher.warm_up()
                if weight >= 1 or (block and self._dispatcher.hungry and time.monotonic() - begun > 2):
                    await self._submit(block)
                    await self._wait_for_memory()
                    block, weight, begun = [], 0.0, time.monotonic()
        await self._submit(block)
        await self._answered.wait()

    def _open(self, opened: OpenPart, read: Rendered) -> list[Ticket]:
        self._held += opened.weight
        self._progress.effort.new_rows += len(opened.unasked)
        tickets: list[Ticket] = []
        for row, (ask, answer) in enumerate(zip(read.asks, opened.answers, strict=True)):
            if answer:
                self._count(opened, row, answer)
            elif not isinstance(ask, Answer):
                values = read.rows[row // self._job.samples]
                tickets += issue(self._share.renderer, ask, values, partial(self._receive, opened, row))
        if not opened.missing:
            self._close(opened)
        return tickets

    async def _submit(self, block: list[Ticket]) -> None:
        tickets = await off_loop(arrange, block)
        self._progress.effort.duplicates += len(block) - len(tickets)
        self._dispatcher.submit(tickets)
        block.clear()

    async def _wait_for_memory(self) -> None:
        idle = 0
        while self._held > _BLOCKS_HELD:
            self._released.clear()
            await first_of(self._released.wait(), asyncio.sleep(1, True))
            idle = idle + 1 if self._dispatcher.hungry and not self._released.is_set() else 0
            if idle >= 3 and not self._warned:
                self._warned = True
                cause = "the destination is slow" if self._complete.qsize() else "the rows are large"
                log.warning("The engine has room, but more rows would pass the bound on memory, because %s.", cause)

    def _receive(self, opened: OpenPart, row: int, answer: Answer) -> None:
        opened.answers[row] = answer
        opened.missing -= 1
        if not (answer.error and answer.error.passing):
            self._journal.record(opened.part.name, opened.seal, row, answer)
        self._progress.answered(answer)
        self._count(opened, row, answer)
        if not opened.missing:
            self._close(opened)

    def _count(self, opened: OpenPart, row: int, answer: Answer) -> None:
        part, counts = opened.part, self._progress.counts
        counts.count(answer, part.shard.name, part.start + row // self._job.samples)
        if answer.error:
            if counts.errors[answer.error.kind] == 1:
                log.warning("First row with the error %s: %s", answer.error.kind, counts.examples[answer.error.kind])
            check_failures(self._job, self._plan.rows, counts)

    def _close(self, opened: OpenPart) -> None:
        self._complete.put_nowait(opened)
        self._unanswered -= 1
        if not self._unanswered:
            self._answered.set()

    async def _commit(self) -> NoReturn:
        while True:
            await self._write(await self._complete.get())
            self._complete.task_done()

    async def _write(self, opened: OpenPart) -> None:
        # Replaced results go only now, so that a job that can't even start costs none of them.
        async with self._clearing:
            if not self._cleared:
                await off_loop(self._share.clear)
                self._cleared = True
        await off_loop(self._share.write, opened)
        self._journal.written(opened.part.name)
        self._held -= opened.weight
        self._released.set()

    async def _keep_journal(self) -> NoReturn:
        while True:
            await asyncio.gather(self._journal.flush(), asyncio.sleep(JOURNAL_SECONDS))

    async def _prune_journal(self) -> NoReturn:
        """Also ends a zombie that has nothing to write."""
        while True:
            await asyncio.sleep(JOURNAL_SECONDS)
            await off_loop(self._destination.check_plan)
            await self._journal.prune()

    async def _save_what_is_left(self, patience: float | None) -> None:
        try:
            await asyncio.wait_for(self._journal.flush(), patience or 60)
        except (ProviderError, TimeoutError) as error:
            log.warning("The last few seconds' answers could not be saved: %s", str(error) or "the store is too slow.")
