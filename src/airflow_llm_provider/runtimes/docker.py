"""The ``Docker`` runtime, which runs the engine in a container on the worker."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import WORKER, Deployment, Runtime, Servable, describe_command
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.storage import normalise


@dataclass(kw_only=True)
class Docker(Runtime):
    """Run the engine in a container on the worker.

    :param image: By default the engine's official image, where it has one.
    :param command: Replaces the program's name. The engine's own arguments follow it.
    :param env: Further environment variables.
    :param volumes: Further mounts, each as ``host:container`` or ``host:container:ro``.
    :param shm_size: The container's shared memory, which tensor parallelism needs.
    :param docker_conn_id: A Connection to the registry.
    :param trusted_network: Allows an engine without a key to join a worker's container that other machines can reach.
    """

    kind: ClassVar[str] = "docker"
    shares_files: ClassVar[bool] = True

    image: str | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    volumes: list[str] = field(default_factory=list)
    shm_size: str | int = "8g"
    docker_conn_id: str | None = None
    trusted_network: bool = False

    def installation(self, deployment: Deployment) -> Installation:
        login = deployment.logins[self.docker_conn_id] if self.docker_conn_id else None
        return Installation(
            command=self.command,
            env=self.env,
            trusted_network=self.trusted_network,
            in_docker=True,
            image=self.image,
            volumes=self.volumes,
            shm_size=str(self.shm_size),
            registry={name: getattr(login, name) for name in ("conn_id", "host", "login", "password")}
            if login
            else None,
        )

    def replicas(self, deployment: Deployment) -> AbstractAsyncContextManager[Sequence[Replica]]:
        from airflow_llm_provider.runtimes.worker import worker_replicas

        return worker_replicas(deployment, self.installation(deployment))

    def check(self, engine: Servable) -> None:
        super().check(engine)
        if not (self.image or engine.images):
            raise InvalidJob(f"There is no default image for this {engine.name}. Name one in Docker(image=...).")

    def hash_files(self, deployment: Deployment, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        from airflow_llm_provider.runtimes.local.containers import Containers

        containers = Containers(Installation(volumes=self.volumes), WORKER)
        return {path: containers.hash_files(normalise(path)) for path in paths}

    def describe(self, deployment: Deployment) -> str:
        image = self.image or next(iter(deployment.engine.images.values()))
        where = f"in the image {self.image or 'of its makers'}"
        return describe_command(deployment.prepared_engine, self.command, where, image)
