"""The replies of OpenAI's protocol, with the spellings that other servers have added."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Mapping
from typing import Any

import msgspec

from airflow_llm_provider.errors import NoAnswer
from airflow_llm_provider.protocols.decoding import decode, json_or_text
from airflow_llm_provider.protocols.usage import Usage, billed_in
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, RowError, TokenLogprob, ToolCall

_FINISH_REASONS = {
    "stop": "stop",
    "eos_token": "stop",
    "stop_sequence": "stop",
    "end_turn": "stop",
    "length": "length",
    "model_length": "length",
    "max_tokens": "length",
    "max_output_tokens": "length",
    "model_context_window_exceeded": "length",
    "tool_calls": "tool_calls",
    "tool_use": "tool_calls",
    "function_call": "tool_calls",
}
#: These mean that the server broke the answer off. The last is DeepSeek's.
_BROKEN_OFF = ("abort", "error", "insufficient_system_resource")
# Gemini adds its reason, as in "content_filter: PROHIBITED_CONTENT", and gateways pass on a service's own word.
_FILTERED = re.compile("content_filter|safety|recitation|prohibited|blocklist|guardrail|sensitive|refusal")
# A model that calls a tool wants these fields of its message back with the result.
_THOUGHTS = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")
# An answer has thousands of alternatives, which all share this empty list.
_NO_TOP: list[TokenLogprob] = []
_NO_USAGE = Usage()


class Function(msgspec.Struct):
    name: str | None = None
    arguments: Any = None


class Call(msgspec.Struct):
    function: Function
    id: str | None = None
    extra_content: dict[str, Any] | None = None

    def tool_call(self) -> ToolCall:
        arguments = self.function.arguments
        if not isinstance(arguments, str | None):
            arguments = msgspec.json.encode(arguments).decode()
        return ToolCall(self.id, self.function.name, arguments, self.extra_content)


class ContentPart(msgspec.Struct):
    """A piece of a message's content. Mistral gives the reasoning as a piece that has pieces of its own."""

    type: str = "text"
    text: str | None = None
    thinking: str | list[ContentPart] | None = None


class Message(msgspec.Struct):
    content: str | list[ContentPart] | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    refusal: str | None = None
    tool_calls: list[Call] | None = None
    extra_content: Any = None
    reasoning_details: Any = None
    thinking_blocks: Any = None

    def wanted_back(self) -> dict[str, Any] | None:
        names = ("extra_content", *(_THOUGHTS if self.tool_calls else ()))
        return {name: value for name in names if (value := getattr(self, name))} or None

    def texts(self) -> tuple[str | None, str | None]:
        """Return the text and the reasoning."""
        reasoning = self.reasoning or self.reasoning_content
        if not isinstance(self.content, list):
            return self.content, reasoning or None
        thoughts = "".join(_text(part.thinking) or "" for part in self.content)
        return _text(self.content), reasoning or thoughts or None


def _text(content: str | list[ContentPart] | None) -> str | None:
    if not isinstance(content, list):
        return content
    texts = [part.text for part in content if part.type in ("text", "output_text") and part.text is not None]
    return "".join(texts) if texts else None


class Token(msgspec.Struct):
    token: str
    logprob: float | None = None
    top_logprobs: list[Token] | None = None

    def scored(self) -> TokenLogprob:
        top = [other.scored() for other in self.top_logprobs] if self.top_logprobs else _NO_TOP
        return TokenLogprob(sys.intern(self.token), self.logprob, top)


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
            TokenLogprob(token, logprob, [TokenLogprob(*other, _NO_TOP) for other in (top or {}).items()])
            for token, logprob, top in zip(self.tokens, self.token_logprobs or (), tops, strict=False)
        ]


class Choice(msgspec.Struct):
    message: Message | None = None
    delta: Message | None = None
    text: str | None = None
    finish_reason: str | None = None
    logprobs: Logprobs | None = None
    error: Any = None


class Reply(msgspec.Struct):
    """A whole reply, or one chunk of a streamed one."""

    choices: list[Choice | None] | None = None
    usage: Usage | None = None
    error: Any = None
    model: Any = None
    system_fingerprint: Any = None

    def answer(self) -> Answer | None:
        """Return the answer, which may hold a permanent error, or None if the server has failed to give one."""
        choice = self.choices[0] if self.choices else None
        if choice is None or self.error or choice.error:
            return None
        if (ended := (choice.finish_reason or "").lower()) in _BROKEN_OFF:
            return None
        message = choice.message or Message(content=choice.text)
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
        prompt_tokens, completion_tokens, cached_tokens, call_tokens = (self.usage or _NO_USAGE).counts()
        return Answer(
            text=text,
            finish_reason=finish_reason,
            prompt_tokens=prompt_tokens,
            completion_tokens=completion_tokens,
            cached_tokens=cached_tokens,
            call_tokens=call_tokens,
            reasoning=reasoning,
            tool_calls=[call.tool_call() for call in message.tool_calls] if message.tool_calls else None,
            logprobs=choice.logprobs.scored() if choice.logprobs else None,
            error=error,
            model=self.model or None,
            message_fields=message.wanted_back() if message.tool_calls or message.extra_content else None,
        )

    def complaint(self) -> object:
        """Return what the server says about a reply that has no answer, if anything."""
        choice = self.choices[0] if self.choices else None
        if self.error or choice is None:
            return self.error
        return choice.error or f"The reply holds no answer, and its finish_reason is {choice.finish_reason!r}."


def read_completion(data: bytes, headers: Mapping[str, str], request: object) -> Answer | ErrorReply:
    """Read a successful reply of the chat or the completion route. ``request`` is the body that it answers."""
    try:
        reply = decode(data, Reply)
    except NoAnswer as failure:
        return ErrorReply(200, str(failure), "HTTP 200", billed=billed_in(json_or_text(data)))
    if answer := reply.answer():
        return _unless_cut_by_ollama(answer, request) if reply.system_fingerprint == "fp_ollama" else answer
    error = ErrorReply.parse(200, reply.complaint() or json_or_text(data), headers, request)
    status = 502 if error.status == 200 and reply.choices else error.status  # The model began, and was broken off.
    return dataclasses.replace(error, status=status, billed=reply.usage.billed() if reply.usage else None)


def _unless_cut_by_ollama(answer: Answer, request: Any) -> Answer:
    """Ollama cuts a prompt on OpenAI's routes without saying so. A word has at least one token, which may show it."""
    texts = [message.get("content") for message in request.get("messages", ())] or [request.get("prompt")]
    words = sum(len(text.split()) for text in texts if isinstance(text, str))
    if not answer.prompt_tokens or answer.prompt_tokens >= words:
        return answer
    problem = f"Ollama has cut a prompt of {words:,} words to {answer.prompt_tokens:,} tokens. Raise its num_ctx."
    return Answer(error=RowError("too_long", problem)).with_cost_of(answer)
