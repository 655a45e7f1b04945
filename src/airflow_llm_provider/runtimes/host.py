"""Makes machines ready for engines, through their launchers: the worker, or any other."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Literal, Protocol

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Deployment, sample_placement
from airflow_llm_provider.runtimes.engine_log import EngineLog
from airflow_llm_provider.runtimes.local.devices import Demand
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.threads import all_of, off_loop
from airflow_llm_provider.types import Accelerator

_MOST_DEVICES = 64


class Machine(Protocol):
    """The way to one machine's ``Launcher``."""

    #: The logs of its engines, by their scratch folders.
    logs: dict[str, EngineLog]
    #: What messages call it, such as "the node gpu-1".
    name: str

    async def call(self, function: str, /, **arguments: Any) -> Any:
        """Call a method of the launcher."""

    def stop(self, scratch: str) -> None:
        """Tell an engine to stop, without waiting."""

    async def forward(self, port: int, until: contextlib.ExitStack) -> int:
        """Return the port on the worker's loopback that leads to this port of the machine's."""


class Host(ABC):
    """Makes a machine ready for the replicas that share it, or one machine for each of their nodes.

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
        #: What is known of each replica's placement on each node before its start, while the host has its devices.
        self.shares: list[list[dict[str, Any]]] = []
        #: Each node's ``address``, and the ``variables`` that lead to it, where there are several.
        self.network: Sequence[Mapping[str, Any]] = ()

    @abstractmethod
    async def fetch_model(self, machine: Any) -> str:
        """Return the model as a name on the Hub, or as a path on the machine."""

    async def lease(self, machines: Sequence[Any]) -> list[Any]:
        """Wait for the devices, and describe each replica's on each machine."""
        return await all_of(*(machine.call("lease") for machine in machines))

    async def survey(self, machine: Machine) -> Any:
        engine = self.deployment.engine
        demand = await off_loop(demand_of, self.deployment, self._replicas, self._granted)
        program = engine.launch(sample_placement(engine, self.installation.image)).program
        return await machine.call(
            "survey", demand=vars(demand), program=program, hint=engine.install_hint, exposed=engine.exposed
        )

    async def prepare(self, machines: Sequence[Machine]) -> None:
        """All that is slow or can fail comes before the lease, so that no device waits for it."""
        engine, image = self.deployment.engine, self.installation.image
        accelerator, *_ = found = [survey["accelerator"] for survey in await all_of(*map(self.survey, machines))]
        if len(set(found)) > 1:
            each = ", ".join(f"{one.name} has {kind.upper()}s" for one, kind in zip(machines, found, strict=True))
            raise InvalidJob(f"A replica's nodes must be alike, but {each}. See what nvidia-smi says on each.")
        await off_loop(self.deployment.prepare, accelerator)
        if self.installation.in_docker and not (image := image or engine.images.get(accelerator)):
            unseen = " If the machine has GPUs, let the task see them." if accelerator == "cpu" else ""
            raise InvalidJob(
                f"{engine.kind} has no official image for a {accelerator.upper()}. "
                f"Name one in Docker(image=...).{unseen}"
            )

        async def install(machine: Machine) -> Any:
            model = await self.fetch_model(machine)
            return await machine.call("prepare", image=image, model=model, further_models=engine.further_models())

        models = await all_of(*map(install, machines))
        common = {"revision": self.deployment.revision, "accelerator": accelerator, "image": image}
        self.shares = [
            [
                common | lease | {"model": model, "devices": tuple(lease["devices"])}
                for model, lease in zip(models, leases, strict=True)
            ]
            for leases in zip(*await self.lease(machines), strict=True)
        ]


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
