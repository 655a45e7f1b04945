"""The plain values that the layers pass to each other."""

from __future__ import annotations

import hashlib
import uuid
from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import Any, Literal

import msgspec

Accelerator = Literal["gpu", "tpu", "cpu"]
ErrorKind = Literal[
    "invalid_input", "too_long", "rejected", "invalid_output", "crashed_engine", "timeout", "unavailable", "step_failed"
]
Limit = Literal["pause_at", "token_budget"]
Message = dict[str, Any]

TRANSIENT_KINDS = frozenset({"timeout", "unavailable"})
#: The length of the key under which an answer is stored.
KEY_BYTES = 16


class Request(msgspec.Struct, frozen=True, gc=False):
    """One request to an engine."""

    #: The name of the client's method that sends it, such as ``chat``.
    mode: str
    #: Messages in ``chat`` mode. In the others it is text, or token ids for an engine that takes them.
    prompt: str | list[Any]
    #: Checked options under OpenAI's names. Many requests share one mapping, so nobody changes it.
    sampling: Mapping[str, Any]
    #: In ``loglikelihood`` mode, the text or the token ids to score after the prompt.
    continuation: str | list[int] | None = None
    #: What the result calls the continuation. It is not sent.
    label: str | None = None

    @classmethod
    def probe(cls, mode: str, sampling: Mapping[str, Any], text: str = "Hello") -> Request:
        """Make a request that holds no row's text, to see whether the engine serves this mode with these options."""
        if mode == "rerank":
            return cls.rerank(text, text, sampling)
        if mode == "loglikelihood":
            return cls("completion", text, {**sampling, "max_tokens": 1})
        return cls(mode, [{"role": "user", "content": text}] if mode == "chat" else text, sampling)

    @classmethod
    def rerank(cls, query: str, document: str, sampling: Mapping[str, Any]) -> Request:
        """Make a request whose prompt is two messages, with the roles that rerankers' own templates use."""
        return cls("rerank", [{"role": "query", "content": query}, {"role": "document", "content": document}], sampling)

    @property
    def deterministic(self) -> bool:
        """Whether two such requests may share one answer."""
        return not self.sampling.get("temperature") and not self.sampling.get("extra_body", {}).get("temperature")

    def digest(self, model: bytes) -> bytes:
        """Hash all that decides the answer: this request, and the identity of the ``model`` that is asked.

        Stored answers are found by this. The order of the keys in a schema or a tool counts, as the model sees it.
        """
        fields = (model, self.mode, self.prompt, sorted(self.sampling.items()), self.continuation, self.label)
        return hashlib.sha256(msgspec.msgpack.encode(fields)).digest()

    def texts(self) -> list[str]:
        """Return the prompt as texts that sort it beside the prompts with the same beginning."""
        if isinstance(self.prompt, str) or is_token_ids(self.prompt):
            return [str(self.prompt)]
        return [str(message.get("content")) for message in self.prompt]


def is_token_ids(value: object) -> bool:
    """Say whether a prompt or a continuation is a list of token ids."""
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


class RowError(msgspec.Struct, frozen=True, gc=False):
    """Why a row has no answer."""

    kind: ErrorKind
    message: str

    @property
    def transient(self) -> bool:
        """Whether asking again, with nothing changed, may help."""
        return self.kind in TRANSIENT_KINDS


class ToolCall(msgspec.Struct, frozen=True, gc=False):
    id: str | None
    name: str | None
    arguments: str | None


class TokenLogprob(msgspec.Struct, frozen=True, gc=False):
    token: str
    #: None where the engine gave no finite number.
    logprob: float | None
    top: list[TokenLogprob] = []


