"""In ``chat`` mode, the model answers a conversation, which may hold images."""

from collections.abc import Mapping

import msgspec
import pyarrow as pa

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.base import Column, Sampling
from airflow_llm_provider.modes.completion import Completion
from airflow_llm_provider.modes.prompts.conversations import sendable
from airflow_llm_provider.modes.prompts.images import with_images
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.sources.schemas import without_nulls
from airflow_llm_provider.types import Message, Request

_TOOL_CALLS = pa.list_(pa.struct(dict.fromkeys(("id", "name", "arguments"), pa.string())))


class Chat(Completion):
    name = "chat"
    arguments = Completion.arguments | {"system", "image_columns"}
    sampling_options = Completion.sampling_options | {
        "chat_template_kwargs",
        "reasoning_effort",
        "tool_choice",
        "tools",
    }

    def own_columns(self) -> dict[str, Column]:
        return {"reasoning": Column(pa.string()), "tool_calls": Column(_TOOL_CALLS), **super().own_columns()}

    def requests(self, row: Row, prompt: object, sampling: Sampling) -> tuple[Request, ...]:
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else as_messages(prompt)
        if self.prompts.image_columns and (images := self.prompts.images(row)):
            messages = with_images(images, messages)
        if system := self.prompts.system:
            messages = _with_system(sendable(system.render(row)), messages)
        return (Request("chat", messages, sampling),)


def as_messages(value: object) -> list[Message]:
    if not isinstance(value, list | tuple) or not value:
        raise RowFailed("invalid_input", f"A prompt is text or a list of messages, and this is {value!r:.100}.")
    if not all(isinstance(message, Mapping) and message.get("role") for message in value):
        raise RowFailed("invalid_input", "Each message needs a role and a content.")
    try:
        messages: list[Message] = msgspec.to_builtins(without_nulls(value))
    except (TypeError, RecursionError) as error:
        raise RowFailed("invalid_input", f"The messages can't be written as JSON: {error}") from None
    if not any(message.get("content") for message in messages):
        raise RowFailed("invalid_input", "The messages are empty.")
    return messages


def _with_system(system: str, messages: list[Message]) -> list[Message]:
    """Put the job's system message first. It joins the row's own, since many chat templates allow only one."""
    first, *rest = messages
    if first["role"] == "system" and isinstance(first.get("content"), str):
        return [{**first, "content": f"{system}\n\n{first['content']}"}, *rest]
    return [{"role": "system", "content": system}, *messages]
