"""The replies of OpenAI's protocol, with the spellings that other servers have added."""

from __future__ import annotations

import math
import re
from array import array
from base64 import b64decode
from typing import Any

import msgspec

from airflow_llm_provider.types import Answer, RowError, TokenLogprob, ToolCall

_FINISH_REASONS = {
    "stop": "stop",
    "eos_token": "stop",
    "stop_sequence": "stop",
    "end_turn": "stop",
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "tool_calls": "tool_calls",
    "function_call": "tool_calls",
}
#: These mean that the server broke the answer off. The last is DeepSeek's.
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
# Gemini adds its reason, as in "content_filter: PROHIBITED_CONTENT", and gateways pass on a service's own word.
_FILTERED = re.compile("content_filter|safety|recitation|prohibited|blocklist|guardrail|sensitive|refusal")


class Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class Call(msgspec.Struct):
    function: Function
    id: str | None = None

    def tool_call(self) -> ToolCall:
        arguments = self.function.arguments
        if not isinstance(arguments, str | None):
            arguments = msgspec.json.encode(arguments).decode()
        return ToolCall(self.id, self.function.name, arguments)


class Part(msgspec.Struct):
    """A piece of a message's content. Mistral gives the reasoning as a piece that has pieces of its own."""

    type: str = "text"
    text: str | None = None
    thinking: str | list[Part] | None = None


class Message(msgspec.Struct):
    content: str | list[Part] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[Call] | None = None

    def texts(self) -> tuple[str | None, str | None]:
        """Return the text and the reasoning."""
        reasoning = self.reasoning or self.reasoning_content
        if not isinstance(self.content, list):
            return self.content, reasoning or None
        thoughts = "".join(_text(part.thinking) or "" for part in self.content)
        return _text(self.content), reasoning or thoughts or None


def _text(content: str | list[Part] | None) -> str | None:
    if not isinstance(content, list):
        return content
    texts = [part.text for part in content if part.type in ("text", "output_text") and part.text is not None]
    return "".join(texts) if texts else None


class Token(msgspec.Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list[Token] | None = None

    def scored(self) -> TokenLogprob:
        return TokenLogprob(self.token, self.logprob, [other.scored() for other in self.top_logprobs or ()])


class Logprobs(msgspec.Struct):
    """Chat fills ``content``, and completions the three lists."""

    content: list[Token] | None = None
    tokens: list[str] | None = None
    token_logprobs: list[float | None] | None = None
    top_logprobs: list[dict[str, float | None] | None] | None = None

    def scored(self) -> list[TokenLogprob]:
        if not self.tokens:
            return [token.scored() for token in self.content or ()]
        tops = self.top_logprobs or [None] * len(self.tokens)
        return [
            TokenLogprob(token, logprob, [TokenLogprob(*other) for other in (top or {}).items()])
            for token, logprob, top in zip(self.tokens, self.token_logprobs or (), tops, strict=False)
        ]


class Choice(msgspec.Struct):
    message: Message | None = None
    delta: Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    error: Any = None


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None


class Reply(msgspec.Struct):
    """A whole reply, or one chunk of a streamed one."""

    choices: list[Choice | None] | None = None
    usage: Usage | None = None
    error: Any = None
    model: Any = None

    def answer(self) -> Answer | None:
        """Return the answer, which may hold a permanent error, or None if the server has failed to give one."""
        choice = self.choices[0] if self.choices else None
        if choice is None or self.error or choice.error:
            return None
        if (ended := (choice.finish_reason or "").lower()) in _BROKEN_OFF:
            return None
        message, usage = choice.message or Message(content=choice.text), self.usage or Usage()
        text, reasoning = message.texts()
        finish_reason, error = _FINISH_REASONS.get(ended), None
        if message.refusal or (not finish_reason and _FILTERED.search(ended)):
            error = RowError("rejected", message.refusal or "A content filter ended the answer.")
        elif (not text or (reasoning and text.isspace())) and not message.tool_calls and finish_reason != "length":
            if reasoning:
                error = RowError("invalid_output", "The model ended after its reasoning, without an answer.")
            elif not ended:
                return None
            elif text is None or finish_reason != "stop":
                error = RowError("invalid_output", f"The model ended with {choice.finish_reason!r}, and no text.")
        return Answer(
            text=text,
            finish_reason=finish_reason,
            prompt_tokens=usage.prompt_tokens,
            completion_tokens=usage.completion_tokens,
            cached_tokens=usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None,
            reasoning=reasoning,
            tool_calls=[call.tool_call() for call in message.tool_calls] if message.tool_calls else None,
            logprobs=choice.logprobs.scored() if choice.logprobs else None,
            error=error,
            model=self.model or None,
        )

    def complaint(self) -> object:
        """Return what the server says about a reply that has no answer, if anything."""
        choice = self.choices[0] if self.choices else None
        if self.error or choice is None:
            return self.error
        return choice.error or f"The reply holds no answer, and its finish_reason is {choice.finish_reason!r}."


class Embedding(msgspec.Struct):
    embedding: str | list[float | None] | None = None
    #: Gemini leaves it out where it is 0.
    index: int | None = None

    def packed(self) -> bytes:
        """Return the vector as float32 values, or nothing if it is cut or holds a value that isn't finite."""
        try:
            if isinstance(self.embedding, str):
                values = array("f", b64decode(self.embedding))
            else:
                values = array("f", (math.nan if value is None else value for value in self.embedding or ()))
        except ValueError:
            return b""
        return values.tobytes() if math.isfinite(sum(values)) else b""


class Embeddings(msgspec.Struct):
    data: list[Embedding] | None = None
    usage: Usage | None = None
    model: Any = None

    def answers(self, texts: int) -> list[Answer] | None:
        """Return an answer for each text, or None unless there is exactly one vector for each."""
        items = self.data or []
        vectors = {place if item.index is None else item.index: item.packed() for place, item in enumerate(items)}
        if len(items) != texts or vectors.keys() != set(range(texts)):
            return None
        whole = max(1, *map(len, vectors.values()))
        broken = Answer(error=RowError("invalid_output", "The embedding is empty, cut short, or not all finite."))
        first, *rest = (
            Answer(embedding=vectors[n], model=self.model) if len(vectors[n]) == whole else broken for n in range(texts)
        )
        # Usage covers the whole call, so a row's share is known only when it went alone.
        counted = {"call_tokens" if rest else "prompt_tokens": self.usage.prompt_tokens if self.usage else None}
        return [msgspec.structs.replace(first, **counted), *rest]
