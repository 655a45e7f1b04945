"""One caller's requests, on their way to the dispatcher's replicas."""

from __future__ import annotations

import asyncio
import time
from collections import deque
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

from airflow_llm_provider.dispatch.allowance import Allowance
from airflow_llm_provider.dispatch.retry import Failures
from airflow_llm_provider.dispatch.room import ReplyRoom
from airflow_llm_provider.types import Answer, Bill, EngineInfo, Limit, Request, RowError

T = TypeVar("T")

_BATCH_CHARACTERS = 100_000
_STRETCH = 4
_LAST_ANSWERS_SECONDS = 30


@dataclass(frozen=True, kw_only=True)
class Limits:
    """How hard to try for one caller. A job's arguments of the same names explain them."""

    max_concurrency: int | None
    max_attempts: int
    max_restarts: int
    stall_timeout: float
    row_timeout: float
    #: How many requests share one call, at most.
    batch: int = 1
    #: How many tasks are begun ahead of the engine, so that a free place is filled at once.
    backlog: int = 256
    #: Whether tasks spend time on other things, so that more of them must be begun while the engine has room.
    elastic: bool = False
    #: Requests like the caller's, without any row's text. An engine that refuses them all would refuse every row.
    probes: tuple[Request, ...] = ()


@dataclass(slots=True, eq=False)
class RequestGroup:
    """Requests that are blamed together if one of them kills the engine, such as all those of one row."""

    queue: RequestQueue
    #: A queue waits while another's next request has a higher rank.
    rank: int = 0
    #: How often an engine has died or stalled with one of them in flight.
    deaths: int = 0
    #: Once the group has been blamed, this is the outcome of all its requests.
    error: RowError | None = None
    #: Whether one of them has been answered. Its further requests then go before those of new groups.
    begun: bool = False
    #: The replica that was last sent one of them, and so has their prefix in its cache.
    replica: object = None
    #: When the first of them that the engine answered was sent.
    sent_at: float = 0

    def ask(self, request: Request) -> asyncio.Future[Answer]:
        """Queue a request. It always gets one answer, which may hold an error."""
        queued = QueuedRequest(request, self, asyncio.Future())
        self.queue.put(queued, first=self.begun)
        return queued.answer


@dataclass(slots=True, eq=False)
class QueuedRequest:
    request: Request
    group: RequestGroup
    answer: asyncio.Future[Answer]
    failures: Failures | None = None
    #: Whether it must not share a call with others.
    alone: bool = False
    #: The counts of the replies that were billed, and held no answer.
    billed: tuple[Answer, ...] = ()

    def resolve(self, answer: Answer) -> None:
        self.group.begun = True
        if not self.answer.done():
            self.answer.set_result(answer.with_cost_of(*self.billed) if self.billed else answer)

    def is_wanted(self) -> bool:
        """Return False if it was cancelled, or its group was blamed, while it waited."""
        if self.group.error:
            self.resolve(Answer(error=self.group.error))
        return not self.answer.done()


