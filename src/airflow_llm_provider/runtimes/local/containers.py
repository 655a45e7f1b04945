"""Runs an engine in a container, with its machine's ``docker`` program."""

import contextlib
import csv
import functools
import io
import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models.cache import cache_root
from airflow_llm_provider.models.hashing import hash_files
from airflow_llm_provider.runtimes.local.daemon import Daemon
from airflow_llm_provider.runtimes.local.devices import Lease, this_task
from airflow_llm_provider.runtimes.local.guarded import Command, without_airflow
from airflow_llm_provider.runtimes.local.hardware import xla_cache
from airflow_llm_provider.runtimes.local.installation import ENTRY_POINTS, Installation
from airflow_llm_provider.runtimes.local.mounts import Mounts
from airflow_llm_provider.runtimes.local.state import HOST, accepts

_HUB_FOLDERS = {"HF_HOME", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}
# The docker program would take these for its own, so they reach the container by the command line.
_STEERS_DOCKER = re.compile(r"HOME|PATH|DOCKER_(HOST|CONTEXT|CONFIG|TLS\w*|CERT_PATH|API_VERSION)|(LD|XDG)_\w+")


class Containers:
    """Its methods are those of ``Processes``, and they block."""

    def __init__(self, installation: Installation, machine: str) -> None:
        self._installation, self._machine = installation, machine

    @functools.cached_property
    def _daemon(self) -> Daemon:
        return Daemon(self._machine)

    @property
    def host(self) -> str:
        """A container has a network of its own, unless it joins that of its machine or of the task's container."""
        return HOST if self._daemon.own_container or self._installation.has_peers else "0.0.0.0"

    def hash_files(self, path: str) -> dict[str, str] | None:
        """Hash what the container will have at this path, or return None if that can't be seen from here."""
        target, volumes = Path(path).expanduser().absolute(), self._installation.volumes
        if not Mounts(volumes, None).touch(target):
            return hash_files(target)
        source = Mounts(volumes, self._daemon.own_container).source_of(target)
        return hash_files(source) if source else None

    def shared_memory(self) -> float:
        if not (size := re.fullmatch(r"(\d+(?:\.\d+)?)([kmg]?)b?", self._installation.shm_size.lower())):
            raise InvalidJob(f"Docker's shm_size is {self._installation.shm_size!r}. Write it like '8g'.")
        return float(size[1]) * (1 << 10 * ["", "k", "m", "g"].index(size[2]))

    def check(self, program: Sequence[str], hint: str, exposed: bool) -> None:
        if exposed and not (self._installation.trusted_network or self._daemon.has_private_network()):
            raise InvalidJob(
                "The engine listens on every interface without a key, and would join the network of the worker's "
                "container, which other machines can reach. Put the worker on a Docker bridge network. If a firewall "
                "keeps other machines away, give the runtime trusted_network=True."
            )
        self._mounts = Mounts(self._installation.volumes, self._daemon.own_container)

    def prepare(self, image: str | None, paths: Sequence[str], accelerator: str) -> None:
        assert image
        for path in filter(os.path.isabs, paths):
            self._mounts.add_model(Path(path))
        self._name, self._image = image, self._daemon.get_image(image, self._installation.registry)
        self._env = self._hub() | self._compiled(accelerator)

    def device_numbers(self, lease: Lease) -> tuple[int, ...]:
        """The container sees its own GPUs alone, and counts them from 0."""
        return tuple(range(len(lease.devices))) if lease.accelerator == "gpu" else lease.numbers

    def command(
        self,
        program: Sequence[str],
        args: Sequence[str],
        env: Mapping[str, str | None],
        lease: Lease,
        scratch: str,
        ports: Sequence[int],
    ) -> Command:
        name = container_name(scratch)
        given = {variable: value for variable, value in {**self._env, **env}.items() if value is not None}
        words = ["--rm", "--init", "--name", name, "--label", f"airflow-llm.task={this_task()}"]
        # The scratch folder is not the machine's, since the guardian couldn't remove what root wrote there.
        words += ["--shm-size", self._installation.shm_size, "--tmpfs", f"{scratch}:rw,exec,mode=1777"]
        if lease.accelerator == "gpu":
            words += ["--gpus", _fields(["device=" + ",".join(device.uuid for device in lease.devices)])]
            given.pop("CUDA_VISIBLE_DEVICES", None)
        elif lease.accelerator == "tpu":  # As vLLM's and Google's instructions have it.
            words.append("--privileged")
        if own := self._daemon.own_container:  # The guardian dies with that container, and now so does the engine.
            words += [f"--{namespace}=container:{own['Id']}" for namespace in ("network", "pid")]
        elif self._installation.has_peers:  # Nodes talk on ports that are chosen at random.
            words.append("--network=host")
        else:
            words += [f"--publish={HOST}:{port}:{port}" for port in ports]
        words += [f"--volume={volume}" for volume in self._mounts.volumes]
        for mount in self._mounts.ours.values():
            words += ["--mount", _fields([f"{key}={value}" for key, value in mount.items()])]
        words += [f"--env={it}={given.pop(it)}" if _STEERS_DOCKER.fullmatch(it) else f"--env={it}" for it in [*given]]
        if self._image["Config"].get("Entrypoint") == [ENTRY_POINTS.get(program[0])]:
            program = self._image["Config"]["Entrypoint"]
        first, *rest = self._installation.command or program
        # By its id, a restart gets the same image wherever its tag has moved.
        command = [self._daemon.program, "run", *words, "--entrypoint", first, self._image["Id"], *rest, *args]
        shown = ["docker", "run", "--name", name, self._name, first, *rest, *args]
        return Command(command, without_airflow(os.environ) | given, [self._daemon.removal(name)], shown)

    def listens(self, guardian: int, scratch: str, port: int) -> bool:
        return accepts(port)

    def _hub(self) -> dict[str, str]:
        """Pass on this machine's settings and token for the Hub, and its cache unless the runtime has its own."""
        env = {name: value for name, value in os.environ.items() if name.startswith("HF_") and name not in _HUB_FOLDERS}
        home = Path(os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface")
        with contextlib.suppress(OSError):
            env.setdefault(
                "HF_TOKEN", Path(env.get("HF_TOKEN_PATH") or home / "token").expanduser().read_text().strip()
            )
        built_in = dict(variable.partition("=")[::2] for variable in self._image["Config"].get("Env") or ())
        usual = [built_in[name] for name in _HUB_FOLDERS & built_in.keys()] or ["/root/.cache/huggingface/hub"]
        if not (_HUB_FOLDERS & self._installation.env.keys() or any(map(self._mounts.in_volumes, map(Path, usual)))):
            named = os.environ.get("HF_HUB_CACHE") or os.environ.get("HUGGINGFACE_HUB_CACHE")
            self._mounts.add_cache(folder := Path(named or home / "hub").expanduser().absolute(), "airflow-llm-hub")
            env |= dict.fromkeys(_HUB_FOLDERS - {"HF_HOME"}, str(folder))
        return env

    def _compiled(self, accelerator: str) -> dict[str, str]:
        self._mounts.add_cache(folder := cache_root() / "compiled-in-docker", "airflow-llm-compiled")
        if accelerator != "tpu":
            return {"VLLM_CACHE_ROOT": str(folder / "vllm")}
        # MaxText's own setting overrides JAX's variable.
        self._mounts.add_cache(folder / "jax", "airflow-llm-jax", Path("/root/jax_cache"))
        return xla_cache(folder)


def container_name(scratch: str) -> str:
    return f"airflow-llm-{Path(scratch).name}"


def _fields(fields: Sequence[str]) -> str:
    """Docker reads these options as a line of CSV."""
    csv.writer(line := io.StringIO(), lineterminator="").writerow(fields)
    return line.getvalue()
