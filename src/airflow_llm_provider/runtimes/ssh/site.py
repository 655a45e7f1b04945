"""A host whose one place is an agent that is started through SSH."""

import functools

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.far.program import TOO_OLD, TRY_AGAIN
from airflow_llm_provider.runtimes.far.shell import Shell, python_script
from airflow_llm_provider.runtimes.far.site import Ended, NoPython, Running, Site
from airflow_llm_provider.runtimes.local.state import HOST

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


class Box(Site):
    noun = "agent"
    is_host = True

    def __init__(self, shell: Shell, venv: str | None) -> None:
        self.shell, self._venv = shell, venv
        self._ports: dict[str, int] = {}

    async def submit(self, name: str, program: str, port: int) -> str:
        self._ports[name], host = port, self.shell.host
        started = await self.shell.run(python_script(program, self._venv))
        if started.status in (126, 127, TOO_OLD):
            raise NoPython(
                f"The provider needs Python 3.10 or later on {host}, in the runtime's venv or on PATH: {started.said}."
            )
        if started.status not in (0, TRY_AGAIN):
            raise EngineError(f"The provider's agent can't start on {host}: {started.said}.")
        return f"the agent {name} on {host}"

    async def status(self, name: str) -> Running | Ended:
        if (await self.shell.run(_LIVES.format(folder=f"{self.folder}/{name}"))).status:
            return Ended("is gone, as after a restart of that host", preempted=True)
        return Running(
            f"on {self.shell.host}", {"through SSH": functools.partial(self.shell.route, HOST, self._ports[name])}
        )

    async def remove(self, name: str) -> None:
        if (await self.shell.run(_REMOVE.format(folder=f"{self.folder}/{name}"))).status:
            raise EngineError(f"It is still stopping on {self.shell.host}.")

    async def close(self) -> None:
        await self.shell.close()
