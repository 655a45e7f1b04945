"""Lets a task's jobs share one engine. The next job begins while the one before it still has rows to send."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator

from airflow_llm_provider.checkpoint.tries import RunStats
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.dispatch.queue import Limits, RequestQueue
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.identity import ModelIdentity
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.working.duplicates import RecentAnswers
from airflow_llm_provider.working.ledger import Ledger


@contextlib.asynccontextmanager
async def taking_turns(
    dispatcher: Dispatcher, model: ModelIdentity, ledger: Ledger, jobs: int, *, keep_engine: bool = False
) -> AsyncIterator[list[Turn]]:
    """Give a turn for each job. Unless the engine is to be kept, it stops as soon as no job has more to ask."""
    engine = SharedEngine(dispatcher, model, ledger, keep_engine)
    turns = [Turn(engine, is_last=number == jobs - 1, is_alone=jobs == 1) for number in range(jobs)]
    accounting = asyncio.create_task(engine.keep_accounts())
    try:
        async with ledger.keeping(), contextlib.nullcontext() if keep_engine else dispatcher:
            yield turns
    finally:
        accounting.cancel()
    await off_loop(engine.caches.tidy)


class SharedEngine:
    def __init__(self, dispatcher: Dispatcher, model: ModelIdentity, ledger: Ledger, keep: bool) -> None:
        self.dispatcher, self.ledger, self._keep = dispatcher, ledger, keep
        self.caches = Caches(model, writable=True)
        self.recent = RecentAnswers()
        #: One job reads at a time, so that the memory doesn't grow with the number of jobs.
        self.reading = asyncio.Lock()
        self.unfinished: set[Turn] = set()
        #: Each job that is asking, with its figures, and with how many blocks of rows wait for their answers.
        self.asking: dict[RequestQueue, tuple[RunStats, Callable[[], float]]] = {}
        self._accounted = dispatcher.pool.accelerator_seconds if keep else 0

    @property
    def needs_more_work(self) -> bool:
        return sum(waiting() for _, waiting in self.asking.values()) < 1 or all(queue.hungry for queue in self.asking)

    def finished(self, turn: Turn) -> None:
        self.unfinished.discard(turn)
        paused = self.ledger.allowance.reached and not any(queue.in_flight for queue in self.asking)
        if (paused or not self.unfinished) and not self._keep:
            self.dispatcher.release()

    def account(self) -> None:
        """Share the accelerators' time since the last call out among the jobs, by their requests in flight."""
        shares = {queue: queue.in_flight or 1e-9 for queue in self.asking if queue.needed_at}
        if total := sum(shares.values()):
            seconds = self.dispatcher.pool.accelerator_seconds - self._accounted
            self._accounted += seconds
            for queue, share in shares.items():
                stats = self.asking[queue][0]
                stats.accelerator_seconds += seconds * share / total
                stats.accelerators = max(stats.accelerators, self.dispatcher.pool.accelerators_at_work)

    async def keep_accounts(self) -> None:
        while True:
            await asyncio.sleep(0.5)
            self.account()


class Turn:
    """One job's use of the engine, from when it may begin to read until it has nothing more to ask."""

    def __init__(self, engine: SharedEngine, *, is_last: bool, is_alone: bool) -> None:
        self._engine, self.caches, self.recent, self.ledger = engine, engine.caches, engine.recent, engine.ledger
        self.is_last, self.is_alone = is_last, is_alone
        self._reading = False
        engine.unfinished.add(self)

    def __enter__(self) -> None:
        """The turn is over when the block ends, if it isn't before."""

    def __exit__(self, *_: object) -> None:
        self.end_reading()
        self._engine.finished(self)

    async def begin_reading(self) -> None:
        self._reading = await self._engine.reading.acquire()
        while not self._engine.needs_more_work:
            await asyncio.sleep(0.05)

    def end_reading(self) -> None:
        if self._reading:
            self._reading = False
            self._engine.reading.release()

    @contextlib.contextmanager
    def asking(self, limits: Limits, stats: RunStats, waiting: Callable[[], float]) -> Iterator[RequestQueue]:
        """Open the job's queue. ``waiting`` says how many blocks of its rows have no answer yet."""
        with self, self._engine.dispatcher.open(limits, self.ledger.allowance) as queue:
            self._engine.asking[queue] = stats, waiting
            try:
                yield queue
            finally:
                self._engine.account()
                del self._engine.asking[queue]
