"""Replicas that a launcher starts, on the worker or on any other machine."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import shlex
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, Protocol

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.redaction import has_secret_name
from airflow_llm_provider.runtimes.base import Deployment, sample_placement
from airflow_llm_provider.runtimes.engine_log import EngineLog
from airflow_llm_provider.runtimes.local.devices import Demand
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.local.state import HOST
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Accelerator, Endpoint, Placement

log = logging.getLogger(__name__)

_MOST_DEVICES = 64


class Machine(Protocol):
    """The way to one machine's ``Launcher``."""

    #: The logs of its engines, by their scratch folders.
    logs: dict[str, EngineLog]

    async def call(self, function: str, /, **arguments: Any) -> Any:
        """Call a method of the launcher."""

    def stop(self, scratch: str) -> None:
        """Tell an engine to stop, without waiting."""

    async def forward(self, port: int, until: contextlib.ExitStack) -> int:
        """Return the port on the worker's loopback that leads to this port of the machine's."""


class Host(ABC):
    """Makes a machine ready for the replicas that share it.

    :param replicas: How many those are.
    :param granted: The kind of accelerator that a cluster has chosen for it. Otherwise it leases its own.
    """

    #: The worker's copy of the model's tokenizer, if it has one.
    tokenizer: str | None = None

    def __init__(
        self,
        deployment: Deployment,
        installation: Installation,
        replicas: int | Literal["auto"],
        granted: Accelerator | None = None,
    ) -> None:
        self.deployment, self.installation, self._replicas, self._granted = deployment, installation, replicas, granted
        #: What is known of each replica's placement before its start, while the host has its devices.
        self.shares: list[dict[str, Any]] = []

    @abstractmethod
    async def fetch_model(self, machine: Any) -> str:
        """Return the model as a name on the Hub, or as a path on the machine."""

    async def lease(self, machine: Machine) -> Any:
        return await machine.call("lease")

    async def survey(self, machine: Machine) -> Any:
        engine = self.deployment.engine
        demand = await off_loop(demand_of, self.deployment, self._replicas, self._granted)
        program = engine.launch(sample_placement(engine, self.installation.image)).program
        return await machine.call(
            "survey", demand=vars(demand), program=program, hint=engine.install_hint, exposed=engine.exposed
        )

    async def prepare(self, machine: Machine) -> None:
        """All that is slow or can fail comes before the lease, so that no device waits for it."""
        engine, image = self.deployment.engine, self.installation.image
        accelerator = (await self.survey(machine))["accelerator"]
        await off_loop(self.deployment.prepare, accelerator)
        if self.installation.in_docker and not (image := image or engine.images.get(accelerator)):
            unseen = " If the machine has GPUs, let the task see them." if accelerator == "cpu" else ""
            raise InvalidJob(
                f"{engine.kind} has no official image for a {accelerator.upper()}. "
                f"Name one in Docker(image=...).{unseen}"
            )
        model = await self.fetch_model(machine)
        model = await machine.call("prepare", image=image, model=model, further_models=engine.further_models())
        common = {"model": model, "revision": self.deployment.revision, "accelerator": accelerator, "image": image}
        self.shares = [common | lease | {"devices": tuple(lease["devices"])} for lease in await self.lease(machine)]


def demand_of(deployment: Deployment, replicas: int | Literal["auto"], granted: Accelerator | None = None) -> Demand:
    """Say what devices these replicas need. This may block, to read the model's config."""
    engine = deployment.engine
    widths = range(_MOST_DEVICES, 0, -1)
    return Demand(
        kind=engine.kind,
        accelerators=[] if granted else sorted(engine.accelerators),
        tensor_parallel=engine.tensor_parallel,
        widths=[*filter(deployment.can_split, widths)]
        if engine.tensor_parallel == "auto"
        else [engine.tensor_parallel],
        replicas=replicas,
        patience=engine.startup_timeout,
        granted=granted,
    )


def _secrets(installation: Installation) -> list[str]:
    """A short value, such as that of MAX_TOKENS, is no secret."""
    return [value for name, value in installation.env.items() if has_secret_name(name) and len(value) >= 12]


def replica_names(kind: str, count: int) -> Sequence[str]:
    return [f"{kind} {number}" if count > 1 else kind for number in range(1, count + 1)]


class LaunchedReplica(Replica):
    """An engine that crashes is restarted on its machine, which keeps its devices and its copy of the model.

    :param share: Which of the host's replicas it is.
    """

    def __init__(self, name: str, host: Host, share: int) -> None:
        super().__init__(name, host.deployment.engine)
        self._host, self._share = host, share
        self._exit: asyncio.Task[str] | None = None
        self._log = EngineLog(name, ())
        self._forwarded = contextlib.ExitStack()
        self.count_devices(len(host.shares[share]["devices"]) if host.shares else 0)

    @abstractmethod
    async def machine(self) -> Machine:
        """Return the machine, once it is prepared and has this replica's devices."""

    async def ready(self) -> None:
        if self._exit and (self._exit.done() or not self._client):
            await self.stop()
        await super().ready()

    async def start(self) -> Endpoint:
        engine, host = self._host.deployment.engine, self._host
        self._machine = machine = await self.machine()
        share = host.shares[self._share]
        self.count_devices(len(share["devices"]))
        spot = await machine.call("reserve", ports=1 + engine.spare_ports, fixed_port=engine.fixed_port())
        placement = Placement(**share, **spot, api_key=secrets.token_hex(24))
        self._scratch = scratch = placement.scratch
        self._log = machine.logs[scratch] = EngineLog(self.name, [placement.api_key, *_secrets(host.installation)])
        launch = vars(host.deployment.launch(placement))
        log.info("Starting %s: %s", self.name, shlex.join(await self._call("start", lease=self._share, **launch)))
        self._exit = asyncio.create_task(self._wait_for_exit())
        port, spare_port = [await machine.forward(it, self._forwarded) for it in (placement.port, placement.spare_port)]
        return dataclasses.replace(
            host.deployment.endpoint(f"http://{HOST}:{port}", host.tokenizer),
            api_key=placement.api_key if engine.takes_api_key else None,
            launched=True,
            accelerator=placement.accelerator,
            spare_url=f"http://{HOST}:{spare_port}",
        )

    async def listening(self) -> bool:
        return bool(await self._call("listening"))

    async def exited(self) -> str:
        assert self._exit
        return await asyncio.shield(self._exit)

    def terminate(self) -> None:
        if self._exit:
            self._log.muted = True
            self._machine.stop(self._scratch)

    async def wait_until_gone(self) -> None:
        if self._exit:
            await self.exited()
            self._exit = None
        self._forwarded.close()

    def log_tail(self) -> str:
        return self._log.tail()

    async def _wait_for_exit(self) -> str:
        return str(await self._call("exited"))

    async def _call(self, function: str, **arguments: Any) -> Any:
        return await self._machine.call(function, scratch=self._scratch, **arguments)
