"""Replicas that run on another machine, under an agent."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any, Literal

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.base import Deployment, refuse_exposed
from airflow_llm_provider.runtimes.far.fleet import Fleet
from airflow_llm_provider.runtimes.far.group import introduce, lease_together
from airflow_llm_provider.runtimes.far.link import LinkClosed
from airflow_llm_provider.runtimes.far.model import FarModel
from airflow_llm_provider.runtimes.far.node import Node
from airflow_llm_provider.runtimes.far.place import Place
from airflow_llm_provider.runtimes.far.site import Site
from airflow_llm_provider.runtimes.host import Host
from airflow_llm_provider.runtimes.launched import LaunchedReplica, replica_names
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.threads import all_of, off_loop
from airflow_llm_provider.types import Accelerator

# An agent speaks every second.
_MISSING_SECONDS = 3


@contextlib.asynccontextmanager
async def far_replicas(
    deployment: Deployment, fleet: Fleet, granted: Accelerator | None = None
) -> AsyncIterator[Sequence[Replica]]:
    """Deal the replicas out to the fleet's hosts. A cluster gives each its own place, with ``granted`` accelerators."""
    kind, wanted = deployment.engine.kind, deployment.engine.replicas
    refuse_exposed(deployment.engine, fleet.installation.in_docker or fleet.installation.trusted_network)
    if granted or deployment.engine.nodes > 1:
        await off_loop(deployment.prepare, granted or "gpu")
    async with contextlib.AsyncExitStack() as held:
        await (model := FarModel(deployment)).check(held)
        await off_loop(fleet.sites[0].expect_model, deployment, model.size)
        await held.enter_async_context(fleet)
        if granted:
            names = replica_names(kind, int(wanted))
            hosts = [_FarHost(name, fleet, fleet.sites[0], model, 1, granted) for name in names]
        else:
            hosts = []
            for number, site in enumerate(fleet.sites):
                dealt = wanted if wanted == "auto" else len(range(number, wanted, len(fleet.sites)))
                hosts.append(_FarHost(kind, fleet, site, model, dealt))
        await all_of(*(host.count_replicas() for host in hosts))
        shares = [(host, share) for host in hosts for share in range(host.count)]
        yield [_FarReplica(name, *share) for name, share in zip(replica_names(kind, len(shares)), shares, strict=True)]


class _FarHost(Host):
    """One place after another on a site. Each is prepared once, for all the replicas that share it."""

    def __init__(
        self,
        name: str,
        fleet: Fleet,
        site: Site,
        model: FarModel,
        replicas: int | Literal["auto"],
        granted: Accelerator | None = None,
    ) -> None:
        super().__init__(model.deployment, fleet.installation, replicas, granted)
        self.tenancy = fleet.tenancy(name, site, sign=model.sign)
        self.tokenizer, self._fleet, self._model = model.tokenizer, fleet, model
        #: The devices of each node that are paid for from the moment that it is held.
        self.granted_devices = int(model.deployment.engine.tensor_parallel) if granted in ("gpu", "tpu") else 0
        self._preparing = asyncio.Lock()

    async def count_replicas(self) -> None:
        auto = self._replicas == "auto"
        self.count = int((await self.survey((await self.tenancy.place()).nodes[0]))["fit"] if auto else self._replicas)

    async def wait_for_share(self, place: Place, share: int) -> None:
        async with self._preparing:
            if not place.prepared:
                self.network = await introduce(place) if place.nodes[1:] else ()
                await self.prepare(place.nodes)
                place.prepared = True
        if share >= len(self.shares):  # With replicas="auto", other tasks had some of the devices.
            await place.nodes[0].call("idle")

    async def fetch_model(self, machine: Node) -> str:
        return await self._model.deliver(machine.link)

    async def lease(self, machines: Sequence[Node]) -> list[Any]:
        """Wait for the devices. While another host has some, there is no limit to that."""
        leasing, limit = asyncio.create_task(lease_together(machines)), self._fleet.pending_timeout
        try:
            while not (await asyncio.wait([leasing], timeout=limit))[0]:
                if not any(tenancy.is_prepared for tenancy in self._fleet.tenancies):
                    where = " or ".join(machine.name for machine in machines)
                    raise EngineError(
                        f"Other tasks held the devices on {where} for all of pending_timeout, {limit:g} s. "
                        "Run this one later, or raise the runtime's pending_timeout."
                    )
            return leasing.result()
        finally:
            leasing.cancel()


class _FarReplica(LaunchedReplica):
    """A replica whose place may be lost, and then replaced."""

    waits_for_a_place = True
    _host: _FarHost

    def __init__(self, name: str, host: _FarHost, share: int) -> None:
        super().__init__(name, host, share)
        self.place: Place | None = None
        self._getting_ready = asyncio.Lock()
        host.tenancy.on_holding.append(lambda nodes: self.count_devices(host.granted_devices * nodes))

    @property
    def preempted(self) -> bool:
        if not self.place:
            return False
        if self.place.ended:
            return self.place.ended.preempted
        # The head may fail for want of a node long before orphan_timeout says that the node is lost.
        return any(node.silence > _MISSING_SECONDS for node in self.place.nodes[1:])

    async def ready(self) -> None:
        async with self._getting_ready:
            while True:
                try:
                    await super().ready()
                except EngineError as error:
                    if self.preempted:
                        self._failed = None
                    elif isinstance(error, LinkClosed):
                        raise EngineError(f"{self.name} never started: {self._loss()}.") from None
                    else:
                        raise
                else:
                    assert self.place
                    return self.place.note_answer()

    async def machines(self) -> Sequence[Node]:
        self.place = None
        self.place = place = await self._host.tenancy.place()
        await self._host.wait_for_share(place, self.share)
        return place.nodes

    async def listening(self) -> bool:
        with contextlib.suppress(LinkClosed):
            return await super().listening()
        return False

    async def _wait_for_exit(self) -> str:
        assert self.place
        place = self.place
        with contextlib.suppress(LinkClosed):
            how = await super()._wait_for_exit()
            # An engine may have ended because another node was lost, which is not its fault.
            await all_of(*(node.call("ping") for node in place.nodes))
            # A cluster may signal all of a job's processes at once, and the agent's word of that must come first.
            await asyncio.sleep(0.1)
            if not place.ended:
                return how
        return f"lost its place: {self._loss()}"

    def _loss(self) -> str:
        assert self.place
        assert self.place.ended
        return f"{self.place.title} {self.place.ended.reason}"
