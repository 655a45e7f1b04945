"""The ``SSH`` runtime, which runs the engine on other hosts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Deployment, Runtime, Servable, describe_command, refuse_exposed
from airflow_llm_provider.runtimes.docker import Docker
from airflow_llm_provider.runtimes.far import FarRuntime
from airflow_llm_provider.runtimes.process import Process
from airflow_llm_provider.runtimes.replica import Replica

if TYPE_CHECKING:
    from airflow_llm_provider.runtimes.far.fleet import Fleet


@dataclass(kw_only=True)
class SSH(FarRuntime):
    """Run the engine on another host, such as a GPU box or a TPU VM.

    :param ssh_conn_id: An ``ssh`` Connection, or a list of them, among whose hosts the replicas are dealt out. With
        ``nodes``, each run of that many hosts in the list works together.
    :param runtime: How the engine runs there: as a ``Process``, which is the default, or in ``Docker``.
    """

    kind: ClassVar[str] = "ssh"

    ssh_conn_id: str | list[str]
    runtime: Runtime = field(default_factory=Process)

    @property
    def hosts(self) -> list[str]:
        """The Connections' ids."""
        return [self.ssh_conn_id] if isinstance(self.ssh_conn_id, str) else self.ssh_conn_id

    def replicas(self, deployment: Deployment) -> AbstractAsyncContextManager[Sequence[Replica]]:
        from airflow_llm_provider.runtimes.far.replica import far_replicas

        return far_replicas(deployment, self.fleet_for(deployment))

    def fleet_for(self, deployment: Deployment, only_on: str | None = None) -> Fleet:
        return self._fleet(deployment, 1 if only_on else deployment.engine.nodes, only_on)

    def hash_files(self, deployment: Deployment, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        return self._fleet(deployment, 1).hash_files(paths)

    def check(self, engine: Servable) -> None:
        if type(self.runtime) not in (Process, Docker):
            raise InvalidJob(f"The runtime on an SSH host is Process(...) or Docker(...), not {self.runtime.kind}.")
        self.check_timeouts()
        self.runtime.check(engine)
        if not (self.hosts and all(self.hosts)) or len(set(self.hosts)) < len(self.hosts):
            raise InvalidJob("ssh_conn_id must name a Connection, or a list of different ones.")
        groups, over = divmod(len(self.hosts), engine.nodes)
        if over:
            raise InvalidJob(
                f"nodes={engine.nodes} needs {engine.nodes} hosts for each replica, and ssh_conn_id names "
                f"{len(self.hosts)}. Give it a list of {engine.nodes} Connections, or a multiple of that."
            )
        if isinstance(engine.replicas, int) and engine.replicas < groups:
            auto = ', or to "auto"' if engine.nodes == 1 else ""
            raise InvalidJob(
                f"replicas={engine.replicas} would leave some of the {len(self.hosts)} hosts unused. "
                f"Set replicas to {groups} or more{auto}."
            )

    def check_nodes(self, engine: Servable) -> None:
        if not getattr(self.runtime, "trusted_network", False):
            super().check_nodes(engine)

    def program(self) -> dict[str, Any]:
        return self.runtime.program()

    def describe(self, deployment: Deployment) -> str:
        hosts = ", ".join(str(deployment.logins[conn_id].host) for conn_id in self.hosts)
        if isinstance(self.runtime, Process):
            refuse_exposed(deployment.engine, self.trusted_network or self.runtime.trusted_network)
            return describe_command(deployment.engine, self.runtime.command, f"as a process on {hosts}, through SSH")
        return f"{self.runtime.describe(deployment)}\n  It runs on {hosts}, through SSH."

    def _fleet(self, deployment: Deployment, nodes: int, only_on: str | None = None) -> Fleet:
        from airflow_llm_provider.runtimes.ssh.shell import SshShell
        from airflow_llm_provider.runtimes.ssh.site import Boxes

        assert isinstance(self.runtime, Process | Docker)
        installation = self.runtime.installation(deployment)
        shells = [SshShell(deployment.logins[conn_id]) for conn_id in self.hosts]
        shells = [shell for shell in shells if only_on in (None, shell.host)]
        sites = [Boxes(shells[at : at + nodes], installation.venv) for at in range(0, len(shells), nodes)]
        return self.fleet(sites, installation)
