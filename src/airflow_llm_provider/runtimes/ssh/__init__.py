"""The ``SSH`` runtime, which runs the engine on other hosts."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Deployment, Runtime, Servable, describe_command, refuse_exposed
from airflow_llm_provider.runtimes.docker import Docker
from airflow_llm_provider.runtimes.far import FarRuntime
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.process import Process
from airflow_llm_provider.runtimes.replica import Replica


@dataclass(kw_only=True)
class SSH(FarRuntime):
    """Run the engine on another host, such as a GPU box or a TPU VM.

    :param ssh_conn_id: An ``ssh`` Connection, or a list of them, among whose hosts the replicas are dealt out.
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

        return far_replicas(deployment, self.fleet(*self._boxes(deployment)))

    def hash_files(self, deployment: Deployment, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        return self.fleet(*self._boxes(deployment)).hash_files(paths)

    def check(self, engine: Servable) -> None:
        if type(self.runtime) not in (Process, Docker):
            raise InvalidJob(f"The runtime on an SSH host is Process(...) or Docker(...), not {self.runtime.kind}.")
        self.check_timeouts()
        self.runtime.check(engine)
        if not (self.hosts and all(self.hosts)) or len(set(self.hosts)) < len(self.hosts):
            raise InvalidJob("ssh_conn_id must name a Connection, or a list of different ones.")
        if isinstance(engine.replicas, int) and engine.replicas < len(self.hosts):
            raise InvalidJob(
                f"replicas={engine.replicas} would leave some of the {len(self.hosts)} hosts unused. "
                f'Set replicas to {len(self.hosts)} or more, or to "auto".'
            )

    def program(self) -> dict[str, Any]:
        return self.runtime.program()

    def describe(self, deployment: Deployment) -> str:
        hosts = ", ".join(str(deployment.logins[conn_id].host) for conn_id in self.hosts)
        if isinstance(self.runtime, Process):
            refuse_exposed(deployment.engine, self.trusted_network or self.runtime.trusted_network)
            return describe_command(deployment.engine, self.runtime.command, f"as a process on {hosts}, through SSH")
        return f"{self.runtime.describe(deployment)}\n  It runs on {hosts}, through SSH."

    def _boxes(self, deployment: Deployment) -> tuple[list[Any], Installation]:
        from airflow_llm_provider.runtimes.ssh.shell import SshShell
        from airflow_llm_provider.runtimes.ssh.site import Box

        assert isinstance(self.runtime, Process | Docker)
        installation = self.runtime.installation(deployment)
        return [Box(SshShell(deployment.logins[conn_id]), installation.venv) for conn_id in self.hosts], installation
