"""One place, as its task sees it: asked for, waited for, linked to, and in the end lost or given back.

A place of several nodes runs once all of them do, and has ended once any of them has.
"""

import asyncio
import contextlib
import dataclasses
import secrets
import time
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.far.certificates import new_certificate
from airflow_llm_provider.runtimes.far.node import Node
from airflow_llm_provider.runtimes.far.program import agent_program
from airflow_llm_provider.runtimes.far.site import Ended, Partial, Pending, Running, Site, Unreachable
from airflow_llm_provider.runtimes.far.tls import pinned
from airflow_llm_provider.threads import all_of, first_of

# Above the engines' own ports and torch's, and below those that the kernel gives to outgoing connections.
_FIRST_PORT, _LAST_PORT = 30_000, 32_767


class Place:
    """:param handlers: The functions that its agents may call, besides those for the log."""

    def __init__(self, site: Site, orphan_timeout: float, handlers: Mapping[str, Callable[..., Any]]) -> None:
        self.site, self.orphan_timeout = site, orphan_timeout
        self.name = f"airflow-llm-{secrets.token_hex(6)}"
        #: What the log calls it.
        self.title = f"the {site.noun} {self.name}"
        #: Its machines, the head first.
        self.nodes = [Node(orphan_timeout, handlers) for _ in range(site.nodes)]
        #: How it ended. This is set at the first sign, and may be made more exact a moment later.
        self.ended: Ended | None = None
        #: Whether it has the model and the devices.
        self.prepared = False
        #: When an engine in it first answered.
        self.answered_at: float | None = None
        self._first: Node | None = None
        self._dialling: dict[int, asyncio.Task[NoReturn]] = {}

    @property
    def where(self) -> str:
        return f"on {' and '.join(node.name for node in self.nodes)}"

    def note_answer(self) -> None:
        self.answered_at = self.answered_at or time.monotonic()

    async def submit(self) -> None:
        site = self.site
        port = site.port or secrets.choice(range(_FIRST_PORT, _LAST_PORT + 2 - site.nodes))
        (task_key, task_certificate), (agent_key, agent_certificate) = new_certificate(), new_certificate()
        self._context = pinned(task_key, agent_certificate, as_agent=False)
        own = {"own": agent_key, "theirs": task_certificate, "port": port, "folder": f"{site.folder}/{self.name}"}
        own |= {"detach": site.is_host, "everywhere": not site.is_host, "orphan_timeout": self.orphan_timeout}
        program = agent_program(own, finds_gpus=site.is_host)
        self.title = await site.submit(self.name, program, port)

    async def wait(self, waiting: Callable[[Pending], None]) -> Running | Ended:
        """Wait until it runs. ``waiting`` hears each reason why it doesn't yet, and may raise to give up."""
        started = whole_at = time.monotonic()
        while True:
            try:
                status = await self.site.status(self.name)
            except Unreachable as error:
                status = Pending(str(error))
            if isinstance(status, Ended):
                return status
            # An agent that runs before the others must hear from us, or it would end itself.
            for rank in status.running.keys() - self._dialling.keys():
                self._dialling[rank] = self.nodes[rank].dial(status.running[rank], self._context, self.title)
            if isinstance(status, Running):
                return status
            waiting(status)
            if status.holding in (0, len(self.nodes)):
                whole_at = time.monotonic()
            elif time.monotonic() - whole_at > self.orphan_timeout:
                raise Partial(
                    f"there was room for only {status.holding} of its {len(self.nodes)} nodes: {status.reason}"
                )
            # A place may be granted at any moment, and its agent must hear from us in time.
            await asyncio.sleep(min(0.3 + (time.monotonic() - started) / 10, 10, self.orphan_timeout / 4))

    async def hold(self, linked: Callable[[str], None], waiting: Callable[[Pending], None]) -> Ended:
        """Keep the links up until the place ends. ``linked`` is told the route, once every agent has answered."""
        signs = self._watch(), self._why_it_left(), *(self._silence(node, waiting) for node in self.nodes)
        ended = await first_of(self._once_reached(linked), *self._dialling.values(), *signs)
        for node in self.nodes:
            if not node.way and (node.silence > self.orphan_timeout / 2 or not ended.preempted):
                raise EngineError(
                    f"The worker never reached {self.title}{self._which(node)}, which {ended.reason}. It tried: "
                    f"{node.trouble}."
                )
        self.ended = ended
        return ended

    def close(self) -> None:
        self.ended = self.ended or Ended("was given back", preempted=True)
        for task in self._dialling.values():
            if not (task.cancel() or task.cancelled()):
                task.exception()
        for node in self.nodes:
            node.link.close()

    async def _once_reached(self, linked: Callable[[str], None]) -> Ended:
        await all_of(*(node.reached.wait() for node in self.nodes))
        linked(self.nodes[0].way)
        return await asyncio.Future[Ended]()

    async def _watch(self) -> Ended:
        """Ask the site only while an agent doesn't answer, which spares a busy cluster."""
        while True:
            await asyncio.sleep(1)
            with contextlib.suppress(Unreachable):
                absent = [node for node in self.nodes if not node.link.connected]
                if absent and isinstance(status := await self.site.status(self.name), Ended):
                    return self._naming(status)

    async def _why_it_left(self) -> Ended:
        await first_of(*(node.left.wait() for node in self.nodes))
        self.ended = self._naming(Ended(self.site.signalled, preempted=True))
        # Where no engine has answered, the cause decides whether another place is worth paying for.
        with contextlib.suppress(EngineError, TimeoutError):
            async with asyncio.timeout(1 if self.answered_at else 10):
                while not isinstance(status := await self.site.status(self.name), Ended) and not self.answered_at:
                    await asyncio.sleep(0.5)
            if isinstance(status, Ended):
                return self._naming(dataclasses.replace(status, preempted=True))
        return self.ended

    async def _silence(self, node: Node, waiting: Callable[[Pending], None]) -> Ended:
        """An agent that we can't reach ends its place. So while that lasts, the agent has yet to start."""
        while (left := self.orphan_timeout - node.silence) > 0 or not node.way:
            if left <= 0:
                reason = f"{self.title}{self._which(node)} doesn't answer yet. It tried: {node.trouble}"
                waiting(Pending(reason, holding=len(self.nodes)))
            await asyncio.sleep(left if left > 0 else 1)
        reason = f"was out of reach for orphan_timeout, {self.orphan_timeout:g} s{self._which(node)}"
        return Ended(reason, preempted=True)

    def _naming(self, ended: Ended) -> Ended:
        """Say which node went first. When one vanishes, a cluster tells the others to stop, and those say goodbye."""
        if len(self.nodes) == 1:
            return ended
        vanished = [node for node in self.nodes if node.way and not (node.link.connected or node.left.is_set())]
        if vanished and ended.reason == self.site.signalled:
            ended = dataclasses.replace(ended, reason="lost a node, whose agent vanished")
        self._first = self._first or next(iter(vanished or [node for node in self.nodes if node.left.is_set()]), None)
        return dataclasses.replace(ended, reason=ended.reason + self._which(self._first)) if self._first else ended

    def _which(self, node: Node) -> str:
        return f" (node {self.nodes.index(node) + 1} of {len(self.nodes)}, on {node.name})" if self.nodes[1:] else ""
