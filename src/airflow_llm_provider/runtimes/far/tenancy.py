"""Keeps a place for some replicas, and asks for another whenever it is lost."""

from __future__ import annotations

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Sequence

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.far.place import Place
from airflow_llm_provider.runtimes.far.remover import Remover
from airflow_llm_provider.runtimes.far.site import Ended, Full, Partial, Pending, Running, Unreachable

log = logging.getLogger(__name__)

# A model would be loaded and paid for without end if this many places in a row could be lost, each before its engine
# had worked for that many seconds, or this many before it had answered at all.
_MOST_LOSSES, _SOON, _MOST_UNANSWERED = 10, 600, 3
_ADVICE = "Finished rows are kept. Run it where it is preempted less often."
# A misspelt address shouldn't take all of pending_timeout.
_UNREACHABLE_SECONDS = 10
# An autoscaler removes a node that has been idle for ten minutes.
_LONGEST_PAUSE = 400


class Tenancy:
    """:param name: What the log calls those for whom the place is.
    :param others: All the tenancies of the task. While any of them has a place, this one waits without a limit.
    """

    def __init__(
        self,
        name: str,
        new_place: Callable[[], Place],
        remover: Remover,
        pending_timeout: float,
        others: Sequence[Tenancy],
    ) -> None:
        self.name = name
        #: These are told how many nodes are held, and so paid for, whenever that may have changed.
        self.on_holding: list[Callable[[int], None]] = []
        self._new_place, self._remover, self._pending_timeout, self._others = (
            new_place,
            remover,
            pending_timeout,
            others,
        )
        self._place: Place | None = None
        self._linked: asyncio.Future[Place] | None = None
        self._tasks: set[asyncio.Future[None]] = set()
        self._living: asyncio.Task[None] | None = None
        self._losses = self._unanswered = self._partials = 0
        #: How the last place was lost, and why there is to be no other.
        self._loss = self._refusal = ""
        self._known = self._working = False
        self._said, self._said_at, self._waiting_since = "", 0.0, 0.0

    @property
    def is_prepared(self) -> bool:
        return bool(self._place and self._place.prepared and not self._place.ended)

    async def place(self) -> Place:
        """Return the place, once its agent answers."""
        if self._living and self._place and self._place.ended:
            await asyncio.wait([self._living])
        if self._living is None or self._living.done():
            self._place, self._linked = None, asyncio.Future()
            self._living = asyncio.create_task(self._live(self._linked))
            self._keep(self._living)
        assert self._linked
        return await asyncio.shield(self._linked)

    def waiting(self, status: Pending, limit: float | None = None) -> None:
        """Log why there is no place yet, and raise once that has lasted too long."""
        now = time.monotonic()
        self._hold(status.holding)
        reason, waited = status.reason.rstrip("."), now - self._waiting_since
        if (reason != self._said and waited > 2) or now - self._said_at > 300:
            log.info("%s has waited %.0f s for a place: %s.", self.name, waited, reason)
            self._said, self._said_at = reason, now
        if any(other._working for other in self._others if other is not self):
            self._alone_since = now
        elif limit and now - self._alone_since > limit:
            raise EngineError(f"{reason}.")
        elif now - self._alone_since > self._pending_timeout:
            raise EngineError(
                f"{self.name} got no place within pending_timeout, {self._pending_timeout:g} s: {reason}. "
                "Ask for less, or raise the runtime's pending_timeout."
            )

    async def close(self) -> None:
        if self._living:
            self._living.cancel()
        while self._tasks:
            await asyncio.wait(self._tasks)

    async def _live(self, linked: asyncio.Future[Place]) -> None:
        """Ask for places until one answers, and hold that until it ends."""
        self._waiting_since = self._alone_since = self._said_at = time.monotonic()
        try:
            while not linked.done():
                if self._refusal:
                    raise EngineError(f"{self.name} is not started again, since {self._loss}. {self._refusal}")
                if self._loss:
                    log.warning("%s starts again elsewhere, since %s.", self.name, self._loss)
                    self._loss = ""
                try:
                    await self._try(place := self._new_place(), linked)
                except Partial as partial:
                    await self._stand_back(place, str(partial).rstrip("."))
        except Exception as error:
            if linked.done():
                log.warning("%s has lost its place. %s", self.name, error)
            else:
                linked.set_exception(error)
                linked.exception()  # Whoever waited for it may have been cancelled.

    async def _try(self, place: Place, linked: asyncio.Future[Place]) -> None:
        self._remover.watch(place.site, place.name)
        submitting = asyncio.create_task(place.submit())
        try:
            await asyncio.shield(submitting)
            self._known = True
            log.info("Asked for %s, for %s.", place.title, self.name)
            status = await place.wait(self.waiting)
            ended = await self._work(place, linked) if isinstance(status, Running) else status
            if not (ended.preempted or linked.done()):
                raise EngineError(f"{self.name} never started: {place.title} {ended.reason}.")
            self._count(place, ended, ran=isinstance(status, Running))
        except Unreachable as error:
            self._known |= isinstance(error, Full)
            self.waiting(Pending(str(error)), None if self._known else _UNREACHABLE_SECONDS)
            await asyncio.sleep(min(1 + (time.monotonic() - self._waiting_since) / 10, 30))
        finally:
            self._working = False
            self._hold(0)
            place.close()
            self._keep(asyncio.create_task(self._remove(place, submitting)))

    async def _stand_back(self, place: Place, reason: str) -> None:
        """Pause for a random time, so that two groups which each had a part don't block each other again."""
        self._partials += 1
        pause = min(place.orphan_timeout * 2 ** min(self._partials, 10), _LONGEST_PAUSE) * random.uniform(0.5, 1)
        log.info("%s gives %s back, and asks again in %.0f s, since %s.", self.name, place.title, pause, reason)
        until, self._said = time.monotonic() + pause, reason
        while time.monotonic() < until:
            self.waiting(Pending(reason))
            await asyncio.sleep(0.5)

    def _count(self, place: Place, ended: Ended, ran: bool) -> None:
        self._loss = f"{place.title} {ended.reason}"
        self._losses = 0 if place.answered_at and time.monotonic() - place.answered_at > _SOON else self._losses + 1
        self._unanswered = 0 if place.answered_at else self._unanswered + ran
        if ended.advice and not place.answered_at:
            self._refusal = f"Its engine had not answered yet, and another would fare the same. {ended.advice}"
        elif self._unanswered >= _MOST_UNANSWERED:
            self._refusal = f"That makes {_MOST_UNANSWERED} in a row whose engine never answered. {_ADVICE}"
        elif self._losses >= _MOST_LOSSES:
            self._refusal = f"That makes {_MOST_LOSSES} in a row, each within {_SOON // 60} minutes of work. {_ADVICE}"

    def _work(self, place: Place, linked: asyncio.Future[Place]) -> Awaitable[Ended]:
        def reached(way: str) -> None:
            log.info("%s runs %s, and is reached %s.", self.name, place.where, way)
            self._place, self._working, self._partials = place, True, 0
            linked.set_result(place)

        self._hold(len(place.nodes))
        return place.hold(reached, self.waiting)

    async def _remove(self, place: Place, submitting: asyncio.Task[None]) -> None:
        """Remove a place, but not before the request for it has ended. What fails here is left to the remover."""
        await asyncio.wait([submitting])
        try:
            if isinstance(submitting.exception(), Unreachable | None):  # Otherwise the site has refused it.
                await place.site.remove(place.name)
        except EngineError as error:
            if self._known:
                log.warning("Couldn't remove %s, which will end itself within orphan_timeout. %s", place.title, error)
                return
        self._remover.forget(place.name)

    def _hold(self, nodes: int) -> None:
        for tell in self.on_holding:
            tell(nodes)

    def _keep(self, task: asyncio.Task[None]) -> None:
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
