"""The ``Docker`` runtime, which runs the engine in a container on the worker."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Deployment, Runtime, describe_command
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.storage import normalise

if TYPE_CHECKING:
    from airflow_llm_provider.engines import Engine


@dataclass(kw_only=True)
class Docker(Runtime):
    """Run the engine in a container on the worker.

    :param image: By default the engine's official image, where it has one.
    :param command: Replaces the program's name. The engine's own arguments follow it.
    :param env: Further environment variables.
    :param volumes: Further mounts, each as ``host:container`` or ``host:container:ro``.
    :param shm_size: The container's shared memory, which tensor parallelism needs.
    :param docker_conn_id: A Connection to the registry.
    """

    kind: ClassVar[str] = "docker"
    shares_files: ClassVar[bool] = True

    image: str | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    volumes: list[str] = field(default_factory=list)
    shm_size: str | int = "8g"
    docker_conn_id: str | None = None

    def replicas(self, deployment: Deployment) -> AbstractAsyncContextManager[Sequence[Replica]]:
        from airflow_llm_provider.runtimes.docker.launcher import DockerLauncher
        from airflow_llm_provider.runtimes.local.replica import local_replicas

        return local_replicas(deployment, self.env, lambda kind: DockerLauncher(self, deployment, kind))

    def check(self, engine: Engine) -> None:
        super().check(engine)
        if not (self.image or engine.images):
            raise InvalidJob(f"There is no default image for this {engine.name}. Name one in Docker(image=...).")

    def hash_files(self, deployment: Deployment, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        from airflow_llm_provider.runtimes.docker.mounts import Mounts

        mounts = Mounts(self.volumes, None)
        return {path: mounts.hash_files(Path(normalise(path))) for path in paths}

    def describe(self, deployment: Deployment) -> str:
        image = self.image or next(iter(deployment.engine.images.values()))
        where = f"in the image {self.image or 'of its makers'}"
        return describe_command(deployment.prepared_engine, self.command, where, image)
