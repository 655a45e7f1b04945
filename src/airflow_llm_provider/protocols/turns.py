"""Reads the pieces of a message in OpenAI's form, for the protocols that write them in another way."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from airflow_llm_provider.errors import RowFailed

_DATA_URL = re.compile(r"data:([^,;]*)[^,]{0,200};base64,")


def inline_data(url: str) -> tuple[str, str] | None:
    """Return the media type and the base64 text of a ``data:`` URL, or None for any other address."""
    return (found[1], url[found.end() :]) if (found := _DATA_URL.match(url)) else None


def arguments_of(call: Any) -> tuple[Any, str, dict[str, Any]]:
    """Return a tool call's id, its tool's name, and its arguments as an object."""
    match call:
        case {"function": {"name": str(name), **function}}:
            arguments = function.get("arguments") or {}
            with suppress(msgspec.DecodeError, RecursionError):
                arguments = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
            if isinstance(arguments, dict):
                return call.get("id"), name, arguments
    raise RowFailed("invalid_input", f"A tool call needs a name, and an object as its arguments: {call!r:.200}")
