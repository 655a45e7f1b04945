"""All the places of one task, and what they share."""

import asyncio
import contextlib
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, Self

from airflow_llm_provider.runtimes.far.place import Place
from airflow_llm_provider.runtimes.far.remover import Remover
from airflow_llm_provider.runtimes.far.site import Site
from airflow_llm_provider.runtimes.far.tenancy import Tenancy
from airflow_llm_provider.runtimes.local.installation import Installation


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
                await site.check()
            self._held = held.pop_all()
        return self

    async def __aexit__(self, *_: object) -> None:
        async with self._held:
            await asyncio.gather(*(tenancy.close() for tenancy in self.tenancies))

    def tenancy(self, name: str, site: Site, **handlers: Callable[..., Awaitable[Any]]) -> Tenancy:
        """Keep a place on the site, whose agent may call these handlers."""
        task = {name: os.environ[name] for name in ("AIRFLOW_CTX_DAG_ID", "AIRFLOW_CTX_TASK_ID") if name in os.environ}

        def new_place() -> Place:
            place = Place(site, self._orphan_timeout, handlers)
            place.link.tell("install", installation=vars(self.installation), task=task)
            return place

        self.tenancies.append(Tenancy(name, new_place, self._remover, self.pending_timeout, self.tenancies))
        return self.tenancies[-1]
