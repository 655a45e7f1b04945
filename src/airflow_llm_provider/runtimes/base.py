"""The interface of every runtime."""

from __future__ import annotations

import functools
import re
import shlex
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol

from airflow_llm_provider.component import Component
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models import weights
from airflow_llm_provider.models.files import Heads, ModelFiles
from airflow_llm_provider.models.hashing import hash_files
from airflow_llm_provider.runtimes.local.installation import CLOSE_IT
from airflow_llm_provider.runtimes.replica import Replica, Served
from airflow_llm_provider.storage import normalise
from airflow_llm_provider.types import Accelerator, Endpoint, Launch, Login, Peers, Placement

#: What messages call the machine that runs the task.
WORKER = "this worker"
NO_TPU_NODES = "A replica can't have several nodes on TPUs, where the engines need Ray for that. Use one host, or GPUs."
# Variables that can't choose a model: secrets, devices, the network, folders for caches, threads and logging.
_CHOOSES_NO_MODEL = re.compile(
    r"""(.*_)?(KEY|KEY_ID|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?|AUTH|PROXY|THREADS|THREADS_BIND|PORT|TIMEOUT)
    | .*(VISIBLE_(DEVICES|CHIPS)|DEVICE_ORDER|CACHE_(DIR|ROOT|PATH|HOME)|LOG(GING)?_LEVEL|TELEMETRY|USAGE_STATS)
    | (NCCL|GLOO|UCX|OMP|KMP|AIRFLOW|XDG|OTEL|LC|HF_HUB|HF_XET)_.*
    | HF_HOME|(HUGGINGFACE_HUB|TRANSFORMERS|LLAMA)_CACHE|HOME|USER|TMPDIR|TZ|LANG|DO_NOT_TRACK|PYTHONUNBUFFERED
    | SSL_CERT_(FILE|DIR)|(REQUESTS|CURL)_CA_BUNDLE|VLLM_HOST_IP|TOKENIZERS_PARALLELISM""",
    re.VERBOSE | re.IGNORECASE,
)


class Servable(Served, Protocol):
    """What a runtime, and whoever holds a ``Deployment``, knows of an engine. ``Engine`` explains each member."""

    kind: ClassVar[str]
    modes: ClassVar[frozenset[str]]
    accelerators: ClassVar[frozenset[Accelerator]]
    images: ClassVar[Mapping[Accelerator, str]]
    install_hint: ClassVar[str]
    spare_ports: ClassVar[int]
    takes_api_key: ClassVar[bool]
    exposed: ClassVar[bool]
    splits_heads: ClassVar[bool]

    model: str | Path
    revision: str | None
    tokenizer: str | None
    runtime: Runtime
    tensor_parallel: int | Literal["auto"]
    nodes: int
    replicas: int | Literal["auto"]
    hf_conn_id: str | None
    model_conn_id: str | None

    @property
    def name(self) -> str: ...
    def launch(self, placement: Placement) -> Launch: ...
    def further_models(self) -> list[str]: ...
    def fixed_port(self) -> int | None: ...
    def prepare(self, deployment: Deployment) -> Servable: ...
    def check_accelerator(self, accelerator: Accelerator, sampling: Mapping[str, Any]) -> None: ...
    def needs_tokenizer(self, mode: str) -> bool: ...
    def check_launch(self, command: Sequence[str] | None) -> None: ...
    def check_existing(self) -> None: ...
    def chosen(self) -> dict[str, Any]: ...
    def identity(self) -> dict[str, Any]: ...


