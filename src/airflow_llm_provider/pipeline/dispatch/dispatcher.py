"""One sliding window of requests over a pool of replicas."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections import deque
from collections.abc import Iterable
from typing import NoReturn

from airflow_llm_provider.errors import EngineError, EngineRefused, Overloaded, RowFailed
from airflow_llm_provider.job import Questions
from airflow_llm_provider.pipeline.dispatch.lane import Lane
from airflow_llm_provider.pipeline.dispatch.ticket import Ticket
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import Answer, Pool, RowError

log = logging.getLogger(__name__)

_EMBEDDING_ROWS, _EMBEDDING_CHARACTERS = 64, 100_000
# Requests begun in one turn of the loop. Thousands at once would all connect before the first was sent.
_BURST = 64


class Dispatcher:
    """Every ticket that is submitted gets one answer, which may be an error."""

    def __init__(self, pool: Pool, job: Questions, images: Storage | None = None) -> None:
        self.restarts = 0
        self.retries = 0
        self.engine_version: str | None = None
        #: When the engine was asked for, and when its first replica was ready.
        self.started_at: float | None = None
        self.ready_at: float | None = None
        self._pool, self._job, self._images = pool, job, images
        self._cap = job.max_concurrency or math.inf
        self._queue: deque[Ticket] = deque()
        self._lanes: list[Lane] = []
        self._needed = asyncio.Event()
        self._warned_at = -math.inf
        self._bursting = False

    @property
    def in_flight(self) -> int:
        return sum(len(lane.calls) for lane in self._lanes)

    @property
    def hungry(self) -> bool:
        """Whether a replica could take a request, and there is none for it."""
        return not self._queue and self.in_flight < self._cap and any(lane.has_room(True) for lane in self._lanes)

    def warm_up(self) -> None:
        """Start the engine now, because there will be work."""
        self._needed.set()

    def submit(self, tickets: Iterable[Ticket]) -> None:
        self._queue.extend(tickets)
        if self._queue:
            self.warm_up()
            self.pump()

    async def run(self) -> NoReturn:
        """Keep the replicas working until cancelled, or raise why that can't be done."""
        await self._needed.wait()
        self.started_at = time.monotonic()
        self._lanes = [Lane(replica, self._job, self._images, self) for replica in await self._pool.replicas()]
        await first_of(*(self._keep_up(lane) for lane in self._lanes))
        raise AssertionError("A lane never ends by itself.")

    def pump(self) -> None:
        """Fill every free place. Work goes to whichever replica has room, so a faster one takes more."""
        if self._bursting:
            return
        before = in_flight = self.in_flight
        while in_flight < self._cap:
            if in_flight - before == _BURST:
                self._bursting = True
                asyncio.get_running_loop().call_soon(self._pump_on)
                return
            free = [lane for lane in self._lanes if lane.has_room(bool(self._queue))]
            if not free:
                return
            lane = min(free, key=lambda lane: len(lane.calls))
            lane.send([lane.suspects.next()] if lane.suspects.width(len(lane.calls)) else self._next_call())
            in_flight += 1

    def failed(self, tickets: list[Ticket], failure: RowFailed) -> float:
        """Try the rows again later, or give them their error. Returns the wait."""
        if len(tickets) > 1 and not failure.error.passing:  # One of them is at fault, and alone each will show which.
            for ticket in tickets:
                ticket.alone = True
            self._requeue(tickets)
            return 0
        delay = None
        for ticket in tickets:
            if (delay := ticket.retry_delay(failure, self._job.max_attempts)) is None:
                ticket.deliver(Answer(error=failure.error))
            else:
                asyncio.get_running_loop().call_later(delay, self._requeue, [ticket])
        if delay is not None and not isinstance(failure, Overloaded):
            self.retries += len(tickets)
            if time.monotonic() - self._warned_at > 30:
                self._warned_at = time.monotonic()
                log.warning("Requests are failing, and will be tried again. The latest: %s", failure)
        return delay or 0

    def _pump_on(self) -> None:
        self._bursting = False
        self.pump()

    def _requeue(self, tickets: list[Ticket]) -> None:
        self._queue.extendleft(reversed(tickets))
        self.pump()

    def _next_call(self) -> list[Ticket]:
        call = [first := self._queue.popleft()]
        if first.request.mode == "embedding" and not first.alone:
            room = _EMBEDDING_CHARACTERS - len(first.request.prompt)
            while self._queue and len(call) < _EMBEDDING_ROWS and not (ticket := self._queue[0]).alone:
                if (room := room - len(ticket.request.prompt)) < 0 or ticket.request.sampling != first.request.sampling:
                    break
                call.append(self._queue.popleft())
        return call

    async def _keep_up(self, lane: Lane) -> None:
        await self._wait_for(lane, None)
        self.ready_at = self.ready_at or time.monotonic()
        self.engine_version = lane.replica.about.version
        while True:
            reason, in_flight = await lane.serve()
            if lane.replica.owned:
                await self._restart(lane, reason, in_flight)
                continue
            log.warning("%s %s. Waiting for it to answer again.", lane.replica.name, reason)
            for ticket in in_flight:
                self.failed([ticket], RowFailed("unavailable", f"{lane.replica.name} {reason}."))
            await lane.replica.stop()
            await self._wait_for(lane, self._job.stall_timeout)

    async def _restart(self, lane: Lane, reason: str, in_flight: list[Ticket]) -> None:
        replica = lane.replica
        if culprit := lane.suspects.accuse(in_flight):
            culprit.deliver(Answer(error=RowError("crashed_engine", f"With this row alone, the engine {reason}.")))
        self.pump()
        await replica.stop()
        if self.restarts >= self._job.max_restarts:
            raise EngineError(
                f"{replica.name} {reason}, and max_restarts ({self._job.max_restarts}) allows no further restart. "
                f"Finished rows are kept. {replica.last_words()}"
            )
        self.restarts += 1
        rows = "one row, which now has the error crashed_engine" if culprit else f"{len(in_flight)} rows in flight"
        log.warning(
            "%s %s, with %s. Restart %d of at most %d. %s",
            *(replica.name, reason, rows, self.restarts, self._job.max_restarts, replica.last_words()),
        )
        await replica.ready()

    async def _wait_for(self, lane: Lane, timeout: float | None) -> None:  # noqa: ASYNC109
        """One remote server of several may stay away, as long as another works."""
        while True:
            try:
                async with asyncio.timeout(timeout):
                    return await lane.replica.ready()
            except TimeoutError:
                error = EngineError(f"{lane.replica.name} has given no answer for stall_timeout, {timeout:g} s.")
            except EngineRefused:
                raise
            except EngineError as failure:
                error = failure
            if lane.replica.owned or not any(other.up for other in self._lanes):
                raise error
            log.warning("%s The other servers carry on.", error)
            await lane.replica.stop()
