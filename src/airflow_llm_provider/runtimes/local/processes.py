"""Runs an engine as a process of its machine."""

import contextlib
import math
import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models.cache import cache_root
from airflow_llm_provider.models.hashing import hash_files
from airflow_llm_provider.runtimes.local.devices import Lease
from airflow_llm_provider.runtimes.local.guarded import Command, without_airflow
from airflow_llm_provider.runtimes.local.guardian import family, marked
from airflow_llm_provider.runtimes.local.hardware import xla_cache
from airflow_llm_provider.runtimes.local.installation import CLOSE_IT, ENTRY_POINTS, Installation
from airflow_llm_provider.runtimes.local.state import HOST, accepts

_LISTENING = "0A"
# 127.0.0.0/8 by itself or within IPv6, and ::1. Linux writes the bytes of each word in reverse.
_LOOPBACK = re.compile("(0{16}FFFF0000)?.{6}7F|0{24}01000000")


class Processes:
    """:param machine: What messages call this machine."""

    #: The address that the engine binds.
    host = HOST

    def __init__(self, installation: Installation, machine: str) -> None:
        self._installation, self._machine = installation, machine
        self._venv = Path(installation.venv).expanduser().absolute() if installation.venv else None
        first = str(self._venv / "bin") if self._venv else installation.programs
        self._path = os.pathsep.join([*filter(None, [first]), *os.get_exec_path({**os.environ, **installation.env})])

    def hash_files(self, path: str) -> dict[str, str] | None:
        return hash_files(path)

    def shared_memory(self) -> float:
        return shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else math.inf

    def check(self, program: Sequence[str], hint: str = "", exposed: bool = False) -> list[str]:
        """Return the words that run the engine's program, or refuse a machine that lacks it."""
        command = self._installation.command
        if self._venv and not (self._venv / "bin").is_dir():
            raise InvalidJob(f"The venv {self._venv} is not on {self._machine}. Create it there, then: {hint}")
        name, *rest = command or program
        # A venv that lacks the engine must not quietly lend it from PATH.
        search = str(self._venv / "bin") if self._venv and not command else self._path
        entry_point = None if command or self._venv else shutil.which(ENTRY_POINTS.get(name, ""))
        if found := entry_point or shutil.which(name, path=search):
            return [found, *rest]
        raise InvalidJob(
            f"The program {name!r} was not found on {self._machine}, in {search}. Install it there ({hint}), or say "
            "where it is with the runtime's venv, image or command."
        )

    def prepare(self, image: str | None, paths: Sequence[str], accelerator: str) -> None:
        self._defaults = xla_cache(cache_root() / "compiled") if accelerator == "tpu" else {}

    def device_numbers(self, lease: Lease) -> tuple[int, ...]:
        """Return the numbers under which the engine will know its devices."""
        return lease.numbers

    def command(
        self,
        program: Sequence[str],
        args: Sequence[str],
        env: Mapping[str, str | None],
        lease: Lease,
        scratch: str,
        ports: Sequence[int],
    ) -> Command:
        venv = {"VIRTUAL_ENV": str(self._venv)} if self._venv else {}
        whole = {**self._defaults, **without_airflow(os.environ), **env, **venv, "PATH": self._path}
        return Command([*self.check(program), *args], {name: it for name, it in whole.items() if it is not None})

    def listens(self, guardian: int, scratch: str, port: int) -> bool:
        """Say whether this engine, and no other server, has the port open."""
        if not os.path.exists("/proc/net/tcp"):
            return accepts(port)
        addresses = _addresses(port, guardian, Path(scratch))
        if not (self._installation.trusted_network or all(map(_LOOPBACK.fullmatch, addresses))):
            raise InvalidJob(f"The engine was told to listen on {HOST}, and listens to other machines too. {CLOSE_IT}")
        return bool(addresses)


def _addresses(port: int, guardian: int, scratch: Path) -> list[str]:
    """List the addresses on which the engine's processes listen at this port, as Linux writes them."""
    listening = {}
    for table in filter(Path.exists, (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))):
        for _, local, _, state, *rest in map(str.split, table.read_text().splitlines()[1:]):
            if state == _LISTENING and local.endswith(f":{port:04X}"):
                listening[f"socket:[{rest[5]}]"] = local.partition(":")[0]
    held = set()
    # A command such as srun starts the engine outside the guardian's family.
    for pid, _ in family(marked(scratch), guardian) if listening else ():
        with contextlib.suppress(OSError):
            for name in os.listdir(f"/proc/{pid}/fd"):
                with contextlib.suppress(FileNotFoundError):
                    held.add(os.readlink(f"/proc/{pid}/fd/{name}"))
    return [address for socket, address in listening.items() if socket in held]