@dataclass(frozen=True)
class Deployment:
    """What a runtime is asked to serve."""

    engine: Servable
    #: The Connections that the engine and its runtime name, by their ids.
    logins: Mapping[str, Login]
    #: What ``Runtime.identify`` said of the model. For a model on the Hub, this is the commit to load.
    weights: str | None = None
    #: The modes that will be asked of it, where they are known.
    modes: frozenset[str] = frozenset()
    #: The sampling of each job that will ask it, where that is known.
    samplings: Sequence[Mapping[str, Any]] = ()

    @property
    def model(self) -> str:
        return str(self.engine.model)

    @property
    def revision(self) -> str | None:
        return self.weights if weights.is_hub_name(self.model) else None

    @property
    def hub_token(self) -> str | None:
        return self.logins[self.engine.hf_conn_id].password if self.engine.hf_conn_id else None

    @property
    def store_login(self) -> Login | None:
        """The Connection to the object store that holds the model."""
        return self.logins.get(self.engine.model_conn_id or "")

    @property
    def files(self) -> ModelFiles:
        return ModelFiles(self.model, self.revision or self.engine.revision, self.hub_token, self.store_login)

    @functools.cached_property
    def heads(self) -> Heads | None:
        """The model's attention heads, if its config can be read from here. The first use blocks."""
        return Heads.of(self.files.settings("config.json"))

    def can_split(self, devices: int) -> bool:
        """Say whether ``tensor_parallel="auto"`` may take this many devices. A power of two is the best guess."""
        if devices == 1 or not self.engine.splits_heads:
            return True
        return self.heads.split_over(devices) if self.heads else devices.bit_count() == 1

    def prepare(self, accelerator: Accelerator) -> Servable:
        """Refuse what the engine would fail at, and return it as it is to be started. The first call blocks.

        ``launch`` does this too. A runtime may call it sooner, off the event loop, before it reserves anything.
        """
        if self.engine.nodes > 1 and accelerator == "tpu":
            raise InvalidJob(NO_TPU_NODES)
        for sampling in self.samplings:
            self.engine.check_accelerator(accelerator, sampling)
        return self.prepared_engine

    @functools.cached_property
    def prepared_engine(self) -> Servable:
        """The engine, checked against the jobs, and with the options that follow from the model's files."""
        if (nodes := self.engine.nodes) > 1:
            config = self.files.settings("config.json")
            if (layers := (config.get("text_config") or config).get("num_hidden_layers", nodes)) < nodes:
                raise InvalidJob(f"{self.model} has {layers} layers, too few for nodes={nodes}. Use fewer nodes.")
        return self.engine.prepare(self)

    def endpoint(self, url: str = "", folder: str | None = None) -> Endpoint:
        """Describe a replica to its client. ``folder`` is the worker's copy of the model, if there is one."""
        if self.engine.tokenizer:  # The revision is the model's, so another repository doesn't have it.
            return Endpoint(url=url, tokenizer=self.engine.tokenizer, hf_token=self.hub_token)
        return Endpoint(url=url, tokenizer=folder or self.model, revision=self.revision, hf_token=self.hub_token)

    def launch(self, placement: Placement) -> Launch:
        """Return the engine's command line, with the Hub's token in its environment."""
        launch = self.prepare(placement.accelerator).launch(placement)
        token = {"HF_TOKEN": self.hub_token} if self.hub_token else {}
        return replace(launch, env={"HF_HUB_DISABLE_TELEMETRY": "1", **token, **launch.env})

    def check_tokenizer(self, folder: str | None = None) -> None:
        """Before the model loads, refuse a mode for which the client would lack a tokenizer or a chat template."""
        for mode in filter(self.engine.needs_tokenizer, self.modes):
            from airflow_llm_provider.models.tokenizer import load_tokenizer  # It is slow to import, and seldom needed.

            tokenizer = load_tokenizer(self.endpoint(folder=folder))
            if mode == "chat":
                tokenizer.template()


