"""The ``Slurm`` runtime, which runs each replica as a batch job."""

from __future__ import annotations

import re
import shlex
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Deployment, Servable, describe_command, refuse_exposed
from airflow_llm_provider.runtimes.far import FarRuntime
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.process import Process
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.runtimes.ssh import SSH
from airflow_llm_provider.types import Accelerator

if TYPE_CHECKING:
    from airflow_llm_provider.runtimes.far.fleet import Fleet

# With these, the task could lose track of its jobs.
_RESERVED = re.compile(r"(--(job-name|wrap|array|requeue|wait|clusters?|test-only|nodes)(=|$)|-[JaWMN])")
_UNEVEN = re.compile(r"-[Gn]|--(gpus|n?tasks(-per-\w+)?)(=|$)")
_ASKS_FOR_GPUS = re.compile(r"-G|--gpus(-per-\w+)?(=|$)|--gres=.*\bgpu|--gres=none$")


@dataclass(kw_only=True)
class Slurm(FarRuntime):
    """Run each replica as a Slurm job.

    :param partition: The partition to submit to.
    :param account: The account to charge.
    :param time: The job's time limit, such as ``"8:00:00"``. A job that reaches it is replaced.
    :param options: Further flags for ``sbatch``, such as ``--mem=64G``.
    :param venv: The virtual environment that holds the engine, as the nodes see it. By default it is on their PATH.
    :param command: Replaces the program's name. The engine's own arguments follow it.
    :param env: Further environment variables.
    :param ssh_conn_id: An ``ssh`` Connection to a login node. Without one, the worker runs ``sbatch`` itself.
    """

    kind: ClassVar[str] = "slurm"

    partition: str | None = None
    account: str | None = None
    time: str | None = None
    options: list[str] = field(default_factory=list)
    venv: str | Path | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    ssh_conn_id: str | None = None
    pending_timeout: float = 86_400

    def replicas(self, deployment: Deployment) -> AbstractAsyncContextManager[Sequence[Replica]]:
        from airflow_llm_provider.runtimes.far.replica import far_replicas

        accelerator: Accelerator = "cpu" if "--gres=none" in self.options else "gpu"
        return far_replicas(deployment, self.fleet_for(deployment), accelerator)

    def fleet_for(self, deployment: Deployment, only_on: str | None = None) -> Fleet:
        from airflow_llm_provider.runtimes.far.shell import Shell
        from airflow_llm_provider.runtimes.slurm.site import Cluster

        shell = Shell()
        if self.ssh_conn_id:
            from airflow_llm_provider.runtimes.ssh.shell import SshShell

            shell = SshShell(deployment.logins[self.ssh_conn_id])
        installation = Installation(venv=str(self.venv) if self.venv else None, command=self.command, env=self.env)
        nodes, pinned = (1, [f"--nodelist={only_on}"]) if only_on else (deployment.engine.nodes, [])
        flags = [*self._flags(deployment.engine, nodes), *pinned]
        return self.fleet([Cluster(shell, flags, installation.venv, nodes)], installation)

    def hash_files(self, deployment: Deployment, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        """The login node is taken to share the nodes' files. Without ``ssh_conn_id``, that is the worker."""
        from airflow_llm_provider.models.hashing import hash_files
        from airflow_llm_provider.runtimes.far.site import NoPython

        if not self.ssh_conn_id:
            return {path: hash_files(path) for path in paths}
        login_node = SSH(ssh_conn_id=self.ssh_conn_id, runtime=Process(venv=self.venv, env=self.env))
        try:
            return login_node.hash_files(deployment, paths)
        except NoPython:
            return dict.fromkeys(paths)

    def check(self, engine: Servable) -> None:
        super().check(engine)
        self.refuse_auto(engine)
        for flag in self.options:
            if not flag.startswith("-") or re.match(r"-[-\w]+\s", flag):
                raise InvalidJob(f"Slurm's options hold {flag!r}. Give each flag as one word, such as '--mem=64G'.")
            if _RESERVED.match(flag):
                raise InvalidJob(f"Slurm's options hold {flag}, which the provider must decide itself. Leave it out.")

    def check_nodes(self, engine: Servable) -> None:
        if flag := next(filter(_UNEVEN.match, self.options), None):
            raise InvalidJob(
                f"Slurm's options hold {flag}, with which the nodes could get different shares. Ask for what each "
                "node needs, as with --gres or --cpus-per-task."
            )
        super().check_nodes(engine)

    def describe(self, deployment: Deployment) -> str:
        refuse_exposed(engine := deployment.engine, self.trusted_network)
        host = deployment.logins[self.ssh_conn_id].host if self.ssh_conn_id else "this worker"
        command = describe_command(engine, self.command, f"in {engine.replicas} job(s), submitted on {host} like this")
        return f"{command}\n{shlex.join(['sbatch', *self._flags(engine, engine.nodes)])}"

    def _flags(self, engine: Servable, nodes: int) -> list[str]:
        named = {"partition": self.partition, "account": self.account, "time": self.time}
        if not any(map(_ASKS_FOR_GPUS.match, self.options)):
            named["gres"] = f"gpu:{engine.tensor_parallel}"
        # The engine's output goes to the task's log. A job that Slurm queued again could outlive the task.
        flags = [f"--nodes={nodes}", f"--ntasks={nodes}", "--output=/dev/null", "--no-requeue"]
        return [*flags, *(f"--{name}={value}" for name, value in named.items() if value), *self.options]
