"""All the places of one task, and what they share."""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Self

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.far.link import LinkClosed
from airflow_llm_provider.runtimes.far.place import Place
from airflow_llm_provider.runtimes.far.remover import Remover
from airflow_llm_provider.runtimes.far.site import Site, Unreachable
from airflow_llm_provider.runtimes.far.tenancy import Tenancy
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.threads import in_thread

log = logging.getLogger(__name__)


class Fleet:
    """Entering it checks its sites, and leaving it removes its places."""

    def __init__(
        self, sites: Sequence[Site], installation: Installation, orphan_timeout: float, pending_timeout: float
    ) -> None:
        self.sites, self.installation, self.pending_timeout = sites, installation, pending_timeout
        self.tenancies: list[Tenancy] = []
        self._orphan_timeout = orphan_timeout

    async def __aenter__(self) -> Self:
        async with contextlib.AsyncExitStack() as held:
            self._remover = held.enter_context(contextlib.closing(Remover(self.sites)))
            for site in self.sites:
                held.push_async_callback(site.close)
                await _check(site)
            self._held = held.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._held:
            await asyncio.gather(*(tenancy.close() for tenancy in self.tenancies))

    def hash_files(self, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        """Have an agent on each site hash these paths. This blocks."""

        async def on(site: Site) -> Any:
            tenancy = self.tenancy("hashing", site)
            while True:  # The tenancy raises once it has lost too many places.
                with contextlib.suppress(LinkClosed):
                    return await (await tenancy.place()).nodes[0].call("hash_files", paths=[*paths])

        async def on_all() -> list[Any]:
            async with self:
                return [await on(site) for site in self.sites]

        first, *others = in_thread(lambda: asyncio.run(on_all())).result() if paths else [{}]
        if differing := [path for path in paths if any(other[path] != first[path] for other in others)]:
            raise InvalidJob(
                f"The hosts have different files at {differing[0]}, so their answers would be mixed. Copy one "
                "version to all of them."
            )
        return dict(first)

    def tenancy(self, name: str, site: Site, **handlers: Callable[..., Awaitable[Any]]) -> Tenancy:
        """Keep a place on the site, whose agent may call these handlers."""
        task = {name: os.environ[name] for name in ("AIRFLOW_CTX_DAG_ID", "AIRFLOW_CTX_TASK_ID") if name in os.environ}

        def new_place() -> Place:
            place = Place(site, self._orphan_timeout, handlers)
            installation = vars(self.installation) | {"has_peers": site.nodes > 1}
            for node in place.nodes:
                node.link.tell("install", installation=installation, task=task)
            return place

        self.tenancies.append(Tenancy(name, new_place, self._remover, self.pending_timeout, self.tenancies))
        return self.tenancies[-1]


async def _check(site: Site) -> None:
    for pause in (1, 3, 6):
        try:
            return await site.check()
        except Unreachable as error:
            log.info("Trying again in %d s. %s", pause, error)
            await asyncio.sleep(pause)
    return await site.check()
