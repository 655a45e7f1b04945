"""One engine of a pool, and what it takes for it to count as ready."""

from __future__ import annotations

import asyncio
import logging
import time
from abc import ABC, abstractmethod

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import EngineError, EngineRefused, RowFailed
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import About, Endpoint
from airflow_llm_provider.wire import client_class
from airflow_llm_provider.wire.base import BaseClient

log = logging.getLogger(__name__)


class BaseReplica(ABC):
    """Implements ``types.Replica``."""

    owned: bool
    endpoint: Endpoint

    def __init__(self, name: str, engine: Engine) -> None:
        self.name = name
        self.engine = engine
        self.about = About()
        self._client: BaseClient | None = None
        self._ready = False
        self._failed: EngineError | None = None
        self._waiting_for = "nothing listens on its port"

    @property
    def client(self) -> BaseClient:
        assert self._client, "There is no client before the start."
        return self._client

    @abstractmethod
    async def exited(self) -> str: ...

    @abstractmethod
    async def _start(self) -> Endpoint:
        """Start it, where that is ours to do, and say where it will listen."""

    @abstractmethod
    async def _listening(self) -> bool: ...

    def last_words(self) -> str:
        return ""

    async def ready(self) -> None:
        if self._ready:
            return
        if self._failed:  # The next of several jobs would only pay for the same load again.
            raise EngineError(f"{self.name} could not be started earlier in this task.") from self._failed
        started = time.monotonic()
        if self._client is None:
            self._client = client_class(self.engine)(self.engine, await self._start())
        if failure := await first_of(self._answers(), self.exited(), self._deadline()):
            error = EngineError(f"{self.name} never became ready: it {failure}. {self.last_words()}".strip())
            await self.stop()
            self._failed = error if self.owned else None
            raise error
        self._ready = True
        version = f", version {self.about.version}" if self.about.version else ""
        log.info("%s is ready after %.0f s%s.", self.name, time.monotonic() - started, version)

    async def stop(self) -> None:
        client, self._client, self._ready = self._client, None, False
        if client:
            await client.close()

    async def _answers(self) -> str:
        """Logs, open ports and health pages have all been seen to lie. Only a real answer counts."""
        pause = 0.02
        while True:
            try:
                if await self._listening():
                    self._waiting_for = "its health check fails"
                    if await self.client.healthy():
                        self._waiting_for = "a one-token request is unanswered"
                        self.about = await self.client.about()
                        await self.client.probe()
                        return ""
            except RowFailed as failure:
                if not failure.error.passing:
                    raise EngineRefused(f"{self.name} refuses even a one-token request: {failure}") from failure
                self._waiting_for = f"a one-token request fails ({failure})"
            await asyncio.sleep(pause := min(pause * 1.3, 0.25 if self.owned else 2))

    async def _deadline(self) -> str:
        timeout, waited = self.engine.startup_timeout, 0.0
        while waited < timeout:
            if waited:
                log.info("Waiting for %s, %.0f of at most %.0f s: %s.", self.name, waited, timeout, self._waiting_for)
            await asyncio.sleep(step := min(30, timeout - waited))
            waited += step
        return f"gave no answer within startup_timeout, {timeout:g} s, and {self._waiting_for}"
