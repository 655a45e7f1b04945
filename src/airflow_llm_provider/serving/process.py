"""The ``Process`` runtime: the engine as a child of its guardian."""

from __future__ import annotations

import math
import os
import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models.cache import cache_root
from airflow_llm_provider.runtimes import Process
from airflow_llm_provider.serving import ports
from airflow_llm_provider.serving.devices import Lease
from airflow_llm_provider.serving.dry_run import sample_site
from airflow_llm_provider.serving.guarded import Orders, without_airflow
from airflow_llm_provider.serving.launcher import xla_cache
from airflow_llm_provider.types import Accelerator, Launch, Login, Site


class ProcessLauncher:
    """Implements ``Launcher``."""

    host = ports.HOST

    def __init__(self, engine: Engine, logins: Mapping[str, Login], accelerator: Accelerator) -> None:
        assert isinstance(engine.runtime, Process)
        self._engine, self._runtime = engine, engine.runtime
        self._defaults = xla_cache(cache_root() / "compiled") if accelerator == "tpu" else {}
        self.shared_memory = shutil.disk_usage("/dev/shm").free if os.path.isdir("/dev/shm") else math.inf
        self._orders(engine.launch(sample_site(engine)), {})  # Names a missing venv or program now.

    def prepare(self, model: str) -> None:
        pass

    def numbers(self, lease: Lease) -> tuple[int, ...]:
        return lease.numbers

    def orders(self, site: Site, launch: Launch, lease: Lease) -> Orders:
        return self._orders(launch, lease.variables)

    def listens(self, guardian: int, site: Site) -> bool:
        return ports.listens(guardian, site.port)

    def _orders(self, launch: Launch, devices: Mapping[str, str]) -> Orders:
        runtime, hint = self._runtime, self._engine.install_hint
        inherited = {**self._defaults, **without_airflow(os.environ), "PYTHONUNBUFFERED": "1"}
        merged = {**inherited, **launch.env, **runtime.env, **devices}
        env = {name: value for name, value in merged.items() if value is not None}
        folder = Path(runtime.venv).expanduser().absolute() / "bin" if runtime.venv else Path(sys.executable).parent
        env["PATH"] = os.pathsep.join([str(folder), env.get("PATH", os.defpath)])
        if runtime.venv:
            if not folder.is_dir():
                raise InvalidJob(f"The venv {runtime.venv} is not on this worker. Create it, then: {hint}")
            env["VIRTUAL_ENV"] = str(folder.parent)
        name, *rest = runtime.command or launch.program
        # A venv that lacks the engine must not quietly lend it from PATH.
        search = str(folder) if runtime.venv and not runtime.command else env["PATH"]
        program = shutil.which(name, path=search)
        if program is None:
            raise InvalidJob(
                f"The program {name!r} was not found in {folder}{'' if search == str(folder) else ' or on PATH'}. "
                f"Install it ({hint}), or say where it is with runtime=Process(venv=...)."
            )
        return Orders([program, *rest, *launch.args], env)
