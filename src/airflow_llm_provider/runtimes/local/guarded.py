"""Starts a guardian from the task, and talks to it."""

import asyncio
import contextlib
import json
import logging
import os
import secrets
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from airflow_llm_provider.runtimes.local import guardian
from airflow_llm_provider.runtimes.local.state import private_folder
from airflow_llm_provider.threads import in_thread

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Command:
    """What a guardian starts, and what it runs once that has ended."""

    command: Sequence[str]
    env: Mapping[str, str] = field(repr=False)
    cleanup: Sequence[Sequence[str]] = ()
    #: For the log, where the command itself says little.
    shown: Sequence[str] = ()


def new_folder() -> Path:
    """Choose a name for an engine's scratch folder, which its guardian makes and removes."""
    return private_folder() / secrets.token_hex(6)


def sweep() -> None:
    if count := guardian.sweep(private_folder()):
        log.warning("Cleaned up after %d engine(s) whose guardian had been killed.", count)


def without_airflow(env: Mapping[str, str]) -> dict[str, str]:
    """Return the environment without Airflow's settings, Connections, Variables and keys."""
    return {name: value for name, value in env.items() if not name.startswith(("AIRFLOW", "_AIRFLOW", "CELERY_"))}


class GuardedProcess:
    """An engine that runs under a guardian."""

    def __init__(self, command: Command, folder: Path, locks: Sequence[int], drain: Callable[[IO[str]], None]) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", guardian.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=without_airflow(os.environ),
            pass_fds=locks,
            start_new_session=True,
            errors="replace",
        )
        assert self._process.stdout
        self.pid = self._process.pid
        self._drained = in_thread(drain, self._process.stdout)
        self._ended = in_thread(self._wait)
        # Through the pipe, because the environment holds keys and a command line is public.
        self._tell(json.dumps({**vars(command), "task": os.getpid(), "folder": str(folder), "locks": list(locks)}))

    @property
    def running(self) -> bool:
        return self._process.returncode is None

    @property
    def stopping(self) -> bool:
        return bool(self._process.stdin and self._process.stdin.closed)

    async def exited(self) -> str:
        """Wait until nothing of the engine is left, and say how it ended."""
        status = await asyncio.shield(asyncio.wrap_future(self._ended))
        if status < 0:
            return "lost its guardian"
        if status - 128 == signal.SIGKILL:
            return "was killed by SIGKILL, which is often the kernel's answer to a lack of memory"
        if status - 128 in signal.valid_signals():
            return f"was killed by signal {status - 128} ({signal.strsignal(status - 128)})"
        return f"exited with status {status}"

    def terminate(self) -> None:
        """Tell the guardian to end the engine. ``exited`` waits for that."""
        assert self._process.stdin
        self._tell("stop")
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()

    def _tell(self, line: str) -> None:
        with contextlib.suppress(BrokenPipeError, ValueError):  # It has ended, or was told already.
            print(line, file=self._process.stdin, flush=True)

    def _wait(self) -> int:
        status = self._process.wait()
        if status < 0:
            sweep()
        wait([self._drained], timeout=1)
        return status
