"""Keeps a pool of replicas busy with the requests of all who use it."""

import asyncio
import contextlib
import logging
from collections.abc import Iterable, Iterator
from typing import NoReturn, Self

from airflow_llm_provider.dispatch.allowance import Allowance
from airflow_llm_provider.dispatch.pacing import Pacer
from airflow_llm_provider.dispatch.queue import Limits, QueuedRequest, RequestQueue
from airflow_llm_provider.dispatch.router import Router
from airflow_llm_provider.dispatch.sender import Sender
from airflow_llm_provider.errors import EngineError, EngineRefused, RowFailed
from airflow_llm_provider.runtimes import Deployment, Replica
from airflow_llm_provider.runtimes.pool import EnginePool
from airflow_llm_provider.threads import all_of
from airflow_llm_provider.types import Answer, RowError

log = logging.getLogger(__name__)


class Dispatcher:
    """Serves any number of queues on one load of a model. An earlier queue goes first, and a later one fills the gaps.

    The engine starts when a queue first needs it, and stops at ``release`` or at the end of the ``async with`` block.

    :param workers: How many tasks share the runtime's limits of requests and tokens per minute.
    """

    def __init__(self, deployment: Deployment, workers: int = 1) -> None:
        self.pool = EnginePool(deployment)
        self._queues: list[RequestQueue] = []
        self._needed = asyncio.Event()
        requests, tokens = (limit and limit / workers for limit in deployment.engine.runtime.rate_limits())
        self._router = Router(Pacer(requests, tokens) if requests or tokens else None, self._fill_soon)
        self._fill_due = self._entered = False
        self._closing: asyncio.Task[None] | None = None

    async def __aenter__(self) -> Self:
        """It may be entered again. The first block that ends stops the engines."""
        if not self._entered:
            self._entered, self._serving = True, asyncio.create_task(self._serve())
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self.release())

    def release(self) -> asyncio.Task[None]:
        """Begin to stop the engines and give the devices back, while the caller goes on with its uploads."""
        if self._closing is None:
            self._serving.cancel()
            self.pool.terminate()
            self._closing = asyncio.create_task(self._close())
        return self._closing

    @contextlib.contextmanager
    def open(self, limits: Limits, allowance: Allowance | None = None) -> Iterator[RequestQueue]:
        """Give a new queue. Whatever it still has waiting or in flight when the block ends is cancelled."""
        self._queues.append(queue := RequestQueue(limits, self._fill_soon, allowance))
        try:
            yield queue
        finally:
            self._queues.remove(queue)
            queue.close()
            for sender in self._router.senders:
                sender.cancel(queue)
            self._fill_soon()

    async def _close(self) -> None:
        await asyncio.wait([self._serving])
        await self.pool.close()

    def _active(self) -> list[RequestQueue]:
        return [queue for queue in self._queues if queue.needed_at and not (queue.failure or queue.allowance.reached)]

    def _fill_soon(self) -> None:
        """Fill the windows in the event loop's next turn, so that requests that are made together can share a call."""
        if not self._fill_due:
            self._fill_due = True
            asyncio.get_running_loop().call_soon(self._fill)

    def _fill(self) -> None:
        self._fill_due = False
        if queues := self._active():
            self._needed.set()
        with self._failing_the_queues():
            self._router.fill(queues)

    async def _serve(self) -> None:
        while not self._router.senders:
            await self._until_needed()
            with self._failing_the_queues():
                self._router.senders = [
                    Sender(replica, self._fill_soon, self._router.pacer) for replica in await self.pool.replicas()
                ]
        if self._router.pacer:
            log.info("This task stays under %s.", self._router.pacer)
        await all_of(*map(self._keep_up, self._router.senders))

    async def _keep_up(self, sender: Sender) -> NoReturn:
        """Start one replica, and start it again, or wait for it, whenever it goes down."""
        patience = None
        while True:
            await self._until_needed()
            with self._failing_the_queues():
                await self._wait_until_ready(sender, patience)
                for queue in self._active()[:1]:
                    sender.pay_for_probes(queue)
                reason, in_flight = await sender.serve()
                if sender.replica.preempted:
                    await self._replace(sender, reason, in_flight)
                    continue
                if sender.replica.owned:
                    await self._prepare_restart(sender, reason, in_flight)
                    continue
                log.warning("%s %s. Waiting for it to answer again.", sender.replica.name, reason)
                for queued in in_flight:
                    sender.retry_or_fail([queued], RowFailed("unavailable", f"{sender.replica.name} {reason}."))
                await sender.replica.stop()
                patience = max((queue.limits.stall_timeout for queue in self._active()), default=None)

    async def _until_needed(self) -> None:
        while not self._active():
            self._needed.clear()
            await self._needed.wait()

    @contextlib.contextmanager
    def _failing_the_queues(self) -> Iterator[None]:
        """Pass an error on to those who wait for the engine. A queue that is opened later gets a try of its own."""
        try:
            yield
        except Exception as error:
            for queue in self._active():
                queue.fail(error)

    async def _replace(self, sender: Sender, reason: str, in_flight: list[QueuedRequest]) -> None:
        """Give a preempted replica's requests to the others. That is no row's fault, and counts as no restart."""
        moved = sender.suspects.release() + in_flight
        log.warning("%s %s. It will be replaced, and %d requests sent again.", sender.replica.name, reason, len(moved))
        for queued in reversed(moved):
            queued.group.queue.put(queued, first=True)
        self._fill_soon()
        await sender.replica.stop()

    async def _prepare_restart(self, sender: Sender, reason: str, in_flight: list[QueuedRequest]) -> None:
        replica, rows = sender.replica, f"{len(in_flight)} requests in flight"
        if culprit := sender.suspects.accuse(in_flight):
            culprit.error = RowError("crashed_engine", f"With this row alone, the engine {reason}.")
            rows = "one row, which now has the error crashed_engine"
            for queued in in_flight:
                queued.resolve(Answer(error=culprit.error))
        self._fill_soon()
        await replica.stop()
        affected: Iterable[RequestQueue] = {queued.group.queue for queued in in_flight} or self._active()
        for queue in affected:
            if queue.restarts < queue.limits.max_restarts:
                queue.restarts += 1
                continue
            limit = f"max_restarts ({queue.limits.max_restarts}) allows no further restart"
            queue.fail(
                EngineError(f"{replica.name} {reason}, and {limit}. Finished rows are kept. {replica.log_tail()}")
            )
        if carrying_on := next((queue for queue in affected if not queue.failure), None):
            count = f"Restart {carrying_on.restarts} of at most {carrying_on.limits.max_restarts}"
            log.warning("%s %s, with %s. %s. %s", replica.name, reason, rows, count, replica.log_tail())

    async def _wait_until_ready(self, sender: Sender, patience: float | None) -> None:
        """Wait for a replica. One remote server of several may stay away, as long as another works."""
        replica = sender.replica
        replica.probes = [probe for queue in self._active() for probe in queue.limits.probes]
        while True:
            try:
                async with asyncio.timeout(patience):
                    return await _ready(replica, was_ready=patience is not None)
            except TimeoutError:
                error = EngineError(f"{replica.name} has given no answer for stall_timeout, {patience:g} s.")
            except EngineRefused:
                raise
            except EngineError as failure:
                error = failure
            if replica.owned or not any(other.up for other in self._router.senders):
                raise error
            log.warning("%s The other servers carry on.", error)
            await replica.stop()


async def _ready(replica: Replica, *, was_ready: bool) -> None:
    """A server that has worked before is waited for, also if a page without answers stands in for it meanwhile."""
    while True:
        try:
            return await replica.ready()
        except EngineRefused as refusal:
            if not (was_ready and refusal.retryable):
                raise
        await asyncio.sleep(1)
