"""One machine of a place, as its task sees it: the link to its agent, and the way there."""

import asyncio
import contextlib
import logging
import ssl
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.engine_log import EngineLog
from airflow_llm_provider.runtimes.far.link import Link
from airflow_llm_provider.runtimes.far.site import Forbidden, Route, Unreachable, Whereabouts
from airflow_llm_provider.runtimes.far.tls import Secured

log = logging.getLogger(__name__)


class Node:
    """:param handlers: The functions that its agent may call, besides those for the log."""

    whereabouts: Whereabouts

    def __init__(self, orphan_timeout: float, handlers: Mapping[str, Callable[..., Any]]) -> None:
        self.link = Link(
            {**handlers, "log": self._log, "output": self._output, "leaving": self._leaving}, as_agent=False
        )
        #: The logs of its engines, by their scratch folders.
        self.logs: dict[str, EngineLog] = {}
        self.name = ""
        #: The route of the first connection.
        self.way = ""
        #: Set once its agent has answered, and once that has said that it is ending.
        self.reached, self.left = asyncio.Event(), asyncio.Event()
        #: Why each route failed last.
        self.trouble = "no route was tried"
        self._orphan_timeout = orphan_timeout

    @property
    def silence(self) -> float:
        return time.monotonic() - self.link.heard_at

    async def call(self, function: str, /, **arguments: Any) -> Any:
        return await self.link.call(function, **arguments)

    def stop(self, scratch: str) -> None:
        self.link.tell("stop", scratch=scratch)

    async def forward(self, port: int, until: contextlib.ExitStack) -> int:
        return int(until.enter_context(contextlib.closing(await self.link.forward(port))).sockets[0].getsockname()[1])

    def dial(self, whereabouts: Whereabouts, context: ssl.SSLContext, title: str) -> asyncio.Task[NoReturn]:
        """Keep the link up until the task is cancelled. ``title`` is what the log calls the place."""
        self.whereabouts, self.name, self.link.heard_at = whereabouts, whereabouts.machine, time.monotonic()
        self._context, self._title = context, title
        return asyncio.create_task(self._dial())

    async def _dial(self) -> NoReturn:
        while True:
            troubles = []
            for way, route in self.whereabouts.routes.items():
                try:
                    await self._carry(way, route)
                    break
                except (OSError, Unreachable) as error:
                    troubles.append(f"{way} ({str(error) or 'no answer'})")
                    self.trouble = "; ".join(troubles)
                    if isinstance(error, Forbidden) and not self.way:
                        raise InvalidJob(f"The worker can't reach {self._title}. It tried: {self.trouble}.") from None
            await asyncio.sleep(0.3)

    async def _carry(self, way: str, route: Route) -> None:
        async with route() as (reader, writer):
            await asyncio.wait_for((secured := Secured(reader, writer, self._context)).shake_hands(), 10)
            if not self.way:
                self.way = way
                self.reached.set()
            elif (cut := self.silence) > 5:
                log.warning("The link to %s is back after %.0f s, and nothing was lost.", self._title, cut)
            with contextlib.suppress(OSError):
                await self.link.carry(secured, secured, silence=min(10, self._orphan_timeout / 3))

    async def _log(self, level: int, message: str) -> None:
        log.log(level, "On %s: %s", self.name, message)

    async def _output(self, scratch: str, line: str) -> None:
        self.logs[scratch].add(line)

    async def _leaving(self) -> None:
        for engine_log in self.logs.values():
            engine_log.muted = True
        self.left.set()
