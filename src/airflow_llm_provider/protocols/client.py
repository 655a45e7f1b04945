"""The base class of every engine's client."""

from __future__ import annotations

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from msgspec.structs import astuple, replace

from airflow_llm_provider.errors import EngineRefused, NoAnswer, Overloaded, RowFailed, SuspectedRefusal
from airflow_llm_provider.redaction import Redactor
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import TOKEN_COUNTS, Answer, Endpoint, EngineInfo, Load, Request, RowError, ToolCall

if TYPE_CHECKING:
    from airflow_llm_provider.models.tokenizer import Tokenizer

T = TypeVar("T")

MAX_REPLY_BYTES = 64 * 2**20
_MAX_TOKENS = 2**31 - 1
_LONGEST_NAME = 500
# A server that is loading says so by its status. One that gives a probe only empty successes for this long won't mend.
_NO_ANSWER_SECONDS = 5


class Served(Protocol):
    """What a client needs to know of its engine."""

    modes: ClassVar[frozenset[str]]

    @property
    def model(self) -> object: ...


class Client(ABC):
    """Talks to one replica. It is made on the event loop, before the engine listens, and again after a restart.

    A client has no deadlines, retries or limits of its own. The dispatcher decides those, and cancels requests.
    Besides ``send``, a client has one method for each further mode of its engine, named after that mode.
    """

    #: How many tokens a probe asks for.
    probe_tokens = 1

    def __init__(self, engine: Served, endpoint: Endpoint) -> None:
        self.engine = engine
        self.endpoint = endpoint
        #: Rises with each streamed chunk, which shows that a slow engine still works.
        self.chunks = 0
        #: What probes have been billed for, until the dispatcher counts it.
        self.probed: list[Answer] = []
        self._secrets = [endpoint.api_key, *endpoint.secrets]
        self._redactor = Redactor(self._secrets, endpoint.headers)
        self._unanswered_since = math.inf
        self._last_name: str | None = None

    async def answer(self, requests: Sequence[Request]) -> list[Answer]:
        """Make one call, or raise ``RowFailed``, ``Overloaded`` or ``EngineRefused``. Only embeddings share a call.

        Every engine's answers and errors pass through here, and so this is where they are checked and redacted.
        """
        mode, adapter = requests[0].mode, requests[0].sampling.get("adapter")
        try:
            if mode == "embedding":
                return [self._checked(answer, adapter) for answer in await self.embedding(requests)]
            ask = self.send if mode in ("chat", "completion") else getattr(self, mode)
            return [self._checked(await ask(requests[0]), adapter)]
        except Exception as error:
            self.redact(error)
            if isinstance(error, RowFailed) and error.answer:
                error.answer = self._checked(error.answer, adapter)
            raise

    def hide(self, secret: str) -> None:
        """Redact one more secret from now on."""
        self._secrets.append(secret)
        self._redactor = Redactor(self._secrets, self.endpoint.headers)

    def redact(self, error: Exception) -> None:
        """Take the endpoint's secrets out of an error, in place."""
        self._redactor.error(error)
        if isinstance(error, RowFailed | SuspectedRefusal):
            error.error = RowError(error.error.kind, self._redactor.message(error.error.message))

    @abstractmethod
    async def send(self, request: Request) -> Answer:
        """Answer one ``chat`` or ``completion`` request."""

    async def embedding(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer several ``embedding`` requests in one call."""
        raise NotImplementedError

    async def count_tokens(self, request: Request) -> Answer:
        """Give the prompt's length in ``prompt_tokens``, as the engine counts it. ``truncate_column`` needs this."""
        raise NotImplementedError

    @abstractmethod
    async def healthy(self) -> bool:
        """Return False if the engine doesn't listen, or says that it is loading or broken. A busy engine is healthy."""

    @abstractmethod
    async def close(self) -> None:
        """Close the connections."""

    async def info(self) -> EngineInfo:
        """Ask the engine for its version and limits. This is called once it is healthy, before the first request."""
        return EngineInfo()

    async def load(self) -> Load | None:
        """Read the engine's gauges. Return None if it has none, or they can't be read just now."""
        return None

    async def probe(self, probes: Sequence[Request] = ()) -> Answer | None:
        """Succeed if the engine takes any one of these requests. Without a job's, it may take one in any mode."""
        failures: list[Exception] = []
        for request in probes or self.default_probes():
            try:
                return await self._probe(request)
            except (EngineRefused, RowFailed) as failure:
                if isinstance(failure, RowFailed) and failure.error.kind == "invalid_output":
                    return None  # So few tokens need not make an answer.
                failures.append(failure)
        if not all(isinstance(failure, NoAnswer) for failure in failures):
            self._unanswered_since = math.inf
        elif time.monotonic() - self._unanswered_since > _NO_ANSWER_SECONDS:
            refusal = EngineRefused(
                f"{self.endpoint.url} keeps replying to the prompt 'Hello' without an answer, so check the URL and "
                f"the job's mode. {failures[0]}"
            )
            refusal.retryable = True  # It may be a page that stands in for the server during an outage.
            raise refusal
        else:
            self._unanswered_since = min(self._unanswered_since, time.monotonic())
        raise failures[0]

    def default_probes(self) -> list[Request]:
        """Return the requests that show that the engine is ready, where no job says what it will be asked."""
        return [Request.probe("completion", {"max_tokens": 1, "temperature": 0})]

    async def with_tokenizer(self, work: Callable[[Tokenizer], T]) -> T:
        """Do some work with the model's tokenizer, off the event loop."""
        from airflow_llm_provider.models.tokenizer import load_tokenizer

        return await off_loop(lambda: work(load_tokenizer(self.endpoint)))

    async def _probe(self, request: Request) -> Answer:
        """Ask for very few tokens. Some options need more, such as a budget for thinking, and then the job's count."""
        if request.sampling.get("max_tokens", 0) > self.probe_tokens:
            short = replace(request, sampling={**request.sampling, "max_tokens": self.probe_tokens})
            try:
                return await self._billed(short)
            except RowFailed as failure:
                if isinstance(failure, Overloaded) or failure.error.kind == "invalid_output":
                    raise
        return await self._billed(request)

    async def _billed(self, probe: Request) -> Answer:
        try:
            (answer,) = await self.answer([probe])
        except RowFailed as failure:
            self.probed += [failure.answer] if failure.answer else []
            raise
        self.probed.append(answer)
        self._unanswered_since = math.inf
        return answer

    def _model_name(self, said: object) -> str | None:
        """A server that we launched only repeats the name that we gave it, and its weights are known anyway."""
        if self.endpoint.launched or not isinstance(said, str):
            return None
        return (self._redactor.answer(said) or "")[:_LONGEST_NAME] or None

    def _checked(self, answer: Answer, adapter: str | None = None) -> Answer:
        # Where no count is negative or too large, neither is their bitwise union.
        counts = (answer.prompt_tokens or 0) | (answer.completion_tokens or 0) | (answer.cached_tokens or 0)
        if not 0 <= counts | (answer.call_tokens or 0) <= _MAX_TOKENS:
            answer = _without_impossible_counts(answer)
        if adapter and answer.model == adapter:  # A server that repeats the adapter's name doesn't name its model.
            answer = replace(answer, model=None)
        elif answer.model is not None and answer.model != self._last_name:
            self._last_name = self._model_name(answer.model)
            answer = replace(answer, model=self._last_name)
        redact = self._redactor.answer
        text, reasoning, calls, error = answer.text, answer.reasoning, answer.tool_calls, answer.error
        if not (reasoning or calls or error or answer.message_fields) and redact(text) is text:
            return answer
        return replace(
            answer,
            text=redact(text),
            reasoning=redact(reasoning),
            tool_calls=calls and [self._checked_call(call) for call in calls],
            message_fields=self._storable(answer.message_fields),
            error=error and RowError(error.kind, self._redactor.message(error.message[:10_000])[:2000]),
        )

    def _checked_call(self, call: ToolCall) -> ToolCall:
        return ToolCall(*map(self._storable, astuple(call)))

    def _storable(self, value: Any) -> Any:
        """Redact what the server wants back as it is. The journal has no room for an integer of more than 64 bits."""
        if isinstance(value, dict):
            return {self._storable(name): self._storable(inner) for name, inner in value.items()}
        if isinstance(value, list):
            return list(map(self._storable, value))
        if isinstance(value, int) and not -(2**63) <= value < 2**64:
            return str(value)
        return self._redactor.answer(value) if isinstance(value, str) else value


def _without_impossible_counts(answer: Answer) -> Answer:
    """Take a negative count to mean "unknown". One that is too large is the row's error, and would spoil every sum."""
    for name in TOKEN_COUNTS:
        if (count := getattr(answer, name) or 0) > _MAX_TOKENS:
            error = RowError("invalid_output", f"The reply gives {name} as {count}, which can't be true.")
            answer = replace(answer, **{name: None}, error=error)
        elif count < 0:
            answer = replace(answer, **{name: None})
    return answer


def reply_too_large() -> RowFailed:
    return RowFailed(
        "invalid_output",
        f"The reply was given up at {MAX_REPLY_BYTES >> 20} MiB. Lower max_tokens or top_logprobs.",
    )


def cut_at_stop(answer: Answer, request: Request) -> Answer:
    """End the text before the first stop string. The token counts stay those of what the engine made."""
    text = answer.text or ""
    if found := [text.index(stop) for stop in request.sampling.get("stop", ()) if stop and stop in text]:
        return replace(answer, text=text[: min(found)], finish_reason="stop")
    return answer