@dataclass(kw_only=True)
class Runtime(Component, ABC):
    """A place where an engine runs. A subclass is a dataclass with a ``kind``, whose fields are its options."""

    #: Whether the engine sees the worker's files, so that a model's path is a path on the worker.
    shares_files: ClassVar[bool] = False

    @abstractmethod
    def replicas(self, deployment: Deployment) -> AbstractAsyncContextManager[Sequence[Replica]]:
        """Reserve a place for each replica, and give them without starting them.

        The replicas have been stopped when the block ends, which is the time to give their places back.
        """

    def check(self, engine: Servable) -> None:
        """Refuse options that can't work. This contacts nothing, and may be called on another machine."""
        if not engine.accelerators:
            raise InvalidJob(f"{engine.name} can't be started. Give it runtime=Remote(url=...) or Remote(conn_id=...).")
        engine.check_launch(getattr(self, "command", None))

    def check_nodes(self, engine: Servable) -> None:
        """Refuse a replica of several nodes, unless it can start one."""
        raise InvalidJob(
            f"The runtime {type(self).__name__} can't start a replica on {engine.nodes} machines. Use Kubernetes, "
            "Slurm, or SSH with a list of hosts, or leave nodes out."
        )

    def describe(self, deployment: Deployment) -> str:
        """Say what would be started, for ``airflow-llm check``."""
        return f"{deployment.engine.kind}, on the runtime {self.kind}"

    def rate_limits(self) -> tuple[float | None, float | None]:
        """Return the most requests, and the most tokens, that its replicas may be sent in a minute, all together."""
        return None, None

    def addresses(self, deployment: Deployment) -> Sequence[str]:
        """Return the addresses of the servers, if they are running already."""
        return ()

    def identify(self, deployment: Deployment) -> str | None:
        """Say which weights the model's name stands for today, or return None if they can't be seen from here."""
        revision, env = deployment.engine.revision, getattr(self, "env", {}) if self.shares_files else {}
        cache = env.get("HF_HUB_CACHE") or (f"{env['HF_HOME']}/hub" if env.get("HF_HOME") else None)
        return weights.identify(deployment.model, revision, deployment.hub_token, deployment.store_login, cache)

    def hash_files(self, deployment: Deployment, paths: Sequence[str]) -> Mapping[str, dict[str, str] | None]:
        """Hash each path's files where the engine will see them. None stands for what can't be seen. This blocks."""
        return {path: hash_files(normalise(path)) if self.shares_files else None for path in paths}

    def program(self) -> dict[str, Any]:
        """Return those of its options that can hold a model or a quantisation. Under the defaults there are none.

        A variable with a name of its own may still be a secret, so this is to be hashed, and never shown.
        """
        env = {name: value for name, value in getattr(self, "env", {}).items() if not _CHOOSES_NO_MODEL.fullmatch(name)}
        options = {"command": getattr(self, "command", None), "image": getattr(self, "image", None), "env": env}
        return {name: value for name, value in options.items() if value}


def refuse_exposed(engine: Servable, trusted_network: bool) -> None:
    """Refuse to start an engine that would answer anyone, outside a container with a network of its own."""
    if engine.exposed and not trusted_network:
        raise InvalidJob(
            f"{engine.name} listens on every interface, without a key, and can't be told not to. {CLOSE_IT}"
        )


def sample_placement(engine: Servable, image: str | None = None) -> Placement:
    """Make up a placement, to look at an engine's command before it has a port or devices."""
    devices = 1 if engine.tensor_parallel == "auto" else engine.tensor_parallel
    head = Peers(rank=0, address="HEAD", head_address="HEAD", head_port=20_002, variables={})
    return Placement(
        model=str(engine.model),
        revision=engine.revision,
        host="127.0.0.1",
        port=engine.fixed_port() or 20_000,
        spare_port=20_001,
        api_key="",
        accelerator="gpu" if "gpu" in engine.accelerators else "tpu",
        devices=tuple(range(devices)),
        tensor_parallel=devices,
        scratch="SCRATCH",
        image=image,
        peers=head if engine.nodes > 1 else None,
    )


def describe_command(engine: Servable, command: Sequence[str] | None, where: str, image: str | None = None) -> str:
    launch = engine.launch(sample_placement(engine, image))
    words = [word if "\n" not in word else "..." for word in (*(command or launch.program), *launch.args)]
    first = f" That is the first of a replica's {engine.nodes} nodes." if engine.nodes > 1 else ""
    return f"{shlex.join(words)}\n  {where}.{first} The port and the devices are chosen at the start."
