"""Runs shell scripts on the machine from which a site is used, and reaches ports from there."""

import os
import shlex
import subprocess
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from airflow_llm_provider.runtimes.far.site import Unreachable, directly
from airflow_llm_provider.runtimes.far.tls import Reader, Writer
from airflow_llm_provider.runtimes.local.guarded import without_airflow
from airflow_llm_provider.threads import off_loop

SCRIPT_SECONDS = 60


@dataclass(frozen=True)
class Outcome:
    status: int | None
    output: str
    errors: str

    @property
    def said(self) -> str:
        """Its last errors, on one line."""
        return " ".join(self.errors.strip().splitlines()[-3:]).rstrip(".") or f"status {self.status}"


class Shell:
    """This class itself stands for the worker. A script goes to standard input, since it may hold secrets."""

    #: What the log calls the machine, and a connection that goes by way of it.
    host, way = "this worker", "directly"

    async def run(self, script: str) -> Outcome:
        def run() -> Outcome:
            env = without_airflow(os.environ)
            done = subprocess.run(
                ["sh", "-s"], input=script, env=env, capture_output=True, errors="replace", timeout=SCRIPT_SECONDS
            )
            return Outcome(done.returncode, done.stdout, done.stderr)

        try:
            return await off_loop(run)
        except subprocess.TimeoutExpired:
            raise Unreachable(f"A command on this worker took over {SCRIPT_SECONDS} s.") from None

    def route(self, host: str, port: int) -> AbstractAsyncContextManager[tuple[Reader, Writer]]:
        return directly(host, port)

    async def close(self) -> None:
        """Close its connection, if it has one."""


def with_input(command: str, text: str, mark: str) -> str:
    """Return a script that runs the command with that text as its standard input."""
    assert f"\n{mark}\n" not in text
    return f"{command} <<'{mark}'\n{text.rstrip()}\n{mark}\n"


def python_script(program: str, venv: str | None, through: str = "") -> str:
    """Return a script that runs the program with the venv's Python, if it has one, or else with the machine's own.

    :param through: The words that come before Python's.
    """
    script = with_input(f"exec {through} python3 -I -S -", program, "END_OF_PYTHON")
    if not venv:
        return script
    folder = f'"$HOME"/{shlex.quote(venv[2:])}' if venv.startswith("~/") else shlex.quote(venv)
    return f'export PATH={folder}/bin:"$PATH"\n{script}'
