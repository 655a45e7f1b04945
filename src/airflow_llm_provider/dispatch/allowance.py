"""What a task may still ask of its engine, and what a call has cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from airflow_llm_provider.types import Answer, Limit, Request, is_token_ids

_BYTES_PER_TOKEN = 4
# Hosted services count an image as about this much text, which is far less than its bytes suggest.
_IMAGE_BYTES = 4000
# A second of speech has some 32,000 bytes, and counts as a few tokens.
_AUDIO_BYTES_PER_BYTE = 1000


@dataclass
class Allowance:
    """All of a task's queues share one. Once a limit is reached, none of them sends another request."""

    paid_tokens: int = 0
    most_tokens: float = math.inf
    reached: Limit | None = None

    def pay(self, tokens: int) -> None:
        self.paid_tokens += tokens
        if self.paid_tokens >= self.most_tokens:
            self.reach("token_budget")

    def lower_to(self, tokens: int) -> None:
        self.most_tokens = min(self.most_tokens, tokens)
        self.pay(0)

    def reach(self, limit: Limit) -> None:
        self.reached = self.reached or limit


def stated_tokens(answers: Sequence[Answer]) -> int:
    """Add up the tokens that the server says it has billed."""
    return sum([(one.prompt_tokens or 0) + (one.completion_tokens or 0) + (one.call_tokens or 0) for one in answers])


def tokens_of(requests: Sequence[Request], answers: Sequence[Answer]) -> int:
    """Count the prompt and completion tokens of one call. What the engine doesn't say is estimated."""
    first = answers[0]
    if first.prompt_tokens and first.completion_tokens is not None and not first.call_tokens and len(answers) == 1:
        return first.prompt_tokens + first.completion_tokens
    if requests[0].mode == "count_tokens":
        return 0
    tokens = stated_tokens(answers)
    if first.audio_seconds is not None or any(one.call_tokens for one in answers):
        return tokens
    if not any(one.prompt_tokens for one in answers):
        tokens += sum(1 + prompt_bytes(request) // _BYTES_PER_TOKEN for request in requests)
    if first.completion_tokens is None and requests[0].mode in ("chat", "completion"):
        made = [first.text, first.reasoning, *(call.arguments for call in first.tool_calls or ())]
        tokens += sum(len(text or "") for text in made) // _BYTES_PER_TOKEN
    return tokens


def prompt_bytes(request: Request) -> int:
    """Return the size of a text that has about as many tokens as the request's prompt."""
    prompt = request.prompt
    if isinstance(prompt, str):
        return len(f"{prompt}{request.continuation or ''}".encode())
    if is_token_ids(prompt):
        return _BYTES_PER_TOKEN * (len(prompt) + len(request.continuation or ()))
    if request.mode == "transcription":
        return len(prompt[0]["content"]) // _AUDIO_BYTES_PER_BYTE
    size = len(msgspec.json.encode((prompt, request.sampling.get("tools"))))
    for message in prompt:
        for part in message["content"] if isinstance(message.get("content"), list) else ():
            if isinstance(part, dict) and part.get("type", "text") != "text":
                size += _IMAGE_BYTES - len(msgspec.json.encode(part))
    return size
