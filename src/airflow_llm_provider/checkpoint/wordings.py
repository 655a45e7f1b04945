"""Remembers how a function words its prompts, so that a refusal can show what a row was asked before.

A destination stores no prompts, only their digests. A *wording* is a prompt with the row's values taken out. Put back
in, they give a prompt that can be checked against a digest. This serves messages alone, and decides nothing.
"""

import contextlib
import json
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.plan import FORMAT_VERSION
from airflow_llm_provider.checkpoint.tries import RUNS

WORDINGS = f"{RUNS}/wordings.json"

_MOST_FOR_A_PART, _MOST_CHARACTERS, _LONGEST = 16, 250_000, 20_000
# Unicode keeps this plane for private use. One of its characters stands for each value.
_FIRST_MARK, _MOST_VALUES = 0xF0000, 200


class _Stored(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    wordings: list[str]


class Wordings:
    """Making one reads those that the destination has. Threads may share it."""

    def __init__(self, destination: Destination) -> None:
        self._destination, self._known = destination, dict[str, None]()
        with contextlib.suppress(msgspec.DecodeError):
            stored = msgspec.json.decode(destination.read(WORDINGS) or b"", type=_Stored)
            self._known = dict.fromkeys(stored.wordings)
        self._saved = len(self._known)
        self._room = _MOST_CHARACTERS - sum(map(len, self._known))
        self._of_part: dict[str, int] = {}

    def note(self, part: str, prompt: object, values: Sequence[object]) -> None:
        if self._room <= 0 or (count := self._of_part.get(part, 0)) >= _MOST_FOR_A_PART:
            return
        wording = msgspec.json.encode(prompt).decode()
        for mark, text in sorted(_marked(values), key=lambda pair: -len(pair[1])):
            wording = wording.replace(text, mark)
        if wording not in self._known:
            self._of_part[part] = count + 1
            if len(wording) <= _LONGEST:
                self._known[wording] = None
                self._room -= len(wording)

    def prompts(self, values: Sequence[object]) -> Iterator[Any]:
        """Yield each prompt that a row with these values may have been asked."""
        texts = {ord(mark): text for mark, text in _marked(values)}
        for wording in self._known:
            with contextlib.suppress(ValueError):
                yield json.loads(wording.translate(texts))

    def save(self) -> None:
        if len(known := list(self._known)) > self._saved:
            self._destination.write(WORDINGS, msgspec.json.encode(_Stored(wordings=known)))
            self._saved = len(known)


def _marked(values: Sequence[object]) -> list[tuple[str, str]]:
    """Pair each text or number, as it would stand inside a JSON string, with its mark."""
    return [
        (chr(mark), json.dumps(str(value), ensure_ascii=False)[1:-1])
        for mark, value in enumerate(values[:_MOST_VALUES], _FIRST_MARK)
        if isinstance(value, str | int | float) and value != ""
    ]
