"""Decodes the JSON of a reply, however badly it is written."""

import json
import re
from typing import TypeVar

import msgspec

from airflow_llm_provider.errors import NoAnswer

T = TypeVar("T")

_SURROGATES = re.compile("[\ud800-\udfff]")


def decode(data: bytes, shape: type[T]) -> T:
    """Decode a reply as a typed value. Broken text becomes U+FFFD, and a number that isn't finite becomes None."""
    try:
        try:
            return msgspec.json.decode(data, type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError):
            loose = json.loads(data.decode("utf-8-sig", "replace"), parse_constant=lambda _: None)
            mended = _SURROGATES.sub("\ufffd", json.dumps(loose, ensure_ascii=False))
            return msgspec.json.decode(mended, type=shape, strict=False)
    except (ValueError, RecursionError, msgspec.DecodeError) as error:
        raise NoAnswer(f"The reply is not what the protocol says ({error}): {data[:200]!r}") from error


def json_or_text(data: bytes) -> object:
    try:
        return decode(data, object)
    except NoAnswer:
        return data.decode(errors="replace").strip()
