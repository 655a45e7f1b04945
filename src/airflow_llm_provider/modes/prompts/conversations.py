"""Recognises a conversation by a row's own value, and makes a prompt fit to be sent."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec

from airflow_llm_provider.errors import RowFailed

#: ShareGPT's speakers, and their roles.
_ROLES = {
    "system": "system",
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "assistant", "model", "bing", "bard"), "assistant"),
}
_LIST_OF_OBJECTS = re.compile(r"\s*\[\s*\{")
_SURROGATE = re.compile("[\ud800-\udfff]")


def as_conversation(value: object, *, chat: bool) -> list[Any] | None:
    """Return the turns, if the value is a list of them. In a chat they may also be ShareGPT's, or be JSON text."""
    if chat and isinstance(value, str) and _LIST_OF_OBJECTS.match(value):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if not isinstance(value, list):
        return None
    objects = [item for item in value if isinstance(item, Mapping)]
    if any("role" in item and "content" in item for item in objects):
        return value
    shared = any("value" in item and str(item.get("from")).lower() in _ROLES for item in objects)
    return value if chat and (shared or not value) else None


def as_message(turn: Any) -> Any:
    """Give a turn OpenAI's form. What is no turn at all is left for the mode to refuse."""
    if not isinstance(turn, Mapping):
        return turn
    if not turn.get("role") and (speaker := turn.get("from")):
        if (role := _ROLES.get(str(speaker).lower())) is None:
            raise RowFailed("invalid_input", f"A turn is from {speaker!r:.50}, which is none of: {', '.join(_ROLES)}.")
        turn = {"role": role, "content": turn.get("value")}
    return {**turn, "content": str(turn["content"])} if type(turn.get("content")) in (int, float) else turn


def from_json(text: str, kind: type, column: str) -> Any:
    try:
        return msgspec.json.decode(text, type=kind)
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise RowFailed("invalid_input", f"{column} doesn't hold the JSON that it should: {error}") from None


def as_mapping(value: Any, column: str) -> dict[str, Any]:
    """Read a struct, JSON text, or an Arrow map, which comes as its pairs."""
    try:
        return dict(from_json(value, dict, column) if isinstance(value, str) else value)
    except (TypeError, ValueError):
        raise RowFailed("invalid_input", f"{column} must be a mapping, and is {value!r:.100}.") from None


def size_of(prompt: Any) -> int:
    """Return about how many bytes a prompt takes."""
    if (kind := type(prompt)) is dict:
        return sum([len(inner) if type(inner) is str else size_of(inner) for inner in prompt.values()])
    return sum(map(size_of, prompt)) if kind is list else len(prompt) if kind is str else 8


def sendable(value: Any) -> Any:
    """Return a prompt or a row's sampling in plain types, or fail the row if no request could hold it."""
    if type(value) is str and value.isascii():
        return value
    try:
        with suppress(TypeError, ValueError, OverflowError):
            msgspec.msgpack.encode(value, order="deterministic")
            if not isinstance(value, str) or type(value) is str:
                return value
        return _plain(value)
    except RecursionError:
        raise RowFailed("invalid_input", "The prompt is nested too deeply, or contains itself.") from None


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        # Half a surrogate pair becomes U+FFFD, since UTF-8 has no way to write it.
        text = str.__str__(value)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace") if _SURROGATE.search(text) else text
    if isinstance(value, Mapping):
        return {_plain(str(key)): _plain(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        raise RowFailed("invalid_input", "The row's request holds an integer that doesn't fit in 64 bits.")
    if hasattr(value, "tolist"):  # NumPy's arrays and numbers have this.
        return _plain(value.tolist())
    try:
        return msgspec.to_builtins(value)
    except (TypeError, ValueError):
        raise RowFailed("invalid_input", f"A request can't hold a {type(value).__name__}. Make it text.") from None
