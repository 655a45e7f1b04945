"""Which accelerators each replica gets. No two tasks on a worker ever hold the same one."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.local.guarded import sweep
from airflow_llm_provider.runtimes.local.hardware import Device, Group, Hardware
from airflow_llm_provider.runtimes.local.state import Lock
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Accelerator

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Demand:
    """The devices that an engine wants of one machine."""

    kind: str
    accelerators: Sequence[str]
    tensor_parallel: int | Literal["auto"]
    #: The numbers of devices that a replica may get, the best first.
    widths: Sequence[int]
    replicas: int | Literal["auto"]
    #: Seconds to wait for an abandoned engine to be removed.
    patience: float
    #: The kind of accelerator, where a cluster has chosen the devices already.
    granted: Accelerator | None = None


@dataclass(frozen=True)
class Lease:
    """One replica's devices."""

    accelerator: Accelerator
    tensor_parallel: int
    devices: Group = ()
    #: The environment that keeps a process to them.
    variables: Mapping[str, str | None] = field(default_factory=dict)
    locks: Sequence[Lock] = ()

    @property
    def numbers(self) -> tuple[int, ...]:
        return tuple(device.number for device in self.devices)

    def sign(self, record: Path | None = None) -> None:
        """Tell other tasks who has the devices. They stay taken while the record of its engine exists."""
        for lock in self.locks:
            lock.write(f"{this_task()}\n{record or ''}")


def this_task() -> str:
    dag, task = os.environ.get("AIRFLOW_CTX_DAG_ID"), os.environ.get("AIRFLOW_CTX_TASK_ID")
    return f"Dag {dag}, task {task}, pid {os.getpid()}" if dag else f"pid {os.getpid()}"


def widest(demand: Demand, hardware: Hardware, machine: str) -> int:
    """Return the most devices that a replica may get, or refuse what the machine couldn't give even when idle."""
    if not hardware.devices:
        return _number(demand.tensor_parallel)
    if groups := _divide(demand, hardware, hardware.devices):
        return len(groups[0])
    raise InvalidJob(
        f"tensor_parallel={demand.tensor_parallel} with replicas={demand.replicas} needs "
        f"{_number(demand.tensor_parallel) * _number(demand.replicas)} {hardware.accelerator.upper()}s, and can't be "
        f"fitted on the {len(hardware.devices)} that this task has on {machine}. {hardware.limits} "
        "Lower those options, or use another machine."
    )


def granted_lease(demand: Demand) -> Lease:
    """Describe the devices that a cluster has chosen. Slurm may show a job all the node's GPUs, and name its own."""
    assert demand.granted
    count = demand.widths[0]
    named = [int(entry) for entry in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if entry.isdecimal()]
    numbers = () if demand.granted == "cpu" else named if len(named) == count else range(count)
    return Lease(demand.granted, count, tuple(Device(number, "") for number in numbers))


@contextlib.asynccontextmanager
async def lease_devices(demand: Demand, hardware: Hardware) -> AsyncIterator[list[Lease]]:
    """Take a lease for each replica. A task holds none while it waits, so that two tasks can't block each other."""
    if not hardware.devices:
        await off_loop(sweep)
        level = logging.INFO if "cpu" in demand.accelerators and demand.widths[-1] == 1 else logging.WARNING
        wanted = " or ".join(sorted(kind.upper() for kind in demand.accelerators if kind != "cpu"))
        made_for = "" if "cpu" in demand.accelerators else ", which it isn't made for"
        log.log(level, "This task has no %s, so %s starts on the CPU%s.", wanted, demand.kind, made_for)
        yield [Lease("cpu", _number(demand.tensor_parallel))] * _number(demand.replicas)
        return
    with contextlib.ExitStack() as held:
        yield await _Waiter(demand, hardware, held).wait()


class _Waiter:
    def __init__(self, demand: Demand, hardware: Hardware, held: contextlib.ExitStack) -> None:
        self._demand, self._hardware, self._held = demand, hardware, held
        self._kind = hardware.accelerator.upper()
        self._holders: dict[str, list[int]] = {}
        self._abandoned: dict[str, float] = {}

    async def wait(self) -> list[Lease]:
        said, said_at = "", 0.0
        while True:
            await off_loop(sweep)
            # One task looks at a time, or each would take the other's look for a lease.
            with Lock("devices") as turn:
                looked = turn.take()
                if looked and (leases := self._take()):
                    return leases
            who = "; ".join(f"{self._named(numbers)}: {holder}" for holder, numbers in self._holders.items())
            if who and (who != said or time.monotonic() - said_at > 300):
                log.info("Waiting for %ss, which other tasks hold. %s.", self._kind, who)
                said, said_at = who, time.monotonic()
            await asyncio.sleep(0.5 if looked else 0.02)

    def _take(self) -> list[Lease]:
        self._holders, abandoned = {}, {}
        with contextlib.ExitStack() as looking:
            free: dict[Device, Lock] = {}
            for device in self._hardware.devices:
                lock = looking.enter_context(Lock(device.uuid))
                taken = lock.take()
                holder, _, record = lock.read().partition("\n")
                if taken and not os.path.exists(record):
                    free[device] = lock
                    continue
                if taken:
                    holder += ", which has ended, but whose engine is not yet removed"
                    abandoned[record] = self._abandoned.get(record, time.monotonic())
                self._holders.setdefault(holder, []).append(device.number)
            groups = _divide(self._demand, self._hardware, list(free))
            leases = [self._lease(group, free) for group in groups]
        if groups and self._demand.tensor_parallel == "auto" and (idle := len(free) - sum(map(len, groups))):
            log.warning(
                "%d free %s(s) stay unused, since a replica of this model can't be split over more than %d of them. "
                'To use more, give tensor_parallel a number, with replicas="auto".',
                idle,
                self._kind,
                len(groups[0]),
            )
        self._abandoned = abandoned
        for record, since in () if leases else abandoned.items():
            if time.monotonic() - since > self._demand.patience:
                raise EngineError(
                    f"An earlier task's container may still be on a {self._kind}, and can't be removed. "
                    f"See that the Docker daemon runs. If that container is gone for good, delete {record}."
                )
        return leases

    def _lease(self, group: Group, free: Mapping[Device, Lock]) -> Lease:
        locks = [self._held.enter_context(free[device].hand_over()) for device in group]
        lease = Lease(self._hardware.accelerator, len(group), group, self._hardware.variables(group), locks)
        lease.sign()
        log.info("Leased %s.", self._named(lease.numbers))
        return lease

    def _named(self, numbers: Sequence[int]) -> str:
        return f"{self._kind} {', '.join(map(str, numbers))}"


def _divide(demand: Demand, hardware: Hardware, free: Sequence[Device]) -> list[Group]:
    """Return a group of devices for each replica, or no groups if they don't all fit."""
    for size in demand.widths:
        groups = hardware.groups(free, size)
        if len(groups) >= _number(demand.replicas):
            return groups if demand.replicas == "auto" else groups[: demand.replicas]
    return []


def _number(option: int | str) -> int:
    """Return the least that the option asks for."""
    return option if isinstance(option, int) else 1
