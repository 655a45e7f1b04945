"""The replicas that serve one model."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import logging
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Self

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models.cache import cached
from airflow_llm_provider.models.stored import StoredModel
from airflow_llm_provider.models.weights import hub_token, is_hub_name, is_stored
from airflow_llm_provider.runtimes import Docker, Process, Remote
from airflow_llm_provider.serving.devices import lease_devices, widest
from airflow_llm_provider.serving.hardware import Hardware, find_hardware
from airflow_llm_provider.serving.launcher import Launcher
from airflow_llm_provider.serving.local import LocalReplica
from airflow_llm_provider.serving.ports import HOST
from airflow_llm_provider.serving.process import ProcessLauncher
from airflow_llm_provider.serving.remote import remote_replicas
from airflow_llm_provider.serving.replica import BaseReplica
from airflow_llm_provider.storage import normalise
from airflow_llm_provider.threads import all_of, off_loop
from airflow_llm_provider.types import Accelerator, Endpoint, Login, Mode

log = logging.getLogger(__name__)

_LEAST_SHARED_MEMORY = 512 << 20


class EnginePool:
    """Implements ``types.Pool``. Nothing is leased or started until the replicas are asked for.

    :param weights: What ``models.weights.identify`` said of the model: for one on the Hub, the commit to load.
    :param modes: What will be asked of it, so that a missing tokenizer or chat template is found before the load.
    """

    def __init__(
        self, engine: Engine, logins: Mapping[str, Login], weights: str | None, modes: Iterable[Mode] = ()
    ) -> None:
        self.engine = engine
        self.weights = weights
        self._logins, self._modes = logins, set(modes)
        self._replicas: Sequence[BaseReplica] = ()
        self._held = contextlib.AsyncExitStack()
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
        await self._held.aclose()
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
            await off_loop(self._check_tokenizer, base)
            return remote_replicas(engine, engine.runtime, self._logins, base)
        # All that is slow or can fail comes before the lease, so that no device waits for it.
        hardware = await off_loop(find_hardware, engine, engine.runtime.env)
        launcher = await off_loop(_launcher, engine, self._logins, hardware)
        if is_stored(model):
            model = str(await self._held.enter_async_context(cached(StoredModel(engine, self._logins), self.weights)))
        elif not is_hub_name(model):
            model = normalise(model)
        base = dataclasses.replace(base, tokenizer=engine.tokenizer or model)
        await off_loop(self._check_tokenizer, base)
        await off_loop(launcher.prepare, model)
        if engine.exposed and launcher.host == HOST:  # Otherwise it has a network of its own.
            log.warning(
                "%s listens on every interface, without a key. Keep this worker behind a firewall.", engine.kind
            )
        leases = await self._held.enter_async_context(lease_devices(engine, hardware))
        self._devices, self._leased_at = sum(len(lease.devices) for lease in leases), time.monotonic()
        names = [f"{engine.kind} {number + 1}" for number in range(len(leases))] if leases[1:] else [engine.kind]
        return [
            LocalReplica(name, engine, model, base, launcher, lease) for name, lease in zip(names, leases, strict=True)
        ]

    def _check_tokenizer(self, endpoint: Endpoint) -> None:
        for mode in filter(self.engine.needs_tokenizer, self._modes):
            from airflow_llm_provider.models.tokenizer import check_tokenizer  # Slow to import, and seldom needed.

            check_tokenizer(self.engine, mode, endpoint)


def _launcher(engine: Engine, logins: Mapping[str, Login], hardware: Hardware) -> Launcher:
    """The runtime's launcher, if the worker has all that the engine asks for."""
    devices = widest(engine, hardware)
    launcher = _LAUNCHERS[engine.runtime.kind](engine, logins, hardware.accelerator)
    if devices > 1 and launcher.shared_memory < _LEAST_SHARED_MEMORY:
        raise InvalidJob(
            f"Tensor parallelism needs at least {_LEAST_SHARED_MEMORY >> 20} MiB free in /dev/shm, and {engine.kind} "
            f"would have {launcher.shared_memory / 2**20:.0f}. Raise shm_size, of the Docker runtime or the worker's "
            "own container. In Kubernetes, mount an emptyDir with medium: Memory there."
        )
    return launcher


def _docker(engine: Engine, logins: Mapping[str, Login], accelerator: Accelerator) -> Launcher:
    from airflow_llm_provider.serving.containers.launcher import DockerLauncher  # It needs an extra.

    return DockerLauncher(engine, logins, accelerator)


_LAUNCHERS: dict[str, Callable[[Engine, Mapping[str, Login], Accelerator], Launcher]] = {
    Process.kind: ProcessLauncher,
    Docker.kind: _docker,
}
