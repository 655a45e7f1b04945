"""A host, or one for each node, whose one place is an agent on each that is started through SSH."""

import asyncio
import functools
import re
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.far.program import RANK, TOO_OLD, TRY_AGAIN
from airflow_llm_provider.runtimes.far.shell import Shell, python_script
from airflow_llm_provider.runtimes.far.site import Ended, NoPython, Running, Site, Whereabouts
from airflow_llm_provider.runtimes.local.state import HOST

T = TypeVar("T")

_LIVES = 'kill -0 "$(cat {folder}/pid)"'
# It is asked to stop by a file, and never by a signal, which could hit whoever has inherited its process id.
_REMOVE = f"""
touch {{folder}}/stop || exit 0
for _ in $(seq 100); do
    {_LIVES} || exec rm -rf {{folder}}
    sleep 0.1
done
exit 1
"""


class Boxes(Site):
    noun = "agent"
    is_host = True

    def __init__(self, shells: Sequence[Shell], venv: str | None) -> None:
        self._shells, self._venv, self.nodes = shells, venv, len(shells)
        self._running: dict[str, Running] = {}

    async def submit(self, name: str, program: str, port: int) -> str:
        async def start(rank: int, shell: Shell) -> Whereabouts:
            script = f'echo "\nconnection $SSH_CONNECTION"\nexport {RANK}={rank}\n{python_script(program, self._venv)}'
            if (started := await shell.run(script)).status in (126, 127, TOO_OLD):
                raise NoPython(
                    f"The provider needs Python 3.10 or later on {shell.host}, in the runtime's venv or on PATH: "
                    f"{started.said}."
                )
            if started.status not in (0, TRY_AGAIN):
                raise EngineError(f"The provider's agent can't start on {shell.host}: {started.said}.")
            # The Connection's host may be an alias or a public address. This is where the sshd itself was reached.
            own = re.search(r"^connection \S+ \S+ (\S+)", started.output, re.MULTILINE)
            routes = {"through SSH": functools.partial(shell.route, HOST, port + rank)}
            return Whereabouts(shell.host, own[1] if own else shell.host.rsplit(":", 1)[0], routes)

        try:
            self._running[name] = Running(dict(enumerate(await self._on_each(start))))
        except EngineError:
            if self.nodes > 1:
                await asyncio.gather(self.remove(name), return_exceptions=True)
            raise
        return f"the agent {name} on {' and '.join(shell.host for shell in self._shells)}"

    async def status(self, name: str) -> Running | Ended:
        if not all(await self._succeeds(_LIVES, name)):
            return Ended("is gone, as after a restart of that host", preempted=True)
        return self._running[name]

    async def remove(self, name: str) -> None:
        for shell, removed in zip(self._shells, await self._succeeds(_REMOVE, name), strict=True):
            if not removed:
                raise EngineError(f"It is still stopping on {shell.host}.")

    async def remains(self, name: str) -> bool:
        return any(await self._succeeds("test -e {folder}", name))

    async def close(self) -> None:
        await self._on_each(lambda _, shell: shell.close())

    async def _succeeds(self, script: str, name: str) -> list[bool]:
        def folder(rank: int) -> str:
            return f"{self.folder}/{name}-{rank}" if rank else f"{self.folder}/{name}"

        outcomes = await self._on_each(lambda rank, shell: shell.run(script.format(folder=folder(rank))))
        return [not outcome.status for outcome in outcomes]

    async def _on_each(self, work: Callable[[int, Shell], Awaitable[T]]) -> list[T]:
        """A host that fails doesn't keep the work from being finished on the others."""
        tasks = [asyncio.ensure_future(work(rank, shell)) for rank, shell in enumerate(self._shells)]
        await asyncio.gather(*tasks, return_exceptions=True)
        return [task.result() for task in tasks]
