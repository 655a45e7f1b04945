"""The ``Process`` runtime: the engine as a child of its guardian."""

from __future__ import annotations

import os
import shutil
import sys
from pathlib import Path

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes import Process
from airflow_llm_provider.serving.guarded import Orders, without_airflow
from airflow_llm_provider.types import Launch


def orders(engine: Engine, runtime: Process, launch: Launch) -> Orders:
    merged = {**without_airflow(os.environ), "PYTHONUNBUFFERED": "1", **launch.env, **runtime.env}
    env = {name: value for name, value in merged.items() if value is not None}
    folder = Path(runtime.venv).expanduser().absolute() / "bin" if runtime.venv else Path(sys.executable).parent
    env["PATH"] = os.pathsep.join([str(folder), env.get("PATH", os.defpath)])
    if runtime.venv:
        if not folder.is_dir():
            raise InvalidJob(f"The venv {runtime.venv} is not on this worker. Create it, then: {engine.install_hint}")
        env["VIRTUAL_ENV"] = str(folder.parent)
    name, *rest = runtime.command or launch.program
    # A venv that lacks the engine must not quietly lend it from PATH.
    search = str(folder) if runtime.venv and not runtime.command else env["PATH"]
    program = shutil.which(name, path=search)
    if program is None:
        raise InvalidJob(
            f"The program {name!r} was not found in {folder}{'' if search == str(folder) else ' or on PATH'}. "
            f"Install it ({engine.install_hint}), or say where it is with runtime=Process(venv=...)."
        )
    return Orders([program, *rest, *launch.args], env)
