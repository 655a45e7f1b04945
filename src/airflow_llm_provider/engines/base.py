"""The base class of every engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, ClassVar, Literal

from airflow_llm_provider.component import Component
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.protocols.client import Client
from airflow_llm_provider.protocols.openai import OpenAIClient
from airflow_llm_provider.runtimes import Deployment, Process, Runtime
from airflow_llm_provider.types import Accelerator, Endpoint, Launch, Placement

#: Field metadata: the option changes what the model answers, so that results from before and after never mix.
CHANGES_ANSWERS = {"changes_answers": True}

_SECRET_FLAGS = {"--api-key", "--hf-token", "--admin-api-key", "hf-access-token"}
_MEANINGFUL_ON_REMOTE = {"model", "revision", "tokenizer", "runtime", "startup_timeout", "hf_conn_id"}


@dataclass(kw_only=True)
class Engine(Component):
    """A server for a model: its options, its command line, what it can do, and its client.

    :param model: A name on the Hugging Face Hub, a local folder, or a folder in object storage.
    :param revision: A branch, tag or commit on the Hub. Without it, a destination keeps the commit it first used.
    :param tokenizer: The tokenizer's name or folder, where it isn't the model's own.
    :param runtime: Where the engine runs. By default it is a ``Process`` on the worker.
    :param tensor_parallel: Devices for each replica, on each of its nodes. ``"auto"`` takes all that are free.
    :param nodes: Machines for each replica, among which the model's layers are divided. For vLLM and SGLang.
    :param replicas: Engines to start, each on devices of its own. ``"auto"`` fills the free devices.
    :param startup_timeout: Seconds to wait for the first answer.
    :param hf_conn_id: A Connection whose password is a Hugging Face token.
    :param model_conn_id: A Connection to the object store that holds the model.
    :param price: What ``input``, ``output`` and ``cached_input`` cost for a million tokens, and an ``audio_minute`` or
        an ``accelerator_hour``, in your currency. ``batch_discount`` is the share that a batch API takes off.
    :param args: Further flags, passed as they are.
    """

    modes: ClassVar[frozenset[str]] = frozenset({"chat", "completion"})
    #: The sampling options that it honours. Any other is refused before it starts.
    sampling: ClassVar[frozenset[str]] = frozenset({"max_tokens", "temperature", "top_p", "stop"})
    #: Whether sampling's temperature may be ``"default"``, which sends none.
    has_default_temperature: ClassVar[bool] = False
    #: Which of ``response_schema``, ``truncate_column`` and ``image_columns`` it can do.
    features: ClassVar[frozenset[str]] = frozenset()
    #: Whether a prompt may be a list of token ids, in ``completion`` and ``loglikelihood`` mode.
    takes_token_ids: ClassVar[bool] = False
    #: What it runs on. Empty for an engine that can only be remote.
    accelerators: ClassVar[frozenset[Accelerator]] = frozenset({"gpu", "cpu"})
    #: The makers' container image for each accelerator.
    images: ClassVar[Mapping[Accelerator, str]] = {}
    #: How to install it, for the error when its program is missing.
    install_hint: ClassVar[str] = ""
    #: How many ports it needs besides the one it serves on.
    spare_ports: ClassVar[int] = 0
    #: Whether it demands the key in ``Placement.api_key``.
    takes_api_key: ClassVar[bool] = False
    #: Whether it listens on every interface, without a key, whatever it is told.
    exposed: ClassVar[bool] = False
    #: Flags that we set, so that ``args`` must not, each with the option to use in its place, if any.
    reserved_flags: ClassVar[Mapping[str, str | None]] = {"--host": None, "--port": None}
    #: Whether ``tensor_parallel`` must divide the model's attention heads.
    splits_heads: ClassVar[bool] = False
    #: Whether a replica may have several nodes. ``launch`` is then called for each, with ``Placement.peers``.
    spans_machines: ClassVar[bool] = False
    #: Its own options that still mean something on a server that we don't start.
    remote_options: ClassVar[frozenset[str]] = frozenset()

    model: str | Path = field(metadata=CHANGES_ANSWERS)
    revision: str | None = None
    tokenizer: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    runtime: Runtime = field(default_factory=Process)
    tensor_parallel: int | Literal["auto"] = 1
    nodes: int = 1
    replicas: int | Literal["auto"] = 1
    startup_timeout: float = 1800
    hf_conn_id: str | None = None
    model_conn_id: str | None = None
    price: dict[str, float] | None = None
    args: list[str] = field(default_factory=list, metadata=CHANGES_ANSWERS)

    @property
    def name(self) -> str:
        """What messages call the engine."""
        return type(self).__name__

    def launch(self, placement: Placement) -> Launch:
        """Return the command line and environment that serve the model at ``placement``."""
        raise NotImplementedError

    def client(self, endpoint: Endpoint) -> Client:
        """Make the client for one replica. By default it uses OpenAI's routes."""
        return OpenAIClient(self, endpoint)

    def resolve(self) -> Engine:
        """Return the engine that these options stand for, where one class offers several."""
        return self

    def further_models(self) -> list[str]:
        """Name what it loads besides ``model``, such as a tokenizer or an adapter, each as ``model`` is named."""
        return [self.tokenizer] if self.tokenizer else []

    def fixed_port(self) -> int | None:
        """Return the port that it listens on, if it can't be given one."""
        return None

    def served_name(self, *, launched: bool) -> str:
        """Return the name by which requests ask for the model."""
        return str(self.model)

    def prepare(self, deployment: Deployment) -> Engine:
        """Before a start, refuse what the jobs or the model would fail at, and return the engine to start.

        This may block. The model's files may be unreadable here, since the engine may run on another machine.
        """
        return self

    def check_accelerator(self, accelerator: Accelerator, sampling: Mapping[str, Any]) -> None:
        """Refuse sampling that it honours only on other accelerators."""

    def needs_tokenizer(self, mode: str) -> bool:
        """Whether its client reads the model's tokenizer, to supply what the server lacks."""
        return False

    def check(self) -> None:
        """Refuse options that can't work together, or that would be ignored."""
        if not self.model or str(self.model).startswith("-"):
            raise InvalidJob(f"The engine's model is {self.model!r}. Give a name on the Hub or a folder.")
        for option in ("tensor_parallel", "nodes", "replicas", "startup_timeout"):
            if (number := getattr(self, option)) != "auto" and number <= 0:
                raise InvalidJob(f"The engine's {option} is {number}, and must be above 0.")
        Price.of(self.price)
        if self.tensor_parallel == self.replicas == "auto":
            raise InvalidJob('Only one of tensor_parallel and replicas can be "auto". Give the other a number.')
        if self.nodes > 1:
            self._check_nodes()
        for flag in (argument.split("=")[0].replace("_", "-") for argument in self.args):
            if flag in _SECRET_FLAGS:
                raise InvalidJob(f"{flag} would put a secret on a command line. Use a Connection or the environment.")
            if flag in self.reserved_flags:
                own = self.reserved_flags[flag]
                instead = f"Use {self.name}({own}=...) instead." if own else "Leave it out."
                raise InvalidJob(f"args holds {flag}, which the provider sets itself. {instead}")

    def _check_nodes(self) -> None:
        if not self.spans_machines:
            raise InvalidJob(f"{self.name} runs on one machine, so nodes must be 1. Use VLLM or SGLang for several.")
        if "auto" in (self.tensor_parallel, self.replicas):
            raise InvalidJob('With several nodes, tensor_parallel and replicas can\'t be "auto". Give them numbers.')
        self.runtime.check_nodes(self)

    def check_launch(self, command: Sequence[str] | None) -> None:
        """Refuse options with which it can't be started. ``command`` replaces its program, if the runtime has one."""

    def check_existing(self) -> None:
        """Refuse options that mean nothing for a server that is running already."""
        if ignored := sorted(self.chosen().keys() - _MEANINGFUL_ON_REMOTE - self.remote_options):
            raise InvalidJob(
                f"{self.name} would ignore {', '.join(ignored)} on a Remote runtime, where the server is running "
                "already. Set that on the server, and leave it out here."
            )

    def check_sampling(self, mode: str, sampling: Mapping[str, Any]) -> None:
        """Refuse a mode or sampling that it would not honour."""
        if mode not in self.modes:
            raise InvalidJob(f"{self.name} has no {mode!r} mode. It has: {', '.join(sorted(self.modes))}.")
        if sampling.get("temperature") == "default" and not self.has_default_temperature:
            raise InvalidJob(f'Only OpenAICompatible takes the temperature "default". Give {self.name} a number.')
        if ignored := sorted(sampling.keys() - self.sampling):
            raise InvalidJob(
                f"{self.name} would ignore the sampling option {', '.join(ignored)}. Leave that out, or use another "
                f"engine. It honours: {', '.join(sorted(self.sampling))}."
            )

    def chosen(self) -> dict[str, Any]:
        """Return the options that differ from their defaults. A later release's new option changes nothing here."""
        defaults = type(self)(model="", price=self.price)  # A price is no option of the server.
        return {name: value for name, value in vars(self).items() if value != getattr(defaults, name)}

    def identity(self) -> dict[str, Any]:
        """Return the kind, and those chosen options that change the answers."""
        matters = {option.name for option in fields(self) if option.metadata == CHANGES_ANSWERS}
        return {"kind": self.kind} | {name: value for name, value in self.chosen().items() if name in matters}


def flags(options: Mapping[str, object]) -> list[str]:
    """Write options as command-line flags. None and False are left out, and True stands alone."""
    words: list[str] = []
    for flag, value in options.items():
        if value is not None and value is not False:
            words += [flag] if value is True else [flag, str(value)]
    return words


def flag_value(args: Sequence[str], *names: str) -> str | None:
    """Return the word that follows the last of these flags, which is empty at the end. Without one, return None."""
    found = None
    for word, following in zip(args, [*args[1:], ""], strict=False):
        flag, joined, value = word.partition("=")
        if flag.replace("_", "-") in names:
            found = value if joined else following
    return found


def refuse_further_devices(args: Sequence[str], *names: str) -> None:
    """Refuse those flags that would multiply the devices which a replica needs."""
    for name in names:
        if (size := flag_value(args, name)) not in (None, "1"):
            raise InvalidJob(
                f"args holds {name} {size}, which needs more devices than a replica is given. Use replicas for "
                "several copies of the model, and tensor_parallel and nodes to split one."
            )
