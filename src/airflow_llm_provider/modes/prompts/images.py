"""Images in prompts. Bytes go in at once; an address is read only when its row is sent, which bounds the memory."""

import re
from base64 import b64encode
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.types import Message

MAX_FILE_BYTES = 64 << 20
_MEDIA = {"image_url": "image", "audio_url": "audio", "video_url": "video"}
#: For each medium, its formats, and how a file of each begins.
_FORMATS = {
    "image": {
        "image/png": rb"\x89PNG",
        "image/jpeg": rb"\xff\xd8\xff",
        "image/gif": rb"GIF8",
        "image/webp": rb"RIFF....WEBP",
        "image/bmp": rb"BM",
        "image/tiff": rb"II\*\x00|MM\x00\*",
        "image/avif": rb"....ftypavi[fs]",
    },
    "video": {"video/mp4": rb"....(?:ftyp|moov)", "video/webm": rb"\x1aE\xdf\xa3", "video/avi": rb"RIFF....AVI "},
    "audio": {
        "audio/wav": rb"RIFF....WAVE",
        "audio/mpeg": rb"ID3|\xff[\xe0-\xff]",
        "audio/flac": rb"fLaC",
        "audio/ogg": rb"OggS",
        "audio/mp4": rb"....ftyp",
        "audio/webm": rb"\x1aE\xdf\xa3",
    },
}
_STORED = "stored_image"


def with_images(values: list[Any], messages: list[Message]) -> list[Message]:
    """Put the images in front of the last message's text."""
    *earlier, last = messages
    if not (images := list(_parts(values))):
        raise RowFailed("invalid_input", "The row has no image.")
    content = last.get("content") or []
    text = [{"type": "text", "text": content}] if isinstance(content, str) else content
    if not isinstance(text, list):
        raise RowFailed("invalid_input", f"A message's content is text or a list, and this is {text!r:.100}.")
    return [*earlier, {**last, "content": [*images, *text]}]


def addresses(prompt: str | list[Any]) -> list[str]:
    """List the addresses of the images, and other media, that a prompt names and doesn't hold."""
    found: list[str] = []
    for turn in prompt if isinstance(prompt, list) else ():
        if _has_parts(turn):
            _filled(turn["content"], "", "", lambda address, _: found.append(address))
    return found


def with_contents(messages: Iterable[Any], content_of: Callable[[str, str], str]) -> list[Message]:
    """Copy a chat, with ``content_of(address, medium)`` in place of each address. A medium is a word like "image"."""
    return [
        {**turn, "content": _filled(turn["content"], "", "", content_of)} if _has_parts(turn) else turn
        for turn in messages
    ]


def _has_parts(turn: object) -> bool:
    return isinstance(turn, dict) and not isinstance(turn.get("content") or "", str)


def _filled(value: Any, name: str, medium: str, content_of: Callable[[str, str], object]) -> Any:
    if isinstance(value, list | tuple):
        return [_filled(item, name, medium, content_of) for item in value]
    if isinstance(value, dict):
        if value.get("type") == _STORED:
            value = {"type": "image_url", "image_url": {"url": value.get("url")}}
        return {key: _filled(inner, str(key), _MEDIA.get(key, medium), content_of) for key, inner in value.items()}
    is_address = isinstance(value, str) and name.endswith("url") and not value.startswith("data:")
    return content_of(value, medium) if is_address else value


def data_url(data: bytes, name: str, medium: str = "image") -> str:
    """Return a file's content as a prompt holds it."""
    if len(data) > MAX_FILE_BYTES:
        raise RowFailed("too_long", f"{name} is larger than {MAX_FILE_BYTES >> 20} MiB.")
    formats = _FORMATS.get(medium) or {kind: start for each in _FORMATS.values() for kind, start in each.items()}
    if not (kind := next((kind for kind, start in formats.items() if re.match(start, data, re.DOTALL)), None)):
        raise RowFailed("invalid_input", f"{name} is none of: {', '.join(kind.split('/')[1] for kind in formats)}.")
    return f"data:{kind};base64,{b64encode(data).decode()}"


def _parts(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for item in value:
            yield from _parts(item)
    elif isinstance(value, Mapping):  # As Hugging Face datasets store an image.
        yield from _parts(value.get("bytes") or value.get("path"))
    elif isinstance(value, bytes):
        yield {"type": "image_url", "image_url": {"url": data_url(value, "The row's image")}}
    elif isinstance(value, str) and value.startswith(("data:", "http://", "https://")):
        yield {"type": "image_url", "image_url": {"url": value}}
    elif value:
        yield {"type": _STORED, "url": str(value)}
