"""A part says what each of its rows asked, so that its answers can be found again after the job or the rows change."""

from array import array
from typing import Self

import msgspec
import pyarrow as pa

from airflow_llm_provider.types import KEY_BYTES, Answer

_NO_KEY, _ERASED_KEY = bytes(KEY_BYTES), b"\xff" * KEY_BYTES
#: The result of a row that was erased. It keeps the row's place and number, and the part has no row for it.
ERASED = Answer(finish_reason="skipped", key=_ERASED_KEY)


def is_erased(answer: Answer) -> bool:
    return answer.key == _ERASED_KEY


def keys_of(answer: Answer) -> bytes:
    """Join the keys under which a result's answers may be stored."""
    return (answer.key or b"") + (answer.used or b"")


def split_keys(joined: bytes) -> list[bytes]:
    return [joined[start : start + KEY_BYTES] for start in range(0, len(joined), KEY_BYTES)]


class RowKeys(msgspec.Struct, frozen=True, omit_defaults=True):
    #: The part's columns that hold a field of ``Answer``, with its name.
    fields: dict[str, str]
    #: The rows' keys, one after another. A row that has none has zeros.
    keys: bytes
    #: The name under which a server answered, for each row at which it changes.
    models: dict[int, str | None] = {}
    #: The tokens of each call that several rows shared, at the first of them.
    call_tokens: dict[int, int] = {}
    #: The further keys of each row that has any, among the calls or in a cache.
    used: dict[int, bytes] = {}

    @classmethod
    def of(cls, answers: list[Answer], fields: dict[str, str]) -> Self:
        keys, names = [answer.key for answer in answers], [answer.model for answer in answers]
        return cls(
            fields,
            b"".join([key or _NO_KEY for key in keys]) if any(keys) else b"",
            {
                row: name
                for row, (before, name) in enumerate(zip([None, *names], names, strict=False))
                if name != before
            },
            {row: answer.call_tokens for row, answer in enumerate(answers) if answer.call_tokens},
            {row: answer.used for row, answer in enumerate(answers) if answer.used},
        )

    def joined(self) -> bytes:
        return b"".join([self.keys, *self.used.values()])

    def of_row(self, row: int) -> bytes:
        return self.keys[row * KEY_BYTES : (row + 1) * KEY_BYTES] + self.used.get(row, b"")

    def erased_rows(self) -> list[int]:
        keys = split_keys(self.keys) if _ERASED_KEY in self.keys else ()
        return [row for row, key in enumerate(keys) if key == _ERASED_KEY]

    def stored_rows(self, count: int) -> list[int]:
        """Return the number of each of the ``count`` rows that the part's table has."""
        erased = set(self.erased_rows())
        return [row for row in range(count + len(erased)) if row not in erased]

    def answers(self, table: pa.Table) -> list[Answer]:
        rows = table.select(list(self.fields)).rename_columns(list(self.fields.values())).to_pylist()
        for number in self.erased_rows():
            rows.insert(number, {"finish_reason": ERASED.finish_reason})
        model = None
        for number, row in enumerate(rows):
            if row.get("embedding") is not None:
                row["embedding"] = array("f", row["embedding"]).tobytes()
            if (key := self.keys[number * KEY_BYTES : (number + 1) * KEY_BYTES]) not in (b"", _NO_KEY):
                row["key"] = key
            row["model"] = model = self.models.get(number, model)
            row["call_tokens"], row["used"] = self.call_tokens.get(number), self.used.get(number)
        return msgspec.convert(rows, list[Answer])
