"""Replicas that a launcher starts, on the worker or on any other machine."""

import asyncio
import contextlib
import dataclasses
import logging
import secrets
import shlex
from abc import abstractmethod
from collections.abc import Sequence

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.redaction import has_secret_name
from airflow_llm_provider.runtimes.engine_log import EngineLog
from airflow_llm_provider.runtimes.host import Host, Machine
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.local.state import HOST
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.threads import all_of
from airflow_llm_provider.types import Endpoint, Peers, Placement

log = logging.getLogger(__name__)

_OUT_OF_REACH = "went out of reach"
#: How an engine ends when it is told to.
_STOPPED = "exited with status 0"


def _secrets(installation: Installation) -> list[str]:
    """A short value, such as that of MAX_TOKENS, is no secret."""
    return [value for name, value in installation.env.items() if has_secret_name(name) and len(value) >= 12]


def replica_names(kind: str, count: int) -> Sequence[str]:
    return [f"{kind} {number}" if count > 1 else kind for number in range(1, count + 1)]


@dataclasses.dataclass
class Started:
    """A replica's engine on one machine."""

    machine: Machine
    scratch: str
    log: EngineLog
    #: This ends once nothing of it is left, and says how it ended.
    exit: asyncio.Task[str]


class LaunchedReplica(Replica):
    """An engine that crashes is restarted on its machines, which keep their devices and their copies of the model.

    With several nodes, all are stopped when one ends, since the others would stay up and answer nothing.

    :param share: Which of the host's replicas it is.
    """

    def __init__(self, name: str, host: Host, share: int) -> None:
        super().__init__(name, host.deployment.engine)
        self._host, self.share = host, share
        #: What it started last, the head first.
        self.started: list[Started] = []
        self._exit: asyncio.Task[str] | None = None
        self._first_to_end: int | None = None
        self._stopping = False
        self._forwarded = contextlib.ExitStack()
        self._count_share()

    @abstractmethod
    async def machines(self) -> Sequence[Machine]:
        """Return the machine of each node, once all are prepared and have this replica's devices."""

    async def ready(self) -> None:
        if self.started and (not self._client or (self._exit and self._exit.done())):
            await self.stop()
        await super().ready()

    async def start(self) -> Endpoint:
        engine, host = self._host.deployment.engine, self._host
        self.started, self._exit, self._first_to_end = [], None, None
        machines = await self.machines()
        self._count_share()
        placements = await self._place_on(machines)
        for machine, placement in zip(machines, placements, strict=True):
            await self._launch(machine, placement)
        self._stopping = False
        self._exit = asyncio.create_task(self._wait_for_exit())
        head = placements[0]
        port, spare_port = [await machines[0].forward(it, self._forwarded) for it in (head.port, head.spare_port)]
        return dataclasses.replace(
            host.deployment.endpoint(f"http://{HOST}:{port}", host.tokenizer),
            api_key=head.api_key if engine.takes_api_key else None,
            launched=True,
            accelerator=head.accelerator,
            spare_url=f"http://{HOST}:{spare_port}",
        )

    async def listening(self) -> bool:
        return bool(await self.started[0].machine.call("listening", scratch=self.started[0].scratch))

    async def exited(self) -> str:
        assert self._exit
        return await asyncio.shield(self._exit)

    def terminate(self) -> None:
        self._stopping = True
        for one in self.started:
            one.log.muted = True
            one.machine.stop(one.scratch)

    async def wait_until_gone(self) -> None:
        if self.started:
            await asyncio.wait([*(one.exit for one in self.started), *filter(None, [self._exit])])
        self._forwarded.close()

    def log_tail(self) -> str:
        if len(self.started) < 2:
            return "".join(one.log.tail() for one in self.started)
        ends = [one.exit.result() if one.exit.done() else _STOPPED for one in self.started]
        # A node that has failed may be reported after one that merely followed it.
        failed = [rank for rank, how in enumerate(ends) if how not in (_STOPPED, _OUT_OF_REACH)]
        if self._first_to_end is not None and ends[self._first_to_end] == _STOPPED:
            failed.append(self._first_to_end)
        told = {rank: ends[rank] for rank in failed} or dict.fromkeys(range(len(ends)), "showed no fault of its own")
        return "\n".join(
            f"Its {self._node(rank)}, {how}. {self.started[rank].log.tail()}" for rank, how in told.items()
        )

    async def _place_on(self, machines: Sequence[Machine]) -> list[Placement]:
        engine, network, api_key = self._host.deployment.engine, self._host.network, secrets.token_hex(24)
        # The last port is where the nodes meet.
        ports = 1 + engine.spare_ports + bool(network)
        spots = await all_of(*(one.call("reserve", ports=ports, fixed_port=engine.fixed_port()) for one in machines))
        placements = []
        for rank, (share, spot) in enumerate(zip(self._host.shares[self.share], spots, strict=True)):
            peers = None
            if network:
                head = {"head_address": network[0]["address"], "head_port": spots[0]["port"] + ports - 1}
                peers = Peers(rank=rank, address=network[rank]["address"], variables=network[rank]["variables"], **head)
            placements.append(Placement(**share, **spot, api_key=api_key, peers=peers))
        return placements

    async def _launch(self, machine: Machine, placement: Placement) -> None:
        host, scratch = self._host, placement.scratch
        name = f"{self.name}, node {placement.peers.rank + 1}" if placement.peers else self.name
        machine.logs[scratch] = EngineLog(name, [placement.api_key, *_secrets(host.installation)])
        launch = vars(host.deployment.launch(placement))
        command = await machine.call("start", scratch=scratch, lease=self.share, **launch)
        log.info("Starting %s: %s", name, shlex.join(command))
        self.started.append(
            Started(machine, scratch, machine.logs[scratch], asyncio.create_task(_end(machine, scratch)))
        )

    async def _wait_for_exit(self) -> str:
        done, _ = await asyncio.wait([one.exit for one in self.started], return_when=asyncio.FIRST_COMPLETED)
        rank, first = next((rank, one) for rank, one in enumerate(self.started) if one.exit in done)
        if len(self.started) == 1 or self._stopping:
            return first.exit.result()
        self._first_to_end = rank
        self.terminate()
        return f"lost its {self._node(rank)}"

    def _node(self, rank: int) -> str:
        return f"node {rank + 1} of {len(self.started)}, on {self.started[rank].machine.name}"

    def _count_share(self) -> None:
        shares = self._host.shares[self.share] if self._host.shares else ()
        self.count_devices(sum(len(share["devices"]) for share in shares))


async def _end(machine: Machine, scratch: str) -> str:
    try:
        return str(await machine.call("exited", scratch=scratch))
    except EngineError:
        return _OUT_OF_REACH
