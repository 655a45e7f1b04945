"""Starts engines on the machine where this runs. A task calls it directly on the worker, and elsewhere by an agent."""

import asyncio
import contextlib
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.local.containers import Containers, container_name
from airflow_llm_provider.runtimes.local.devices import Demand, Lease, granted_lease, lease_devices, widest
from airflow_llm_provider.runtimes.local.guarded import GuardedProcess, new_folder
from airflow_llm_provider.runtimes.local.guardian import Identity
from airflow_llm_provider.runtimes.local.hardware import find_hardware
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.local.processes import Processes
from airflow_llm_provider.runtimes.local.state import is_free, reserve_ports
from airflow_llm_provider.runtimes.local.traces import Traces, is_frozen, processes_of, take_traces
from airflow_llm_provider.threads import off_loop

_LEAST_SHARED_MEMORY = 512 << 20


@dataclass
class _Engine:
    #: The ports that the task connects to. The second is where an engine may have its metrics.
    served: list[int]
    ports: contextlib.ExitStack
    process: GuardedProcess | None = None
    was_frozen: bool = False


class Launcher:
    """A task calls these methods in their order, with plain values. It names an engine by its scratch folder.

    :param machine: What messages call this machine.
    :param held: This keeps the devices until it is closed.
    :param output: This is given an engine's scratch folder and each line that the engine writes, in any thread.
    """

    def __init__(
        self, installation: Installation, machine: str, held: contextlib.AsyncExitStack, output: Callable[..., None]
    ) -> None:
        self._installation, self._machine, self._output = installation, machine, output
        self._starter = (
            Containers(installation, machine) if installation.in_docker else Processes(installation, machine)
        )
        self._engines: dict[str, _Engine] = {}
        self._leased, self._leasing = contextlib.AsyncExitStack(), asyncio.Lock()
        self._leases: Sequence[Lease] = ()
        held.push_async_callback(self.release)

    async def hash_files(self, paths: list[str]) -> dict[str, dict[str, str] | None]:
        return {path: await off_loop(self._starter.hash_files, path) for path in paths}

    async def survey(self, demand: dict[str, Any], program: list[str], hint: str, exposed: bool) -> dict[str, Any]:
        """Refuse a machine that can't run the engine, and say what it has and how many replicas fit on it."""
        self._demand = wanted = Demand(**demand)
        self._hardware = hardware = await off_loop(find_hardware, wanted.accelerators, self._installation.env)
        width = widest(wanted, hardware, self._machine)
        if (free := self._starter.shared_memory()) < _LEAST_SHARED_MEMORY and width > 1:
            raise InvalidJob(
                f"Tensor parallelism needs at least {_LEAST_SHARED_MEMORY >> 20} MiB free in /dev/shm, and "
                f"{wanted.kind} would have {free / 2**20:.0f}. Raise shm_size, of the Docker runtime or the worker's "
                "own container. In Kubernetes, mount an emptyDir with medium: Memory there."
            )
        await off_loop(self._starter.check, program, hint, exposed)
        self._accelerator = wanted.granted or hardware.accelerator
        return {"accelerator": self._accelerator, "fit": len(hardware.groups(hardware.devices, width)) or 1}

    async def prepare(self, image: str | None, model: str, further_models: list[str]) -> str:
        """Do what is slow and needs no device, and return the model's name as the engine is to be given it."""
        if model.startswith(("~", ".")):
            model = os.path.abspath(os.path.expanduser(model))  # noqa: ASYNC240
        await off_loop(self._starter.prepare, image, [model, *further_models], self._accelerator)
        return model

    async def lease(self) -> list[dict[str, Any]]:
        """Wait for the devices of all the replicas, and describe each replica's."""
        async with self._leasing:  # A task that gave up waiting may ask again, and must not wait for its own lease.
            self._leases = self._leases or (
                [granted_lease(self._demand)]
                if self._demand.granted
                else await self._leased.enter_async_context(lease_devices(self._demand, self._hardware))
            )
        return [
            {"devices": self._starter.device_numbers(lease), "tensor_parallel": lease.tensor_parallel}
            for lease in self._leases
        ]

    async def release(self) -> None:
        """Give the devices back. ``lease`` may be called again."""
        self._leases = ()
        await self._leased.aclose()

    async def reserve(self, ports: int, fixed_port: int | None) -> dict[str, Any]:
        """Choose an engine's ports and folder."""
        with contextlib.ExitStack() as held:
            first = held.enter_context(reserve_ports(ports))
            if not is_free(port := fixed_port or first):
                raise EngineError(f"The engine can only listen on port {port}, which is taken. Stop what holds it.")
            self._engines[scratch := str(new_folder())] = _Engine([port, first + 1][:ports], held.pop_all())
        return {"scratch": scratch, "host": self._starter.host, "port": port, "spare_port": first + 1}

    async def start(
        self, scratch: str, lease: int, program: list[str], args: list[str], env: dict[str, str | None]
    ) -> Sequence[str]:
        """Start an engine under a guardian, and return its command for the log."""
        engine, leased = self._engines[scratch], self._leases[lease]
        env = {"PYTHONUNBUFFERED": "1", **env, **self._installation.env, **leased.variables}
        command = self._starter.command(program, args, env, leased, scratch, engine.served)
        leased.sign(Path(scratch).with_suffix(".record"))
        drain = partial(self._drain, scratch, command.env.get("HF_TOKEN"))
        engine.process = GuardedProcess(command, Path(scratch), [lock.fd for lock in leased.locks], drain)
        return command.shown or command.command

    async def listening(self, scratch: str) -> bool:
        engine = self._engines[scratch]
        assert engine.process
        return await off_loop(self._starter.listens, engine.process.pid, scratch, engine.served[0])

    async def traces(self, lease: int, scratch: str | None = None) -> Traces:
        """Say what an engine holds. Without one, say how its devices are before it starts."""
        processes, container = set[Identity](), None
        if scratch and (process := self._engines[scratch].process):
            processes = await off_loop(processes_of, process.pid, Path(scratch))
            container = container_name(scratch) if self._installation.in_docker else None
        return await off_loop(take_traces, self._leases[lease], processes, container)

    async def exited(self, scratch: str) -> str:
        """Wait until nothing of the engine is left, and say how it ended."""
        engine = self._engines[scratch]
        how = await engine.process.exited() if engine.process else "was never started"
        engine.ports.close()
        return "had a process that was frozen, or stuck in the kernel or a driver" if engine.was_frozen else how

    def stop(self, scratch: str) -> None:
        engine = self._engines[scratch]
        if engine.process and engine.process.running and not engine.process.stopping:
            # When a group hangs, this may be the only sign of which node is the cause.
            engine.was_frozen = self._installation.has_peers and is_frozen(engine.process.pid)
        if engine.process:
            engine.process.terminate()

    async def close(self) -> None:
        for scratch in self._engines:
            self.stop(scratch)
        await asyncio.gather(*map(self.exited, self._engines))

    def _drain(self, scratch: str, token: str | None, output: IO[str]) -> None:
        """The Hub's token may be this machine's own, which the task couldn't hide."""
        with output:
            while line := output.readline(1 << 20):
                self._output(scratch=scratch, line=line.replace(token, "***") if token else line)