class RequestQueue:
    """``Dispatcher.open`` makes one for each job, and for each call of ``generate``.

    :param changed: Tells the dispatcher to look at the queue.
    """

    def __init__(self, limits: Limits, changed: Callable[[], None], allowance: Allowance | None = None) -> None:
        self.limits, self.allowance = limits, allowance or Allowance()
        self.waiting: deque[QueuedRequest] = deque()
        #: Why a task has failed, or the engine can't serve the queue any more.
        self.failure: Exception | None = None
        self.engine = EngineInfo()
        self.restarts = self.retries = self.in_flight = 0
        self.room = ReplyRoom()
        #: All that was billed, with the replies that ended as errors, and a remote server's probes.
        self.bill = Bill()
        #: The tokens that the engine's gauges or streams have shown, with those of unfinished answers.
        self.generated = 0.0
        #: When the queue first needed the engine, and when a replica was first ready for it.
        self.needed_at: float | None = None
        self.ready_at: float | None = None
        self._changed = changed
        self._capacity = self._backing_off = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._room_changed, self._failed = asyncio.Event(), asyncio.Event()

    @property
    def paid_tokens(self) -> int:
        return self.bill.tokens

    @property
    def hungry(self) -> bool:
        """Whether the engine could take more requests than there are."""
        return not self.waiting and self.in_flight < self._capacity

    @property
    def rank(self) -> int:
        """The rank of the next request."""
        return self.waiting[0].group.rank if self.waiting else 0

    async def start(self, work: Callable[[T], Coroutine[Any, Any, None]], argument: T) -> None:
        """Begin a task that asks through this queue. This waits until the engine will soon have room for it."""
        while self.failure or len(self._tasks) >= self._most_tasks():
            await self._wait_for_room()
        self._tasks.add(asyncio.create_task(self._run(work, argument)))

    async def join(self) -> None:
        """Wait until all tasks have ended. Like ``start``, this raises the failure of a task, or of the engine."""
        while self.failure or self._tasks:
            await self._wait_for_room()

    async def failed(self) -> NoReturn:
        await self._failed.wait()
        raise self.failure or AssertionError

    async def paused(self) -> Limit:
        """Wait until a limit holds a request back, and those in flight have been answered or have had their time."""
        while not ((limit := self.allowance.reached) and self.needed_at):
            await asyncio.sleep(0.1)
        deadline = time.monotonic() + _LAST_ANSWERS_SECONDS
        while (self.in_flight or not self.waiting) and time.monotonic() < deadline:
            await asyncio.sleep(0.05)
        await asyncio.sleep(0.05)  # The tasks take the last answers in.
        return limit

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def warm_up(self) -> None:
        """Start the engine now, because there will be requests."""
        self.needed_at = self.needed_at or time.monotonic()
        self._changed()

    def put(self, queued: QueuedRequest, *, first: bool) -> None:
        (self.waiting.appendleft if first else self.waiting.append)(queued)
        self.warm_up()

    def put_later(self, queued: QueuedRequest, seconds: float) -> None:
        """Queue a request again after a wait. Meanwhile another task takes its place."""

        def put() -> None:
            self._backing_off -= 1
            self.put(queued, first=True)

        self._backing_off += 1
        self._room_changed.set()
        asyncio.get_running_loop().call_later(seconds, put)

    def pay(self, bill: Bill) -> None:
        self.bill.add(bill)
        self.allowance.pay(bill.tokens)

    def fail(self, error: Exception) -> None:
        self.failure = self.failure or error
        self._failed.set()
        self._room_changed.set()

    def set_capacity(self, calls: int) -> None:
        """Take note of how many calls the replicas can have in flight."""
        if calls > self._capacity or (self.limits.elastic and self.hungry):
            self._room_changed.set()
        self._capacity = calls

    def take_call(self) -> list[QueuedRequest]:
        """Take the next request, with any that can share its call. The list is empty if it is no longer wanted."""
        if not (first := self.waiting.popleft()).is_wanted():
            return []
        if self.limits.batch == 1:
            return [first]
        call, room = [first], _BATCH_CHARACTERS - len(first.request.prompt)
        while len(call) < self.limits.batch and self.waiting and not (first.alone or self.waiting[0].alone):
            request = self.waiting[0].request
            if (room := room - len(request.prompt)) < 0 or request.sampling != first.request.sampling:
                break
            if (queued := self.waiting.popleft()).is_wanted():
                call.append(queued)
        return call

    def _most_tasks(self) -> int:
        most = self._capacity * self.limits.batch + self.limits.backlog
        return most * (_STRETCH if self.limits.elastic and self.hungry else 1) + self._backing_off

    async def _wait_for_room(self) -> None:
        if self.failure:
            raise self.failure
        self._room_changed.clear()
        await self._room_changed.wait()

    async def _run(self, work: Callable[[T], Coroutine[Any, Any, None]], argument: T) -> None:
        try:
            await work(argument)
        except Exception as error:
            self.fail(error)
        self._tasks.discard(asyncio.current_task())
        self._room_changed.set()
