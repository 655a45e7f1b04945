"""The one table that says what a server's error means: a row has failed, the run must wait, or the run must stop."""

from __future__ import annotations

import contextlib
import functools
import math
import re
import time
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any, Literal

from airflow_llm_provider.errors import EngineRefused, NoAnswer, Overloaded, RowFailed, SuspectedRefusal
from airflow_llm_provider.protocols.usage import billed_in
from airflow_llm_provider.types import Answer, ErrorKind

_ANY, _CLIENT = range(1000), range(400, 500)
_KEY = "{url} refused the API key ({said}). Check the Connection's password."
_CREDIT = "{url} has no credit or quota left for this key ({said}). Finished rows are kept: top up, and run it again."
_ROUTE = "{url} doesn't serve {model!r} on this route ({said}). Check the model's name, the URL and the job's mode."
_NO_CREDIT = "insufficient_quota|credit balance is too low|reached your specified .{0,20}usage limits"
_NO_MODEL = r"pinned to|(invalid|unknown|not a valid) model|model \S+ (does not exist|not found)"
# An error under HTTP 200 may give its status only by name.
_NAMED_STATUSES = {
    429: "rate_limit|overloaded|RESOURCE_EXHAUSTED",
    401: "invalid_api_key|authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found|NotFound",
    400: "content_filter|content_policy|invalid_request|BadRequest|INVALID_ARGUMENT",
    500: "api_error|server_error|InternalServerError",
    504: "timeout_error",
}
# How vLLM, SGLang, llama.cpp, Ollama and the hosted services say that they have no room.
_BUSY = (
    "queue is full|(currently|server|too) busy|backlog limit|no slot available|overloaded|high demand|"
    "(at|over) capacity|too many (concurrent )?requests|slow down"
)


@dataclass(frozen=True)
class _Rule:
    statuses: Container[int]
    #: The kind of the row's error, or what the whole run does.
    verdict: ErrorKind | Literal["wait", "stop"]
    message: str = "{said}"
    #: A pattern for the error's ``code`` or ``type``, which a server never takes from a row.
    code: str = ""
    #: A pattern for the error's message. What the server only repeats from the request doesn't count.
    words: str = ""
    retry_after: bool = False
    #: Whether the run stops if a probe, which holds no row's text, is refused as well.
    suspect: bool = False


# The first rule that fits decides. None stops the run on words alone.
_TABLE = (
    _Rule({401}, "stop", _KEY),
    _Rule({402}, "stop", _CREDIT),
    _Rule({407}, "stop", "The proxy for {url} wants a password ({said}). Check the proxy's Connection."),
    _Rule(_ANY, "stop", _CREDIT, code="insufficient_quota|budget_exceeded|billing_hard_limit_reached"),
    _Rule({400, 429}, "unavailable", _CREDIT, words=_NO_CREDIT, suspect=True),
    _Rule({429}, "too_long", words="request too large"),
    _Rule({429, 529}, "wait"),
    _Rule({503}, "wait", retry_after=True),
    _Rule({200, 503}, "wait", words=_BUSY),
    _Rule({200}, "wait", words="is (currently )?loading|loading (the )?model"),
    _Rule({403}, "rejected", _KEY, suspect=True),
    _Rule({400}, "rejected", _KEY, words="valid API key|API key (not valid|expired)", suspect=True),  # Gemini
    _Rule({400}, "rejected", _KEY, code="no_db_connection", suspect=True),  # LiteLLM, for any but its master key
    _Rule({400, 404}, "rejected", _ROUTE, words=_NO_MODEL, suspect=True),
    _Rule({*range(300, 400), 404, 405, 501}, "unavailable", _ROUTE, suspect=True),
    _Rule(
        _ANY,
        "rejected",
        '{model} has no chat template ({said}). Use mode="completion".',
        words="must provide a chat template|chat_template is not set|not have a chat template|template not found",
        suspect=True,
    ),
    _Rule({408, 504}, "timeout"),
    _Rule({413}, "too_long"),
    _Rule(_ANY, "too_long", code="context_length_exceeded|string_above_max_length"),
    # FastDeploy 2, llama.cpp and Transformers give this status for a row that is too long.
    _Rule(
        {500},
        "too_long",
        words=r"Input text is too long|the limit max_model_len|is too large to process|The prompt has \d+ tokens",
    ),
    _Rule({424, *range(500, 1000)}, "unavailable"),
    _Rule(
        {400},
        "rejected",
        '{said} For a model that takes no temperature, set sampling={{"temperature": "default"}}.',
        words=r"unsupported \w+: .temperature|.temperature. (is|does) not support|n.t support temperature"
        r"|temperature.? (is deprecated|may only be set to 1)",
    ),
    _Rule(
        {400},
        "invalid_output",
        "{said} A model's reasoning counts towards sampling's max_tokens.",
        words="Could not finish the message because max_tokens",
    ),
    _Rule(_CLIENT, "rejected", words="array too long"),  # OpenAI says this of an option, such as its tools.
    _Rule(
        _CLIENT,
        "too_long",
        words=r"context.(length|size|window|limit)|maximum model length|max_model_len|too long|too many tokens"
        r"|longer than|must (have less than|be <=) \d+|The prompt has \d+ tokens"
        r"|exceeds the maximum number of tokens|exceeding max \d+ tokens",
    ),
    _Rule(_CLIENT, "rejected"),
    _Rule(_ANY, "unavailable"),
)
# A phrase is the request's own if the request has it together with this many of the words around it.
_NEIGHBOURS = 3


