"""One place, as its task sees it: asked for, waited for, linked to, and in the end lost or given back."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.engine_log import EngineLog
from airflow_llm_provider.runtimes.far.certificates import new_certificate
from airflow_llm_provider.runtimes.far.link import Link
from airflow_llm_provider.runtimes.far.program import agent_program
from airflow_llm_provider.runtimes.far.site import Ended, Forbidden, Route, Running, Site, Unreachable, Waiting
from airflow_llm_provider.runtimes.far.tls import Secured, pinned
from airflow_llm_provider.threads import first_of

log = logging.getLogger(__name__)

# Above the engines' own ports and torch's, and below those that the kernel gives to outgoing connections.
_PORTS = range(30_000, 32_768)


class Place:
    """:param handlers: The functions that its agent may call, besides those for the log."""

    def __init__(self, site: Site, orphan_timeout: float, handlers: Mapping[str, Callable[..., Any]]) -> None:
        self.site = site
        self.name = f"airflow-llm-{secrets.token_hex(6)}"
        #: What the log calls it.
        self.title = f"the {site.noun} {self.name}"
        self.link = Link(
            {**handlers, "log": self._log, "output": self._output, "leaving": self._leaving}, as_agent=False
        )
        #: The logs of its engines, by their scratch folders.
        self.logs: dict[str, EngineLog] = {}
        #: How it ended. This is set at the first sign, and may be made more exact a moment later.
        self.ended: Ended | None = None
        #: Whether it has the model and the devices.
        self.prepared = False
        #: When an engine in it first answered.
        self.answered_at: float | None = None
        self._orphan_timeout = orphan_timeout
        self._left = asyncio.Event()
        self._trouble = "no route was tried"
        self._reached = False

    async def call(self, function: str, /, **arguments: Any) -> Any:
        return await self.link.call(function, **arguments)

    def stop(self, scratch: str) -> None:
        self.link.tell("stop", scratch=scratch)

    async def forward(self, port: int, until: contextlib.ExitStack) -> int:
        return int(until.enter_context(contextlib.closing(await self.link.forward(port))).sockets[0].getsockname()[1])

    def note_answer(self) -> None:
        self.answered_at = self.answered_at or time.monotonic()

    async def submit(self) -> None:
        site, port = self.site, self.site.port or secrets.choice(_PORTS)
        (task_key, task_certificate), (agent_key, agent_certificate) = new_certificate(), new_certificate()
        self._context = pinned(task_key, agent_certificate, as_agent=False)
        own = {"own": agent_key, "theirs": task_certificate, "port": port, "folder": f"{site.folder}/{self.name}"}
        own |= {"detach": site.is_host, "everywhere": not site.is_host, "orphan_timeout": self._orphan_timeout}
        program = agent_program(own, finds_gpus=site.is_host)
        self.title = await site.submit(self.name, program, port)

    async def wait(self, waiting: Callable[[Waiting], None]) -> Running | Ended:
        """Wait until it runs. ``waiting`` hears each reason why it doesn't yet, and may raise to give up."""
        started = time.monotonic()
        while True:
            try:
                status = await self.site.status(self.name)
            except Unreachable as error:
                status = Waiting(str(error))
            if not isinstance(status, Waiting):
                return status
            waiting(status)
            # A place may be granted at any moment, and its agent must hear from us in time.
            await asyncio.sleep(min(0.3 + (time.monotonic() - started) / 10, 10, self._orphan_timeout / 4))

    async def hold(self, running: Running, linked: Callable[[str], None], waiting: Callable[[Waiting], None]) -> Ended:
        """Keep the link up until the place ends. ``linked`` is told the route of the first connection."""
        self.link.heard_at, self.where = time.monotonic(), running.where
        signs = self._watch(), self._why_it_left(), self._silence(waiting)
        ended = await first_of(self._dial(running.routes, linked), *signs)
        gave_up = time.monotonic() - self.link.heard_at > self._orphan_timeout / 2
        if not self._reached and (gave_up or not ended.preempted):
            raise EngineError(
                f"The worker never reached {self.title}, which {ended.reason}. It tried: {self._trouble}."
            )
        self.ended = ended
        return ended

    async def _dial(self, routes: Mapping[str, Route], linked: Callable[[str], None]) -> NoReturn:
        while True:
            troubles = []
            for way, route in routes.items():
                try:
                    await self._carry(way, route, linked)
                    break
                except (OSError, Unreachable) as error:
                    troubles.append(f"{way} ({str(error) or 'no answer'})")
                    self._trouble = "; ".join(troubles)
                    if isinstance(error, Forbidden) and not self._reached:
                        raise InvalidJob(f"The worker can't reach {self.title}. It tried: {self._trouble}.") from None
            await asyncio.sleep(0.3)

    async def _carry(self, way: str, route: Route, linked: Callable[[str], None]) -> None:
        async with route() as (reader, writer):
            await asyncio.wait_for((secured := Secured(reader, writer, self._context)).shake_hands(), 10)
            if not self._reached:
                self._reached = True
                linked(way)
            elif (cut := time.monotonic() - self.link.heard_at) > 5:
                log.warning("The link to %s is back after %.0f s, and nothing was lost.", self.title, cut)
            with contextlib.suppress(OSError):
                await self.link.carry(secured, secured, silence=min(10, self._orphan_timeout / 3))

    async def _watch(self) -> Ended:
        """Ask the site only while the agent doesn't answer, which spares a busy cluster."""
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(Unreachable):
                if not self.link.connected and isinstance(status := await self.site.status(self.name), Ended):
                    return status

    async def _why_it_left(self) -> Ended:
        await self._left.wait()
        self.ended = Ended(self.site.signalled, preempted=True)
        # Where no engine has answered, the cause decides whether another place is worth paying for.
        with contextlib.suppress(EngineError, TimeoutError):
            async with asyncio.timeout(1 if self.answered_at else 10):
                while not isinstance(status := await self.site.status(self.name), Ended) and not self.answered_at:
                    await asyncio.sleep(0.5)
            if isinstance(status, Ended):
                return dataclasses.replace(status, preempted=True)
        return self.ended

    async def _silence(self, waiting: Callable[[Waiting], None]) -> Ended:
        """An agent that we can't reach ends its place. So while that lasts, the agent has yet to start."""
        while (left := self.link.heard_at + self._orphan_timeout - time.monotonic()) > 0 or not self._reached:
            if left <= 0:
                waiting(Waiting(f"{self.title} doesn't answer yet. It tried: {self._trouble}", holding=True))
            await asyncio.sleep(left if left > 0 else 1)
        return Ended(f"was out of reach for orphan_timeout, {self._orphan_timeout:g} s", preempted=True)

    async def _log(self, level: int, message: str) -> None:
        log.log(level, "%s%s: %s", self.where[0].upper(), self.where[1:], message)

    async def _output(self, scratch: str, line: str) -> None:
        self.logs[scratch].add(line)

    async def _leaving(self) -> None:
        for engine_log in self.logs.values():
            engine_log.muted = True
        self._left.set()
