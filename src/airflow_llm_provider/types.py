"""The plain values that the layers pass to each other."""

from __future__ import annotations

import hashlib
import io
import uuid
import wave
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, tzinfo
from typing import TYPE_CHECKING, Any, Literal, get_args

import msgspec

Accelerator = Literal["gpu", "tpu", "cpu"]
ErrorKind = Literal[
    "invalid_input", "too_long", "rejected", "invalid_output", "crashed_engine", "timeout", "unavailable", "step_failed"
]
if TYPE_CHECKING:
    _StoredKind = ErrorKind
else:
    _StoredKind = str  # A journal may hold a kind that a user's function made up, and must still open.
Limit = Literal["pause_at", "token_budget", "cost_budget"]
Message = dict[str, Any]

TRANSIENT_KINDS = frozenset({"timeout", "unavailable"})
#: The length of the key under which an answer is stored.
KEY_BYTES = 16
#: The fields of an ``Answer`` that say what was billed.
TOKEN_COUNTS = ("prompt_tokens", "completion_tokens", "cached_tokens", "call_tokens")

_ERROR_KINDS = frozenset(get_args(ErrorKind))
# What one ``TokenLogprob`` takes in memory, with its text and its number.
_LOGPROB_BYTES = 150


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
        if mode == "transcription":
            return cls.transcription(_hum(), sampling)
        if mode == "loglikelihood":
            return cls("completion", text, {**sampling, "max_tokens": 1})
        return cls(mode, [{"role": "user", "content": text}] if mode == "chat" else text, sampling)

    @classmethod
    def rerank(cls, query: str, document: str, sampling: Mapping[str, Any]) -> Request:
        """Make a request whose prompt is two messages, with the roles that rerankers' own templates use."""
        return cls("rerank", [{"role": "query", "content": query}, {"role": "document", "content": document}], sampling)

    @classmethod
    def transcription(cls, audio: bytes, sampling: Mapping[str, Any]) -> Request:
        """Make a request whose prompt is one message, which holds the content of an audio file."""
        return cls("transcription", [{"role": "audio", "content": audio}], sampling)

    @property
    def reply_bytes(self) -> int:
        """About the most that its answer can take in memory, judging by its own sampling."""
        options = {**self.sampling, **self.sampling.get("extra_body", {})}
        if self.mode == "embedding":
            return int(300 + 4 * (options.get("dimensions") or 4096))
        # On the completion route, a number in ``logprobs`` counts the alternatives.
        alternatives = options.get("top_logprobs") or options.get("logprobs")
        for_a_token = 4 + (_LOGPROB_BYTES * (1 + alternatives) if alternatives else 0)
        return int(300 + (options.get("max_completion_tokens") or options.get("max_tokens") or 0) * for_a_token)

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
        return [] if self.mode == "transcription" else [str(message.get("content")) for message in self.prompt]


def _hum() -> bytes:
    """Make a WAV file of half a second, since a server that transcribes can't be asked with text."""
    with io.BytesIO() as file:
        with wave.open(file, "wb") as sound:
            sound.setparams((1, 2, 16_000, 0, "NONE", ""))
            sound.writeframes(array("h", [500] * 40 + [-500] * 40).tobytes() * 100)
        return file.getvalue()


def is_token_ids(value: object) -> bool:
    """Say whether a prompt or a continuation is a list of token ids."""
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


class RowError(msgspec.Struct, frozen=True, gc=False):
    """Why a row has no answer."""

    #: Any word that is no ``ErrorKind`` becomes ``step_failed``, and goes in front of the message.
    kind: _StoredKind
    message: str

    def __post_init__(self) -> None:
        """Users' code makes these too, and whatever it passes must be fit to be stored and read back."""
        kind, message = str(self.kind), str(self.message)
        if kind not in _ERROR_KINDS:
            kind, message = "step_failed", f"{kind[:100]}: {message}"
        msgspec.structs.force_setattr(self, "kind", kind)
        msgspec.structs.force_setattr(self, "message", message.encode(errors="replace").decode())

    @property
    def transient(self) -> bool:
        """Whether asking again, with nothing changed, may help."""
        return self.kind in TRANSIENT_KINDS