class Answer(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    """The result of a request or a row. What the engine didn't say is None. The journal stores these field names."""

    text: str | None = None
    finish_reason: str | None = None
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    cached_tokens: int | None = None
    reasoning: str | None = None
    tool_calls: list[ToolCall] | None = None
    logprobs: list[TokenLogprob] | None = None
    #: One from a client, and one for each choice in a row's result.
    loglikelihoods: list[float] | None = None
    #: For each continuation that was given as token ids, whether greedy decoding would have written it.
    greedy: list[bool] | None = None
    #: In ``classify`` mode, one for each of the model's labels. The likeliest label is the text.
    scores: list[float] | None = None
    #: In ``rerank`` mode, how well the prompt answers the query.
    score: float | None = None
    #: Packed float32 values, which take an eighth of the memory of a list.
    embedding: bytes | None = None
    #: Where several embeddings shared a call, the first has the prompt tokens of them all.
    call_tokens: int | None = None
    input_truncated: bool = False
    error: RowError | None = None
    #: For a steps function's call with a ``response_schema``, the value. It is an instance, for a pydantic model.
    parsed: Any = None
    #: In a steps function's result, how many calls the row made.
    calls: int | None = None
    #: In a job's results, the key of the requests that this answers, if the row made no further ones.
    key: bytes | None = None
    #: The name that the server gave the model in its reply. It is None for a server that we launched.
    model: str | None = None

    @property
    def size(self) -> int:
        """About how many bytes it takes in memory."""
        size = 300 + len(self.text or "") + len(self.reasoning or "") + len(self.embedding or b"")
        if self.tool_calls:
            size += sum(len(call.arguments or "") for call in self.tool_calls)
        return size + 150 * len(self.logprobs) * (1 + len(self.logprobs[0].top)) if self.logprobs else size

    @property
    def vector(self) -> list[float] | None:
        """The embedding as numbers."""
        return None if self.embedding is None else array("f", self.embedding).tolist()


@dataclass(frozen=True, kw_only=True)
class Login:
    """An Airflow Connection as plain values."""

    conn_id: str
    conn_type: str | None = None
    host: str | None = None
    port: int | None = None
    schema: str | None = None
    login: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    extra: Mapping[str, Any] = field(default_factory=dict, repr=False)


class StoredReport(msgspec.Struct, frozen=True):
    """Where a report is. A task's XCom holds this, and the API server reads it."""

    url: str
    conn_id: str | None
    #: This is what entitles a Dag's readers to the file. Whoever can edit an XCom can name any file, but can't know the
    #: digest of one that they couldn't already read.
    sha256: str


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    """A Dag run, or one command. All the tries and workers of a run share its limits."""

    #: It names a folder. A retry keeps it, and clearing the Dag run makes a new one.
    id: str
    started_at: datetime
    #: The Dag's time zone. None stands for the machine's.
    zone: tzinfo | None = None
    dag_id: str | None = None
    dag_run_id: str | None = None
    task_id: str | None = None
    try_number: int | None = None
    #: Whether the Dag run has ever been cleared.
    cleared: bool = False
    #: The task's page in Airflow's UI.
    task_url: str | None = None
    #: This is told where the run's report is, once that is written.
    on_report: Callable[[StoredReport], None] | None = None

    @classmethod
    def new(cls) -> RunInfo:
        """Describe a run that begins now, outside Airflow."""
        now = datetime.now(UTC)
        return cls(id=f"{now:%Y%m%dT%H%M%SZ}-{uuid.uuid4().hex[:8]}", started_at=now)


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one replica is to run, as the engine itself will see it."""

    #: A name on the hub, or a folder. Requests name the engine's own ``model``, which may differ from this.
    model: str
    revision: str | None
    host: str
    port: int
    #: The first of ``Engine.spare_ports`` further free ports, which follow ``port`` without a gap.
    spare_port: int
    api_key: str = field(repr=False)
    accelerator: Accelerator
    #: The leased devices, by the numbers under which the engine's machine or container knows them.
    devices: tuple[int, ...]
    tensor_parallel: int
    #: A private folder that is removed with the engine.
    scratch: str
    #: The container image, if the engine runs in one.
    image: str | None = None


@dataclass(frozen=True, kw_only=True)
class Launch:
    """How to start an engine."""

    #: The part of the command line that a runtime's ``command`` replaces. Found in the venv, then on PATH.
    program: Sequence[str]
    args: Sequence[str]
    #: Set over the inherited environment; None removes a variable. Secrets go here and never in ``args``.
    env: Mapping[str, str | None] = field(default_factory=dict, repr=False)


@dataclass(frozen=True, kw_only=True)
class Endpoint:
    """Where one replica listens."""

    url: str
    api_key: str | None = field(default=None, repr=False)
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    #: The URL of the HTTP proxy through which it is reached, with any login and password.
    proxy: str | None = field(default=None, repr=False)
    #: What to redact from its replies, besides the key and the headers that look like secrets.
    secrets: Sequence[str] = field(default=(), repr=False)
    #: Whether we started the server, so that it is known to have the engine's options.
    launched: bool = False
    #: What it runs on, where that is known.
    accelerator: Accelerator | None = None
    #: Where the first of its spare ports is reached, if we started it.
    spare_url: str | None = None
    #: For reading the model's tokenizer: its name on the hub or its folder, its revision, and the hub's token.
    tokenizer: str = ""
    revision: str | None = None
    hf_token: str | None = field(default=None, repr=False)


@dataclass(frozen=True, kw_only=True)
class EngineInfo:
    """What a ready engine says of itself."""

    version: str | None = None
    #: Tokens of prompt and answer together.
    context_length: int | None = None
    #: Requests beyond this many are refused.
    max_requests: int | None = None


@dataclass(frozen=True, kw_only=True)
class Load:
    """One reading of an engine's gauges."""

    running: int | None = None
    waiting: int | None = None
    #: The share of the KV cache in use, from 0 to 1.
    cache_usage: float | None = None
    #: Any counter that rises while the engine works.
    tokens: float | None = None
    #: The tokens that it has generated, with those of unfinished answers.
    generated: float | None = None