@dataclass(frozen=True)
class ErrorReply:
    """An error as a server gave it. Other protocols give their errors the nearest of HTTP's statuses."""

    status: int
    message: str
    #: What messages call the status, such as ``HTTP 429``.
    label: str
    code: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    #: The request's body, which the message may repeat.
    request: object = None
    #: The counts of what was billed all the same.
    billed: Answer | None = None

    @classmethod
    def parse(cls, status: int, body: Any, headers: Mapping[str, str], request: object) -> ErrorReply:
        """Read an error's decoded body, whichever of the usual shapes it has. Under 200, its own code is the status."""
        codes, found = [], body[0] if isinstance(body, list) and body else body  # Gemini wraps it in a list.
        while isinstance(found, dict):
            codes += [str(found[name]) for name in ("code", "status", "type") if found.get(name)]
            if not (inner := found.get("error") or found.get("message") or found.get("detail")):
                break
            # OpenRouter says only "Provider returned error", and has the provider's words beside that.
            raw = found["metadata"].get("raw") if isinstance(found.get("metadata"), dict) else None
            found = f"{inner}: {raw}" if raw else inner
        label = f"HTTP {status}"
        if status == 200 and (own := next(filter(None, map(_status_of, codes)), None)):
            status, label = own, f"Error {own} under HTTP 200"
        return cls(status, str(found), label, " ".join(codes), headers, request, billed_in(body))

    def verdict(self, url: str, model: object) -> Exception:
        """Return the exception that tells the dispatcher what to do."""
        rule = next(filter(self._fits, _TABLE))
        said = f"{self.label}: {self.message[:1000]}"
        message = rule.message.format(url=url, model=str(model), said=said)
        if rule.verdict == "stop":
            return EngineRefused(message)
        if rule.verdict == "wait":
            failure: RowFailed = Overloaded(message, self.retry_after)
        elif rule.suspect:
            return SuspectedRefusal(message, rule.verdict, said)
        elif self.status == 200 and rule is _TABLE[-1]:
            failure = NoAnswer(message)
        else:
            failure = RowFailed(rule.verdict, message)
        failure.answer = self.billed
        return failure

    @property
    def retry_after(self) -> float | None:
        """The seconds for which the server asks to be left alone, which it may give as a number or as a date."""
        for name, unit in (("Retry-After-Ms", 0.001), ("Retry-After", 1)):
            with contextlib.suppress(KeyError, ValueError):
                if math.isfinite(seconds := float(self.headers[name]) * unit):
                    return max(seconds, 0)
        with contextlib.suppress(KeyError, ValueError, OverflowError):
            return max(parsedate_to_datetime(self.headers["Retry-After"]).timestamp() - time.time(), 0)
        return None

    def _fits(self, rule: _Rule) -> bool:
        if self.status not in rule.statuses or (rule.retry_after and self.retry_after is None):
            return False
        if rule.code:
            return bool(re.search(rule.code, self.code))
        if not rule.words:
            return True
        found = list(re.finditer(rule.words, self.message, re.IGNORECASE))
        # A server's own words stand before or after what it repeats, which may hold the phrase thousands of times.
        return not all(map(self._is_echo, found[:10] + found[10:][-10:]))

    def _is_echo(self, found: re.Match[str]) -> bool:
        """Whether a phrase of the message comes from the request. Quotes, escapes and case are ignored."""
        start, end = found.span()
        # A phrase may begin or end within a word, so its neighbours are counted from the nearest gap.
        while start and self.message[start - 1].isalpha() and self.message[start - 2 : start - 1] != "\\":
            start -= 1
        while self.message[end : end + 1].isalnum():
            end += 1
        phrase = _words(self.message[start:end])
        before = _words(self.message[max(0, start - 200) : start])[-_NEIGHBOURS:]
        around = [*before, *phrase, *_words(self.message[end : end + 200])[:_NEIGHBOURS]]
        width = min(len(phrase) + _NEIGHBOURS, len(around))
        runs = [_joined(around[first : first + width]) for first in range(len(around) - width + 1)]
        return any(
            text in _joined(around) or any(run in text for run in runs)
            for text in self._request_texts
            if _joined(phrase) in text
        )

    @functools.cached_property
    def _request_texts(self) -> list[str]:
        return [_joined(_words(text)) for text in _strings(self.request)]


def _status_of(code: str) -> int | None:
    if re.fullmatch("[45][0-9][0-9]", code):
        return int(code)
    return next((status for status, words in _NAMED_STATUSES.items() if re.search(words, code)), None)


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(inner)


def _words(text: str) -> list[str]:
    """Split a text so that it gives the same words whether or not JSON has escaped it."""
    return re.findall("[a-z0-9]+", re.sub(r"\\+(u[0-9a-f]{4}|[nrt])", " ", text.lower()))


def _joined(words: list[str]) -> str:
    return f" {' '.join(words)} "
