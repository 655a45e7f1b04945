"""What a task may still ask of its engine, and what a call has cost."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec

from airflow_llm_provider.types import Answer, Bill, Limit, Request, is_token_ids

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


def bill_for(requests: Sequence[Request], answers: Sequence[Answer]) -> Bill:
    """Say what one call has cost. Tokens that the engine doesn't state are estimated."""
    first, mode = answers[0], requests[0].mode
    if mode == "count_tokens":
        return Bill()
    bill = Bill.stated(answers)
    if first.audio_seconds is not None:
        return bill
    if not bill.prompt_tokens:
        bill.prompt_tokens = sum(1 + prompt_bytes(request) // _BYTES_PER_TOKEN for request in requests)
    if first.completion_tokens is None and mode in ("chat", "completion") and not first.call_tokens:
        made = [first.text, first.reasoning, *(call.arguments for call in first.tool_calls or ())]
        bill.completion_tokens = sum(len(text or "") for text in made) // _BYTES_PER_TOKEN
    return bill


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