class ToolCall(msgspec.Struct, frozen=True, omit_defaults=True, gc=False):
    id: str | None
    name: str | None
    arguments: str | None
    #: What the server wants back with the call in the next turn, such as Gemini's signature.
    extra_content: dict[str, Any] | None = None

    def as_sent(self) -> dict[str, Any]:
        """Return the call as it stands in a message."""
        call = {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": self.arguments or "{}"}}
        return call | {"extra_content": self.extra_content} if self.extra_content else call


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
    #: Billed prompt tokens that aren't in ``prompt_tokens``, such as its estimated share of a call for many embeddings.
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
    #: Further fields of the reply's message that the server wants back in the next turn, such as signed thinking.
    message_fields: dict[str, Any] | None = None
    #: In ``transcription`` mode, the seconds of audio that were billed.
    audio_seconds: float | None = None
    #: In a job's results, the further keys under which the row has answers among the calls or in a cache, joined.
    used: bytes | None = None
    #: In a cache, the destination whose job paid for it. Among a destination's calls, the id of the row that did.
    origin: str | None = None

    @property
    def message(self) -> Message:
        """The whole answer as the assistant's turn, to add to a conversation."""
        calls = {"tool_calls": [call.as_sent() for call in self.tool_calls]} if self.tool_calls else {}
        return {"role": "assistant", "content": self.text or "", **calls, **(self.message_fields or {})}

    def with_cost_of(self, *others: Answer) -> Answer:
        """Return this answer, with all that the others were billed for added to its counts."""
        sums = {}
        for name in (*TOKEN_COUNTS, "audio_seconds"):
            if counts := [count for one in (self, *others) if (count := getattr(one, name)) is not None]:
                sums[name] = sum(counts)
        return msgspec.structs.replace(self, **sums)

    @property
    def size(self) -> int:
        """About how many bytes it takes in memory."""
        size = 250 + self.text.__sizeof__() + len(self.embedding or b"")
        if self.reasoning or self.error:
            size += self.reasoning.__sizeof__() + (len(self.error.message) if self.error else 0)
        if self.tool_calls or self.message_fields:
            size += len(msgspec.json.encode((self.tool_calls, self.message_fields)))
        if self.scores or self.loglikelihoods:
            size += 32 * len(self.scores or self.loglikelihoods or ())
        return size + _LOGPROB_BYTES * sum(1 + len(token.top) for token in self.logprobs) if self.logprobs else size

    @property
    def vector(self) -> list[float] | None:
        """The embedding as numbers."""
        return None if self.embedding is None else array("f", self.embedding).tolist()


class Bill(msgspec.Struct, gc=False):
    """What requests were billed for."""

    prompt_tokens: int = 0
    #: Those of the prompt tokens that the engine had in its prefix cache.
    cached_tokens: int = 0
    completion_tokens: int = 0
    audio_seconds: float = 0

    @classmethod
    def stated(cls, answers: Iterable[Answer]) -> Bill:
        """Add up what the server says it has billed."""
        bill = cls()
        for one in answers:
            bill.prompt_tokens += (one.prompt_tokens or 0) + (one.call_tokens or 0)
            bill.cached_tokens += one.cached_tokens or 0
            bill.completion_tokens += one.completion_tokens or 0
            bill.audio_seconds += one.audio_seconds or 0
        return bill

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens

    def add(self, other: Bill) -> None:
        self.prompt_tokens += other.prompt_tokens
        self.cached_tokens += other.cached_tokens
        self.completion_tokens += other.completion_tokens
        self.audio_seconds += other.audio_seconds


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
    #: The index of a mapped task's instance.
    map_index: int | None = None
    #: Tells a mapped task's instances of this one's destinations, and returns all that they have told of. It blocks.
    meet: Callable[[list[dict[str, Any]]], list[dict[str, Any]]] | None = None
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
class Peers:
    """How one node of a replica finds the others."""

    #: This node's number. The first, 0, is the head, which serves the requests.
    rank: int
    #: Where the others reach this node.
    address: str
    #: Where all of them meet.
    head_address: str
    head_port: int
    #: The environment that keeps Gloo and NCCL to the right network interface.
    variables: Mapping[str, str | None]


@dataclass(frozen=True, kw_only=True)
class Placement:
    """Where one replica, or one of its nodes, is to run, as the engine itself will see it."""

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
    #: Set if the replica has several nodes.
    peers: Peers | None = None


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
    #: Where the key is a token that expires, this gets a new one. It blocks.
    renew_key: Callable[[], str] | None = field(default=None, repr=False)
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
