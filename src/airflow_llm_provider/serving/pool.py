"""The replicas that serve one model."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Mapping, Sequence
from typing import Self

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.models.weights import hub_token, is_hub_name
from airflow_llm_provider.runtimes import Remote
from airflow_llm_provider.serving.devices import lease_devices
from airflow_llm_provider.serving.guarded import sweep
from airflow_llm_provider.serving.local import LocalReplica
from airflow_llm_provider.serving.remote import remote_replicas
from airflow_llm_provider.serving.replica import BaseReplica
from airflow_llm_provider.threads import all_of, off_loop
from airflow_llm_provider.types import Endpoint, Login

log = logging.getLogger(__name__)


class EnginePool:
    """Implements ``types.Pool``. Nothing is leased or started until the replicas are asked for.

    :param weights: What ``models.weights.identify`` said of the model: for one on the Hub, the commit to load.
    """

    def __init__(self, engine: Engine, logins: Mapping[str, Login], weights: str | None) -> None:
        self.engine = engine
        self.weights = weights
        self._logins = logins
        self._replicas: Sequence[BaseReplica] = ()
        self._leases = contextlib.AsyncExitStack()
        self._closing: asyncio.Task[None] | None = None
        self._devices, self._leased_at, self._released_at = 0, 0.0, 0.0

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.shield(self.release())

    @property
    def device_seconds(self) -> float:
        """Accelerators times the seconds since they were leased."""
        return self._devices * ((self._released_at or time.monotonic()) - self._leased_at)

    async def replicas(self) -> Sequence[BaseReplica]:
        if not self._replicas:
            self._replicas = await self._place()
        return self._replicas

    async def start(self) -> BaseReplica:
        """Start every replica now, and return the first."""
        replicas = await self.replicas()
        await all_of(*(replica.ready() for replica in replicas))
        return replicas[0]

    def release(self) -> asyncio.Task[None]:
        """Begin to stop the engines and give the devices back, while the caller goes on with its uploads."""
        if self._closing is None:
            self._released_at = time.monotonic()
            for replica in self._replicas:
                if isinstance(replica, LocalReplica):
                    replica.end()
            self._closing = asyncio.create_task(self._close())
        return self._closing

    async def _close(self) -> None:
        await asyncio.gather(*(replica.stop() for replica in self._replicas))
        await self._leases.aclose()
        if any(replica.owned for replica in self._replicas):
            log.info("The engine has stopped.")

    async def _place(self) -> Sequence[BaseReplica]:
        engine, model = self.engine, str(self.engine.model)
        base = Endpoint(
            url="",
            tokenizer=engine.tokenizer or model,
            revision=self.weights if is_hub_name(model) else None,
            hf_token=hub_token(engine, self._logins),
        )
        if isinstance(engine.runtime, Remote):
            return remote_replicas(engine, engine.runtime, self._logins, base)
        await off_loop(sweep)
        if engine.exposed:
            log.warning(
                "%s listens on every interface, without a key. Keep this worker behind a firewall.", engine.kind
            )
        leases = await self._leases.enter_async_context(lease_devices(engine))
        self._devices, self._leased_at = sum(len(lease.devices) for lease in leases), time.monotonic()
        names = [f"{engine.kind} {number + 1}" for number in range(len(leases))] if leases[1:] else [engine.kind]
        return [LocalReplica(name, engine, model, base, lease) for name, lease in zip(names, leases, strict=True)]
