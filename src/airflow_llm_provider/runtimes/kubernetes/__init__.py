"""The ``Kubernetes`` runtime, which runs each replica as a Job."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, ClassVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import (
    NO_TPU_NODES,
    Deployment,
    Runtime,
    Servable,
    describe_command,
    refuse_exposed,
)
from airflow_llm_provider.runtimes.far import FarRuntime
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.types import Accelerator

if TYPE_CHECKING:
    from airflow_llm_provider.runtimes.far.fleet import Fleet


@dataclass(kw_only=True)
class Kubernetes(FarRuntime):
    """Run each replica as a Job in a Kubernetes cluster.

    :param kubernetes_conn_id: A ``kubernetes`` Connection. By default the worker's own cluster, or its kubeconfig.
    :param namespace: By default the Connection's, or else that of the kubeconfig's context or the worker's own pod.
    :param image: By default the engine's official image. It needs ``python3``, 3.10 or later.
    :param command: Replaces the program's name. The engine's own arguments follow it.
    :param env: Further environment variables. They are not in the pod's spec.
    :param accelerator: What the pod asks for, ``tensor_parallel`` times.
    :param cpu: The cores that the pod asks for.
    :param memory: The memory that the pod asks for and is limited to, such as ``64Gi``.
    :param node_selector: The labels that its node must have.
    :param tolerations: The taints that its node may have, each a ``V1Toleration`` or its mapping.
    :param service_account: The pod's service account.
    :param pod_template: A ``V1Pod`` or its mapping, laid under ours. The engine's container is named ``engine``.
    """

    kind: ClassVar[str] = "kubernetes"

    kubernetes_conn_id: str | None = None
    namespace: str | None = None
    image: str | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    accelerator: Accelerator = "gpu"
    cpu: str | None = None
    memory: str | None = None
    node_selector: dict[str, str] = field(default_factory=dict)
    tolerations: list[Any] = field(default_factory=list)
    service_account: str | None = None
    pod_template: Any = field(default=None, repr=False)

    def replicas(self, deployment: Deployment) -> AbstractAsyncContextManager[Sequence[Replica]]:
        from airflow_llm_provider.runtimes.far.replica import far_replicas

        return far_replicas(deployment, self.fleet_for(deployment), self.accelerator)

    def fleet_for(self, deployment: Deployment, only_on: str | None = None) -> Fleet:
        from airflow_llm_provider.runtimes.kubernetes.manifest import image_of, pin, pod_for
        from airflow_llm_provider.runtimes.kubernetes.site import Cluster

        pod = pod_for(self, engine := deployment.engine)
        login = deployment.logins[self.kubernetes_conn_id] if self.kubernetes_conn_id else None
        if only_on:
            cluster = Cluster(login, self.namespace, pin(pod, only_on), self.env)
        else:
            cluster = Cluster(login, self.namespace, pod, self.env, engine.nodes, self._closes(engine))
        return self.fleet([cluster], Installation(image=image_of(pod), command=self.command, env=self.env))

    def hash_files(self, deployment: Deployment, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        from airflow_llm_provider.runtimes.kubernetes.manifest import pod_for, without_accelerators
        from airflow_llm_provider.runtimes.kubernetes.site import Cluster

        login = deployment.logins[self.kubernetes_conn_id] if self.kubernetes_conn_id else None
        cluster = Cluster(login, self.namespace, without_accelerators(pod_for(self, deployment.engine)), self.env)
        return self.fleet([cluster], Installation(env=self.env)).hash_files(paths)

    def check(self, engine: Servable) -> None:
        from airflow_llm_provider.runtimes.kubernetes.manifest import pod_for

        super().check(engine)
        self.refuse_auto(engine)
        if self.accelerator not in engine.accelerators | {"cpu"}:
            runs_on = " or ".join(map(repr, sorted(engine.accelerators)))
            raise InvalidJob(
                f"{engine.name} doesn't run on a {self.accelerator.upper()}. Set accelerator to {runs_on}."
            )
        pod_for(self, engine)

    def check_nodes(self, engine: Servable) -> None:
        from airflow_llm_provider.runtimes.kubernetes.manifest import pod_for

        if self.accelerator == "tpu":
            raise InvalidJob(NO_TPU_NODES)
        if pod_for(self, engine)["spec"].get("hostNetwork") and not self.trusted_network:
            raise InvalidJob(
                "With hostNetwork, no NetworkPolicy can close the ports on which the engine's nodes talk without a "
                "key. Leave it out of pod_template. If a firewall closes them, give the runtime trusted_network=True."
            )

    def describe(self, deployment: Deployment) -> str:
        from airflow_llm_provider.runtimes.kubernetes.manifest import image_of, pod_for, show

        refuse_exposed(engine := deployment.engine, self.trusted_network)
        pod = pod_for(self, engine)
        command = describe_command(engine, self.command, f"in {engine.replicas} Job(s) like this", image_of(pod))
        return f"{command}\n{show(pod, self.namespace, engine.nodes, self._closes(engine))}"

    def program(self) -> dict[str, Any]:
        from airflow_llm_provider.runtimes.kubernetes.manifest import plain

        container: Any = next(iter(plain(self.pod_template or {}).get("spec", {}).get("containers", [])), {})
        env = {one["name"]: one.get("value", one.get("valueFrom")) for one in container.get("env", [])}
        return Runtime.program(replace(self, image=self.image or container.get("image"), env=env | self.env))

    def to_dict(self) -> dict[str, Any]:
        from airflow_llm_provider.runtimes.kubernetes.manifest import plain, without_values

        pod = self.pod_template and without_values(plain(self.pod_template))
        return super().to_dict() | {"tolerations": plain(self.tolerations), "pod_template": pod}

    def _closes(self, engine: Servable) -> bool:
        """Say whether the engine has ports that a NetworkPolicy must close."""
        return engine.nodes > 1 and not self.trusted_network
