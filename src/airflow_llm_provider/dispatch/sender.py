"""Sends requests to one replica, and watches for its death or stall."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from airflow_llm_provider.dispatch.allowance import bill_for
from airflow_llm_provider.dispatch.blame import Suspects
from airflow_llm_provider.dispatch.pacing import Charge, Pacer
from airflow_llm_provider.dispatch.queue import QueuedRequest, RequestQueue
from airflow_llm_provider.dispatch.retry import Failures, RanTooLong
from airflow_llm_provider.dispatch.window import Window
from airflow_llm_provider.errors import EngineRefused, Overloaded, RowFailed, SuspectedRefusal
from airflow_llm_provider.runtimes import Replica
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import Answer, Bill

log = logging.getLogger(__name__)

# With this many failures in a row the trouble is the server's, and new requests would only lose their attempts too.
_STREAK = 8
# A wait of this many seconds gets a line in the log.
_LONG_WAIT = 5


@dataclass(slots=True, eq=False)
class _Call:
    requests: list[QueuedRequest]
    queue: RequestQueue
    charge: Charge | None
    #: The bytes that its answers may take.
    reserved: int
    task: asyncio.Task[None] | None = None


class Sender:
    """:param changed: Tells the dispatcher that there may be room for more requests."""

    def __init__(self, replica: Replica, changed: Callable[[], None], pacer: Pacer | None = None) -> None:
        self.replica = replica
        self.suspects = Suspects()
        self.window = Window(None)
        self.up = False
        #: The calls in flight, in the order sent.
        self.calls: dict[_Call, None] = {}
        #: Requests that wait for a place on this replica, because it has their prefix in its cache.
        self.returning: deque[QueuedRequest] = deque()
        self._changed, self._pacer, self._loop = changed, pacer, asyncio.get_running_loop()
        self._progress_at = self._paused_until = 0.0
        self._warned_at: float | None = None
        self._streak = 0
        self._checking: asyncio.Task[bool] | None = None
        self._probing: dict[RequestQueue, asyncio.Task[Exception | None]] = {}

    @property
    def paused(self) -> bool:
        return bool(self._paused_until) and time.monotonic() < self._paused_until

    def has_room(self, max_concurrency: int | None) -> bool:
        if not self.up or self.paused:
            return False
        return len(self.calls) < self.window.size(max_concurrency)

    def send(self, requests: list[QueuedRequest], charge: Charge | None = None) -> None:
        queue = requests[0].group.queue
        call = _Call(requests, queue, charge, queue.room.reserve(requests[0].request, len(requests)))
        self.calls[call] = None
        queue.in_flight += 1
        call.task = self._loop.create_task(self._call(call, len(self.calls)))

    def cancel(self, queue: RequestQueue | None = None) -> None:
        """Cancel one queue's calls, or all."""
        for call in [call for call in self.calls if queue in (None, call.queue)]:
            self._forget(call, cancel=True)

    async def serve(self) -> tuple[str, list[QueuedRequest]]:
        """Work until the replica dies or stalls. Return what happened, and the requests that were in flight."""
        self._down = asyncio.Future[str]()
        self.window = Window(self.replica.info.max_requests)
        self.up, self._progress_at, self._streak = True, time.monotonic(), 0
        if self._pacer:
            self._pacer.probed(self._progress_at)
        self._changed()
        try:
            reason = await first_of(self.replica.exited(), self._down, self._watch(), self._read_gauges())
            return reason, [queued for call in self.calls for queued in call.requests]
        finally:
            self.up = False
            self.cancel()
            for check in filter(None, [self._checking, *self._probing.values()]):
                check.cancel()
            self._probing.clear()

    def retry_or_fail(self, requests: list[QueuedRequest], failure: RowFailed) -> float:
        """Try the requests of one call again later, or give them their error. Return the seconds of the wait."""
        queue, delay = requests[0].group.queue, None
        if len(requests) > 1 and not failure.error.transient:  # One is at fault, and alone each will show which.
            for queued in reversed(requests):
                queued.alone = True
                queue.put(queued, first=True)
            return 0
        for queued in requests:
            queued.failures = queued.failures or Failures()
            if (delay := queued.failures.retry_delay(failure, queue.limits.max_attempts)) is None:
                queued.resolve(Answer(error=failure.error))
            else:
                queue.put_later(queued, delay)
        if delay is not None and not isinstance(failure, Overloaded):
            queue.retries += len(requests)
            self._warn("Requests are failing, and will be tried again. The latest: %s", failure)
        elif delay and delay >= _LONG_WAIT:
            self._warn("%s has no room, so requests wait for %.0f s. It says: %s", self.replica.name, delay, failure)
        return delay or 0

    def pay_for_probes(self, queue: RequestQueue) -> None:
        """Count what the probes since the last call were billed for. An engine that we started bills nothing."""
        client = self.replica.client
        if not self.replica.owned:
            queue.pay(Bill.stated(client.probed))
        client.probed.clear()

    def _warn(self, message: str, *values: object) -> None:
        if self._warned_at is None or time.monotonic() - self._warned_at > 30:
            self._warned_at = time.monotonic()
            log.warning(message, *values)

    def _forget(self, call: _Call, *, cancel: bool = False) -> None:
        del self.calls[call]
        call.queue.in_flight -= 1
        call.queue.room.reserved -= call.reserved
        if cancel and call.task:
            call.task.cancel()

    async def _call(self, call: _Call, in_flight: int) -> None:
        sent, requests = time.monotonic(), [queued.request for queued in call.requests]
        try:
            try:
                answers = await self.replica.client.answer(requests)
            except SuspectedRefusal as refusal:
                await self._fail(call, await self._blame_the_row(call.queue, refusal))
            except RowFailed as failure:
                await self._fail(call, failure)
            else:
                self._forget(call)
                now = self._progress_at = time.monotonic()
                self._streak, self._paused_until = 0, 0
                self.window.answered(in_flight, now - sent, answers[0].completion_tokens or len(answers), now)
                if self._pacer and call.charge:
                    self._pacer.answered(call.charge, answers, now)
                call.queue.pay(bill_for(requests, answers))
                call.queue.room.answered(call.reserved, answers[0].size * len(answers))
                for queued, answer in zip(call.requests, answers, strict=True):
                    queued.group.sent_at = queued.group.sent_at or sent
                    queued.resolve(answer)
        except Exception as error:  # Such as a wrong key, or a mode that the model lacks. Other queues may yet work.
            self.replica.client.redact(error)
            call.queue.fail(error)
        self._changed()

    async def _fail(self, call: _Call, failure: RowFailed) -> None:
        if failure.answer:
            call.queue.pay(Bill.stated([failure.answer]))
            call.requests[0].billed += (failure.answer,)
        if failure.error.transient and not isinstance(failure, Overloaded) and not await self._alive(call.queue):
            return  # The call stays in flight, and so is among those that ``serve`` hands back.
        self._forget(call)
        now, delay = time.monotonic(), self.retry_or_fail(call.requests, failure)
        if self._pacer and call.charge:
            self._pacer.failed(call.charge, failure, now)
        if isinstance(failure, Overloaded):
            self.window.refused(len(self.calls), now)
            pause = failure.retry_after or (0 if self.calls else delay)
        else:
            self._progress_at = now
            self._streak = self._streak + 1 if failure.error.transient else 0
            pause = delay if self._streak >= _STREAK else 0
        if pause:
            self._paused_until = now + pause

    async def _blame_the_row(self, queue: RequestQueue, refusal: SuspectedRefusal) -> RowFailed:
        """Return the row's failure, unless a probe is refused too, which stops the run."""
        if isinstance(failure := await self._probe(queue), EngineRefused):
            raise failure
        return RowFailed("unavailable" if failure else refusal.error.kind, refusal.error.message)

    async def _probe(self, queue: RequestQueue) -> Exception | None:
        """Send the queue's probe, and return its failure, if any. All the calls that fail together share one."""

        async def probe() -> Exception | None:
            if self._pacer:
                self._pacer.probed(time.monotonic())
            try:
                await self.replica.client.probe(queue.limits.probes)
            except (EngineRefused, RowFailed) as failure:
                refusal: Exception | None = failure
            else:
                refusal = None
            finally:
                self._probing.pop(queue, None)
            self.pay_for_probes(queue)
            return refusal

        if queue not in self._probing:
            self._probing[queue] = asyncio.create_task(probe())
        return await asyncio.shield(self._probing[queue])

    async def _alive(self, queue: RequestQueue) -> bool:
        """Check the replica's health. All the calls that fail together share one check."""
        if self._checking is None or self._checking.done():
            self._checking = asyncio.create_task(self._check(queue))
        return await asyncio.shield(self._checking)

    async def _check(self, queue: RequestQueue) -> bool:
        # A dying engine can fail a request a moment before its health shows it, and a restart is expensive.
        for pause in (0.2, 1, 2) if self.replica.owned else (0,):
            await asyncio.sleep(pause)
            # A hosted service's other pages can be well while its model is down.
            doubtful = self._streak >= _STREAK and not self.replica.owned
            if await self.replica.client.healthy() and not (doubtful and await self._probe(queue)):
                return True
        if not self._down.done():
            self._down.set_result("stopped answering")
        return False

    async def _read_gauges(self) -> str:
        tokens, generated, eager, misses = None, None, 0, 0
        while True:
            load = await self.replica.client.load()
            misses = 0 if load else misses + 1
            if load:
                if load.tokens != tokens:
                    tokens, self._progress_at = load.tokens, time.monotonic()
                if load.generated is not None and self.replica.owned:  # Another server's count has others' tokens.
                    self._note_generated(0 if generated is None else load.generated - generated)
                    generated = load.generated
                before = self.window.size()
                spare = self.window.read(load, len(self.calls))
                eager = 0 if self.window.size() > 1.5 * before else eager + 1 if spare else 20 if self.calls else 0
                self._changed()
            # Readings are frequent while the window is finding the engine's size, and rare if it has no gauges.
            pause = 0.02 if load and eager < 20 and self.calls else min(30, 0.25 * 2 ** min(misses, 7))
            oldest = next(iter(self.calls), None)
            await asyncio.sleep(min(pause, oldest.queue.limits.stall_timeout / 4 if oldest else 1))

    def _note_generated(self, tokens: float) -> None:
        """Jobs overlap only briefly, so the one with the oldest call gets all the tokens."""
        if tokens > 0 and (oldest := next(iter(self.calls), None)):
            oldest.queue.generated += tokens

    async def _watch(self) -> str:
        """Enforce the timeouts. Only the oldest call has a deadline, since others may be in the engine's queue."""
        client = self.replica.client
        chunks, watched, watched_since = client.chunks, None, 0.0
        while True:
            await asyncio.sleep(0.1)
            self._changed()  # This ends a pause.
            now, oldest = time.monotonic(), next(iter(self.calls), None)
            if oldest is None or client.chunks != chunks:
                self._note_generated(client.chunks - chunks)
                chunks, self._progress_at = client.chunks, now
            if oldest is None:
                continue
            limits = oldest.queue.limits
            if now - self._progress_at > limits.stall_timeout:
                return f"made no progress for stall_timeout, {limits.stall_timeout:g} s"
            if oldest is not watched:
                watched, watched_since = oldest, now
            elif now - watched_since > limits.row_timeout:
                self._forget(oldest, cancel=True)
                self.retry_or_fail(oldest.requests, RanTooLong(limits.row_timeout))
