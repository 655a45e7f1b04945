"""The requests in flight on one replica, and the watch for its death or stall."""

from __future__ import annotations

import asyncio
import logging
import time
from dataclasses import dataclass
from typing import Protocol

from airflow_llm_provider.errors import Overloaded, RowFailed
from airflow_llm_provider.job import Questions
from airflow_llm_provider.pipeline.dispatch.asking import ask
from airflow_llm_provider.pipeline.dispatch.blame import Suspects
from airflow_llm_provider.pipeline.dispatch.ticket import Ticket
from airflow_llm_provider.pipeline.dispatch.window import Window
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import Replica

log = logging.getLogger(__name__)

# With this many failures in a row the trouble is the server's, and new rows would only lose their attempts too.
_STREAK = 8


class Desk(Protocol):
    """What a lane needs of its dispatcher."""

    def pump(self) -> None: ...
    def failed(self, tickets: list[Ticket], failure: RowFailed) -> float: ...


@dataclass(slots=True, eq=False)
class _Call:
    tickets: list[Ticket]
    task: asyncio.Task[None] | None = None


class Lane:
    def __init__(self, replica: Replica, job: Questions, images: Storage | None, desk: Desk) -> None:
        self.replica = replica
        self.suspects = Suspects()
        self.window = Window(job.max_concurrency, None)
        self.up = False
        #: In the order sent.
        self.calls: dict[_Call, None] = {}
        self._job, self._images, self._desk = job, images, desk
        self._progress_at = self._paused_until = 0.0
        self._streak = 0
        self._checking: asyncio.Task[bool] | None = None

    def has_room(self, queued: bool) -> bool:
        if not self.up or (self._paused_until and time.monotonic() < self._paused_until):
            return False
        width = self.suspects.width(len(self.calls))
        if width is None:
            return queued and len(self.calls) < self.window.size
        return len(self.calls) < min(width, self.window.size)

    def send(self, tickets: list[Ticket]) -> None:
        call = _Call(tickets)
        self.calls[call] = None
        call.task = asyncio.create_task(self._call(call, len(self.calls)))

    async def serve(self) -> tuple[str, list[Ticket]]:
        """Work until the replica dies or stalls. Returns what happened, and the rows that were in flight."""
        self._down = asyncio.Future[str]()
        self.window = Window(self._job.max_concurrency, self.replica.about.max_requests)
        self.up, self._progress_at = True, time.monotonic()
        self._desk.pump()
        try:
            reason = await first_of(self.replica.exited(), self._down, self._watch(), self._read_gauges())
            return reason, [ticket for call in self.calls for ticket in call.tickets]
        finally:
            self.up = False
            for task in filter(None, (self._checking, *(call.task for call in self.calls))):
                task.cancel()
            self.calls.clear()

    async def _call(self, call: _Call, in_flight: int) -> None:
        sent = time.monotonic()
        try:
            try:
                answers = await ask(self.replica, call.tickets, self._images)
            except RowFailed as failure:
                await self._fail(call, failure)
            else:
                del self.calls[call]
                now = self._progress_at = time.monotonic()
                self._streak, self._paused_until = 0, 0
                first = answers[0]
                self.window.answered(in_flight, now - sent, first.completion_tokens or len(answers), now)
                for ticket, answer in zip(call.tickets, answers, strict=True):
                    ticket.deliver(answer)
            self._desk.pump()
        except Exception as error:
            if not self._down.done():
                self._down.set_exception(error)

    async def _fail(self, call: _Call, failure: RowFailed) -> None:
        if failure.error.passing and not isinstance(failure, Overloaded) and not await self._alive():
            return  # The row stays in flight, and so is among those that ``serve`` hands back.
        del self.calls[call]
        now, delay = time.monotonic(), self._desk.failed(call.tickets, failure)
        if isinstance(failure, Overloaded):
            self.window.refused(len(self.calls), now)
            pause = min(failure.retry_after or 0, 60) or (0 if self.calls else delay)
        else:
            self._progress_at = now
            self._streak = self._streak + 1 if failure.error.passing else 0
            pause = delay if self._streak >= _STREAK else 0
        if pause:
            self._paused_until = now + pause

    async def _alive(self) -> bool:
        """All the rows that fail together share one health check."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check())
        return await asyncio.shield(self._checking)

    async def _check(self) -> bool:
        # A dying engine can fail a request a moment before its health shows it, and a restart is dear.
        for pause in (0.2, 1, 2) if self.replica.owned else (0,):
            await asyncio.sleep(pause)
            if await self.replica.client.healthy():
                return True
        if not self._down.done():
            self._down.set_result("stopped answering")
        return False

    async def _read_gauges(self) -> str:
        tokens, eager, misses = None, 0, 0
        while True:
            load = await self.replica.client.load()
            misses = 0 if load else misses + 1
            if load:
                if load.tokens != tokens:
                    tokens, self._progress_at = load.tokens, time.monotonic()
                before = self.window.size
                spare = self.window.read(load, len(self.calls))
                eager = 0 if self.window.size > 1.5 * before else eager + 1 if spare else 20
                self._desk.pump()
            # Quick readings while the window is finding the engine's size, and few of an engine without gauges.
            pause = 0.02 if load and eager < 20 else min(30, 0.25 * 2 ** min(misses, 7))
            await asyncio.sleep(min(pause, self._job.stall_timeout / 4))

    async def _watch(self) -> str:
        """Only the oldest request has a deadline, since the time that others spend in the engine's queue is unseen."""
        job, client = self._job, self.replica.client
        chunks, oldest, oldest_since = client.chunks, None, 0.0
        while True:
            await asyncio.sleep(0.1)
            now, first = time.monotonic(), next(iter(self.calls), None)
            if first is None or client.chunks != chunks:
                chunks, self._progress_at = client.chunks, now
            if now - self._progress_at > job.stall_timeout:
                return f"made no progress for stall_timeout, {job.stall_timeout:g} s"
            if first is not oldest:
                oldest, oldest_since = first, now
            elif first and first.task and now - oldest_since > job.row_timeout:
                first.task.cancel()
                del self.calls[first]
                for ticket in first.tickets:
                    ticket.overruns += 1
                self._desk.failed(
                    first.tickets, RowFailed("timeout", f"No answer in row_timeout, {job.row_timeout:g} s.")
                )
            self._desk.pump()  # Ends a pause.
