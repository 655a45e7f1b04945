"""The ``Process`` runtime, which runs the engine as a child of its guardian."""

import sys
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import ClassVar

from airflow_llm_provider.runtimes.base import (
    WORKER,
    Deployment,
    Runtime,
    describe_command,
    refuse_exposed,
    sample_placement,
)
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.replica import Replica


@dataclass(kw_only=True)
class Process(Runtime):
    """Run the engine as a child process on the worker.

    :param venv: The virtual environment that holds the engine. By default Airflow's own, and then PATH.
    :param command: Replaces the program's name. The engine's own arguments follow it.
    :param env: Further environment variables.
    :param trusted_network: Allows an engine that listens on every interface without a key.
    """

    kind: ClassVar[str] = "process"
    shares_files: ClassVar[bool] = True

    venv: str | Path | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    trusted_network: bool = False

    def installation(self, deployment: Deployment) -> Installation:
        venv = str(self.venv) if self.venv else None
        return Installation(venv=venv, command=self.command, env=self.env, trusted_network=self.trusted_network)

    def replicas(self, deployment: Deployment) -> AbstractAsyncContextManager[Sequence[Replica]]:
        from airflow_llm_provider.runtimes.worker import worker_replicas

        refuse_exposed(deployment.engine, self.trusted_network)
        return worker_replicas(
            deployment, replace(self.installation(deployment), programs=str(Path(sys.executable).parent))
        )

    def describe(self, deployment: Deployment) -> str:
        from airflow_llm_provider.runtimes.local.processes import Processes

        engine, processes = deployment.engine, Processes(self.installation(deployment), WORKER)
        refuse_exposed(engine, self.trusted_network)
        if self.venv:
            processes.check(engine.launch(sample_placement(engine)).program, engine.install_hint)
        return describe_command(deployment.prepared_engine, self.command, "as a process")
