"""A part says what each of its rows asked, so that its answers can be found again after the job or the rows change."""

from array import array
from typing import Self

import msgspec
import pyarrow as pa

from airflow_llm_provider.types import KEY_BYTES, Answer

_NO_KEY = bytes(KEY_BYTES)


class RowKeys(msgspec.Struct, frozen=True, omit_defaults=True):
    #: The part's columns that hold a field of ``Answer``, with its name.
    fields: dict[str, str]
    #: The rows' keys, one after another. A row that has none has zeros.
    keys: bytes
    #: The name under which a server answered, for each row at which it changes.
    models: dict[int, str | None] = {}
    #: The tokens of each call that several rows shared, at the first of them.
    call_tokens: dict[int, int] = {}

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
        )

    def answers(self, table: pa.Table) -> list[Answer]:
        rows = table.select(list(self.fields)).rename_columns(list(self.fields.values())).to_pylist()
        model = None
        for number, row in enumerate(rows):
            if row.get("embedding") is not None:
                row["embedding"] = array("f", row["embedding"]).tobytes()
            if (key := self.keys[number * KEY_BYTES : (number + 1) * KEY_BYTES]) not in (b"", _NO_KEY):
                row["key"] = key
            row["model"] = model = self.models.get(number, model)
            row["call_tokens"] = self.call_tokens.get(number)
        return msgspec.convert(rows, list[Answer])
