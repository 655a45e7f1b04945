"""The engine in a container, which its guardian watches through ``runner.py``."""

from __future__ import annotations

import contextlib
import json
import os
import re
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import huggingface_hub

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob, needs_extra
from airflow_llm_provider.models.cache import cache_root
from airflow_llm_provider.runtimes import Docker
from airflow_llm_provider.serving.containers.mounts import Mounts
from airflow_llm_provider.serving.devices import Lease, this_task
from airflow_llm_provider.serving.guarded import Orders, without_airflow
from airflow_llm_provider.serving.launcher import xla_cache
from airflow_llm_provider.serving.ports import HOST
from airflow_llm_provider.types import Accelerator, Launch, Login, Site

with needs_extra("docker", "The Docker runtime"):
    import docker

    from airflow_llm_provider.serving.containers import images, runner

# Images' own entry points that prepare the environment and then run this program with their arguments.
_WRAPPERS = {("/tgi-entrypoint.sh",): ["text-generation-launcher"]}
_HUB_FOLDERS = {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}


class DockerLauncher:
    """Implements ``Launcher``."""

    def __init__(self, engine: Engine, logins: Mapping[str, Login], accelerator: Accelerator) -> None:
        assert isinstance(engine.runtime, Docker)
        self._engine, self._runtime, self._accelerator = engine, engine.runtime, accelerator
        self._login = logins[self._runtime.docker_conn_id] if self._runtime.docker_conn_id else None
        self._name = self._runtime.image or engine.images.get(accelerator, "")
        if not self._name:
            unseen = " If the machine has GPUs, let the worker see them." if accelerator == "cpu" else ""
            raise InvalidJob(
                f"{engine.kind} has no official image for this worker's {accelerator.upper()}. "
                f"Name one in Docker(image=...).{unseen}"
            )
        try:
            self.shared_memory: float = docker.utils.parse_bytes(self._runtime.shm_size)
        except docker.errors.DockerException:
            raise InvalidJob(f"Docker's shm_size is {self._runtime.shm_size!r}. Write it like '8g'.") from None
        with contextlib.closing(images.connect()) as client:
            self._worker = _own_container(client)
        self._mounts = Mounts(self._runtime.volumes, self._worker["Mounts"] if self._worker else None)
        self.host = HOST if self._worker else "0.0.0.0"

    def prepare(self, model: str) -> None:
        for path in filter(os.path.isabs, (model, self._engine.tokenizer or "")):
            self._mounts.add_model(Path(path))
        with contextlib.closing(images.connect()) as client:
            self._image = images.get_image(client, self._name, self._login).attrs
        self._env = self._hub() | self._compiled()

    def numbers(self, lease: Lease) -> tuple[int, ...]:
        return tuple(range(len(lease.devices))) if lease.accelerator == "gpu" else lease.numbers

    def orders(self, site: Site, launch: Launch, lease: Lease) -> Orders:
        name = f"airflow-llm-{Path(site.scratch).name}"
        own = self._image["Config"].get("Entrypoint") or []
        program = own if _WRAPPERS.get(tuple(own)) == launch.program else launch.program
        env = {"PYTHONUNBUFFERED": "1", **self._env, **launch.env, **self._runtime.env}
        options = {
            "name": name,
            "image": self._image["Id"],  # A restart gets the same one, wherever its tag has moved.
            "entrypoint": self._runtime.command or program,
            "command": launch.args,
            "labels": {"airflow-llm.task": this_task()},
            "auto_remove": True,
            "init": True,
            "shm_size": self.shared_memory,
            # Not the worker's folder: the guardian couldn't remove what root wrote there.
            "tmpfs": {site.scratch: "rw,exec,mode=1777"},
            **self._mounts.options,
            **self._network(site),
            **_devices(lease, env),
        }
        script = [sys.executable, "-P", runner.__file__]
        daemon = {variable: os.environ[variable] for variable in runner.DAEMON_VARIABLES if variable in os.environ}
        told = {"LLM_CONTAINER": json.dumps(options), "LLM_STARTED": f"{site.scratch}/started"}
        return Orders(
            command=[*script, "run"],
            # The token is here too, so that the log hides it.
            env=without_airflow(os.environ) | told | {"HF_TOKEN": env.get("HF_TOKEN") or ""},
            cleanup=[[*script, "remove", name, json.dumps(daemon)]],
            shown=["docker", "run", "--name", name, self._name, *options["entrypoint"], *launch.args],
        )

    def listens(self, guardian: int, site: Site) -> bool:
        if not os.path.exists(f"{site.scratch}/started"):
            return False
        try:  # Docker's proxy accepts at once, and hangs up while nothing listens behind it.
            with socket.create_connection((HOST, site.port), timeout=0.2) as probe, contextlib.suppress(TimeoutError):
                return bool(probe.recv(1))
        except OSError:
            return False
        return True

    def _hub(self) -> dict[str, str | None]:
        """The worker's settings, token and cache for the Hub, unless the runtime names or mounts a cache of its own."""
        env: dict[str, str | None] = {
            name: value for name, value in os.environ.items() if name.startswith("HF_") and name not in _HUB_FOLDERS
        }
        env["HF_TOKEN"] = huggingface_hub.get_token()
        built_in = dict(variable.partition("=")[::2] for variable in self._image["Config"].get("Env") or ())
        usual = [built_in[name] for name in _HUB_FOLDERS & built_in.keys()] or ["/root/.cache/huggingface/hub"]
        if not (_HUB_FOLDERS & self._runtime.env.keys() or any(map(self._mounts.in_volumes, map(Path, usual)))):
            folder = Path(huggingface_hub.constants.HF_HUB_CACHE).absolute()
            self._mounts.add_cache(folder, "airflow-llm-hub")
            env |= dict.fromkeys(_HUB_FOLDERS - {"HF_HOME"}, str(folder))
        return env

    def _compiled(self) -> dict[str, str]:
        folder = cache_root() / "compiled-in-docker"
        self._mounts.add_cache(folder, "airflow-llm-compiled")
        if self._accelerator != "tpu":
            return {"VLLM_CACHE_ROOT": str(folder / "vllm")}
        # MaxText's own setting overrides JAX's variable.
        self._mounts.add_cache(folder / "jax", "airflow-llm-jax", Path("/root/jax_cache"))
        return xla_cache(folder)

    def _network(self, site: Site) -> dict[str, Any]:
        if self._worker:  # The guardian dies with the worker's container. In its process namespace, so does the engine.
            return dict.fromkeys(("network_mode", "pid_mode"), f"container:{self._worker['Id']}")
        # The first spare port is where an engine may have its metrics.
        ports = [site.port, site.spare_port] if self._engine.spare_ports else [site.port]
        return {"ports": {f"{port}/tcp": {"HostIp": HOST, "HostPort": port} for port in ports}}


