"""One running engine, and what it takes for it to count as ready."""

import asyncio
import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Protocol

from airflow_llm_provider.errors import EngineError, EngineRefused, Overloaded, RowFailed
from airflow_llm_provider.protocols.client import Client
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import Endpoint, EngineInfo, Request

log = logging.getLogger(__name__)

_NOT_LISTENING = "nothing listens on its port"


class Served(Protocol):
    """What a replica knows of its engine."""

    startup_timeout: float

    def client(self, endpoint: Endpoint) -> Client: ...
    def served_name(self, *, launched: bool) -> str: ...


class Replica(ABC):
    """A runtime's subclass implements ``start``, and overrides the five methods after it as it needs to."""

    #: Whether we start it, and so can restart it and know when it has died.
    owned = True
    #: Whether ``start`` may wait for hours, so that the other replicas shouldn't wait for this one.
    waits_for_a_place = False
    endpoint: Endpoint

    def __init__(self, name: str, engine: Served) -> None:
        self.name = name
        self.engine = engine
        self.info = EngineInfo()
        #: The requests with which to see that it is ready, once a job has said what it will ask.
        self.probes: Sequence[Request] = ()
        self._client: Client | None = None
        self._ready = False
        self._failed: EngineError | None = None
        self._waiting_for = _NOT_LISTENING
        self._devices, self._device_seconds, self._counted_at = 0, 0.0, 0.0

    @abstractmethod
    async def start(self) -> Endpoint:
        """Start the engine, and say where it will listen. After ``stop``, this is called again for a restart."""

    async def listening(self) -> bool:
        """Say whether requests may be tried yet."""
        return True

    async def exited(self) -> str:
        """Wait until the engine ends by itself, and say how, as in "exited with status 1"."""
        return await asyncio.Future[str]()

    def terminate(self) -> None:  # noqa: B027
        """Tell the engine to stop, without waiting. This may be called at any time, and more than once."""

    async def wait_until_gone(self) -> None:  # noqa: B027
        """After ``terminate``, wait until nothing of the engine is left."""

    def log_tail(self) -> str:
        """Return the engine's last log lines, with a hint where the cause is a known one."""
        return ""

    @property
    def preempted(self) -> bool:
        """Whether its last end was its cluster's doing. That is no row's fault, and counts as no restart."""
        return False

    @property
    def client(self) -> Client:
        assert self._client, "There is no client before the start."
        return self._client

    @property
    def is_ready(self) -> bool:
        return self._ready

    @property
    def accelerators_at_work(self) -> int:
        return self._devices if self._ready else 0

    @property
    def accelerator_seconds(self) -> float:
        return self._device_seconds + self._devices * (time.monotonic() - self._counted_at)

    def count_devices(self, devices: int) -> None:
        """Record that it holds this many accelerators from now on."""
        self._device_seconds, self._devices, self._counted_at = self.accelerator_seconds, devices, time.monotonic()

    async def ready(self) -> None:
        """Start the engine if it isn't running, and return once a real request has succeeded."""
        if self._ready:
            return
        if self._failed:  # The next of several jobs would only pay for the same load again.
            raise EngineError(f"{self.name} could not be started earlier in this task.") from self._failed
        started = time.monotonic()
        if self._client is None:
            self.endpoint = await self.start()
            self._client = self.engine.client(self.endpoint)
        if failure := await first_of(self._answers(), self.exited(), self._deadline()):
            error = EngineError(f"{self.name} never became ready: it {failure}. {self.log_tail()}".strip())
            await self.stop()
            self._failed = error if self.owned else None
            raise error
        self._ready = True
        version = f", version {self.info.version}" if self.info.version else ""
        log.info("%s is ready after %.0f s%s.", self.name, time.monotonic() - started, version)

    async def stop(self) -> None:
        """End the engine and all its children. ``ready`` starts it again."""
        self.terminate()
        client, self._client, self._ready = self._client, None, False
        if client:  # Some engines don't exit while a connection is open.
            await client.close()
        await self.wait_until_gone()

    async def _answers(self) -> str:
        """Wait for a real answer, since logs, ports and health pages all come up before an engine can serve."""
        pause = 0.02
        while True:
            try:
                if await self.listening():
                    self._waiting_for = "its health check fails"
                    if await self.client.healthy():
                        self._waiting_for = "a short request is unanswered"
                        self.info = await self.client.info()
                        await self.client.probe(self.probes)
                        return ""
                else:
                    self._waiting_for = _NOT_LISTENING
            except EngineRefused as refusal:
                self.client.redact(refusal)
                raise
            except RowFailed as failure:
                self.client.redact(failure)
                if not failure.error.transient:
                    raise EngineRefused(
                        f"{self.name} refuses even the prompt 'Hello', so check the job's mode and sampling. {failure}"
                    ) from failure
                self._waiting_for = f"a short request fails ({failure})"
                if isinstance(failure, Overloaded) and failure.retry_after:
                    log.info("%s asks for a wait of %.0f s: %s", self.name, failure.retry_after, failure)
                    await asyncio.sleep(failure.retry_after)
            await asyncio.sleep(pause := min(pause * 1.3, 0.25 if self.owned else 2))

    async def _deadline(self) -> str:
        timeout, waited = self.engine.startup_timeout, 0.0
        while waited < timeout:
            if waited:
                log.info("Waiting for %s, %.0f of at most %.0f s: %s.", self.name, waited, timeout, self._waiting_for)
            await asyncio.sleep(step := min(30, timeout - waited))
            waited += step
        return f"gave no answer within startup_timeout, {timeout:g} s, and {self._waiting_for}"
