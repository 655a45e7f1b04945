"""Turns a reply of the Messages API into an answer or an error."""

from collections.abc import Mapping
from typing import Any

import msgspec

from airflow_llm_provider.errors import NoAnswer
from airflow_llm_provider.protocols.decoding import decode, json_or_text
from airflow_llm_provider.protocols.openai_replies import Call, Choice, Function, Message, Reply
from airflow_llm_provider.protocols.usage import Usage
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, RowError

# With these it says that what it has sent is no answer.
_UNFINISHED = {
    "pause_turn": "Anthropic paused the turn while its own tools were at work, and the provider doesn't resume one.",
    "schema_enforcement_failed": "Anthropic couldn't hold the model to the schema of the answer or of a strict tool.",
}


class _Block(msgspec.Struct):
    type: str
    text: str = ""
    thinking: str = ""
    signature: str = ""
    data: str = ""
    id: str | None = None
    name: str | None = None
    input: Any = None

    def as_thought(self) -> dict[str, str]:
        if self.type == "thinking":
            return {"type": self.type, "thinking": self.thinking, "signature": self.signature}
        return {"type": self.type, "data": self.data}


class _StopDetails(msgspec.Struct):
    explanation: str | None = None


class _Message(msgspec.Struct):
    content: list[_Block]
    stop_reason: str | None = None
    stop_details: _StopDetails | None = None
    usage: Usage = msgspec.field(default_factory=Usage)
    model: str | None = None


def read_message(data: bytes, headers: Mapping[str, str], request: object) -> Answer | ErrorReply:
    """Read a successful reply, or the message or the error of a batch's result. ``request`` is the body it answers."""
    try:
        reply = decode(data, _Message)
    except NoAnswer:
        return ErrorReply.parse(200, json_or_text(data), headers, request)
    if problem := _UNFINISHED.get(reply.stop_reason or ""):
        return reply.usage.billed(error=RowError("invalid_output", problem), model=reply.model)
    blocks, explanation = reply.content, reply.stop_details and reply.stop_details.explanation
    # The last call of an answer that was cut off may lack some of its arguments, and still be valid JSON.
    whole = blocks if reply.stop_reason in ("tool_use", "end_turn") else blocks[:-1]
    message = Message(
        content="".join(block.text for block in blocks if block.type == "text"),
        reasoning="\n\n".join(filter(None, (block.thinking for block in blocks))),
        refusal=(explanation or "The model refused to answer.") if reply.stop_reason == "refusal" else None,
        tool_calls=[Call(Function(it.name, it.input or {}), it.id) for it in whole if it.type == "tool_use"],
    )
    choice = Choice(message=message, finish_reason=reply.stop_reason)
    if not (reply.stop_reason and (answer := Reply([choice], reply.usage, model=reply.model).answer())):
        return ErrorReply(502, f"Its stop_reason is {reply.stop_reason!r}.", "HTTP 200", billed=reply.usage.billed())
    thoughts = [block.as_thought() for block in blocks if block.type in ("thinking", "redacted_thinking")]
    wanted_back = {"thinking_blocks": thoughts} if thoughts and answer.tool_calls else None
    return msgspec.structs.replace(answer, message_fields=wanted_back)
