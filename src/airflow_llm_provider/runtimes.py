"""Where an engine runs: as a process, in a container, or somewhere else already."""

from __future__ import annotations

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import ClassVar

__all__ = ["Docker", "Process", "Remote"]


@dataclass(kw_only=True)
class Settings:
    """Plain options that a job file names by their ``kind``. They are checked when the job runs."""

    kind: ClassVar[str]

    @property
    def template_fields(self) -> tuple[str, ...]:
        """Lets Airflow render the options of an engine that is given to a task of one's own."""
        return tuple(option.name for option in fields(self))


@dataclass(kw_only=True)
class Process(Settings):
    """Run the engine as a child process on the worker.

    :param venv: The virtual environment that holds the engine. By default Airflow's own, and then PATH.
    :param command: Replaces the program's name. The engine's own arguments follow it.
    :param env: Further environment variables.
    """

    kind: ClassVar[str] = "process"

    venv: str | Path | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)


@dataclass(kw_only=True)
class Docker(Settings):
    """Run the engine in a container on the worker.

    :param image: By default the engine's official image, where it has one.
    :param command: Replaces the program's name. The engine's own arguments follow it.
    :param env: Further environment variables.
    :param volumes: Further mounts, each as ``host:container`` or ``host:container:ro``.
    :param shm_size: The container's shared memory, which tensor parallelism needs.
    :param docker_conn_id: A Connection to the registry.
    """

    kind: ClassVar[str] = "docker"

    image: str | None = None
    command: list[str] | None = None
    env: dict[str, str] = field(default_factory=dict, repr=False)
    volumes: list[str] = field(default_factory=list)
    shm_size: str | int = "8g"
    docker_conn_id: str | None = None


@dataclass(kw_only=True)
class Remote(Settings):
    """Use a server that is running already. It is never started and never stopped.

    :param url: Its address, or those of several replicas.
    :param conn_id: A Connection with the address as its host and the API key as its password.
    """

    kind: ClassVar[str] = "remote"

    url: str | list[str] | None = None
    conn_id: str | None = None


Runtime = Process | Docker | Remote
RUNTIMES: dict[str, type[Runtime]] = {runtime.kind: runtime for runtime in (Process, Docker, Remote)}