def _devices(lease: Lease, env: Mapping[str, str | None]) -> dict[str, Any]:
    if lease.accelerator == "gpu":  # The container sees these alone, and counts them from 0.
        request = {"DeviceIDs": [device.uuid for device in lease.devices], "Capabilities": [["gpu"]]}
        return {"device_requests": [request], "environment": {**env, "CUDA_VISIBLE_DEVICES": None}}
    # As vLLM's and Google's instructions have it for TPUs.
    return {"privileged": lease.accelerator == "tpu", "environment": {**env, **lease.variables}}


def _own_container(client: Any) -> dict[str, Any] | None:
    """This worker, if it is one of the daemon's containers. Docker mounts /etc/hostname from a folder named by it."""
    with contextlib.suppress(FileNotFoundError, docker.errors.NotFound):
        if match := re.search(rb"/([0-9a-f]{64})/hostname /etc/hostname ", Path("/proc/self/mountinfo").read_bytes()):
            return dict(client.api.inspect_container(match[1].decode()))
    if (host := urlsplit(os.environ.get("DOCKER_HOST", "")).hostname) not in (None, "localhost", HOST, "::1"):
        raise InvalidJob(
            f"DOCKER_HOST leads to {host}, whose loopback and devices aren't this worker's. "
            "Run the task on that machine, or start the engine there and use runtime=Remote(url=...)."
        )
    return None
