"""JSON Lines, and the other ways of saving a list of objects: one array, or objects that span lines."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import IO, Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.tables import arrays, limits, text
from airflow_llm_provider.tables.json_types import Shape, TooDeep, to_array
from airflow_llm_provider.tables.shards import Layout

Row = dict[str, Any]

_decode = msgspec.json.Decoder().decode
#: Of a row in an OpenAI batch file.
BATCH_FILE_COLUMNS = {"custom_id", "url", "body"}
_SPACE = re.compile(r"[\s\ufeff]*")
_SURROGATE = re.compile("[\ud800-\udfff]")


def describe(file: IO[str], url: str) -> Layout:
    shape = Shape()
    rows = row_bytes = 0
    for group in text.groups(_rows(file, url, 0)):
        try:
            shape.add(group)
        except TooDeep:
            raise limits.too_deep(f"One of rows {rows + 1:,} to {rows + len(group):,} of {url}") from None
        if len(shape.fields) > limits.COLUMNS:
            raise limits.too_wide(url)
        rows += len(group)
        row_bytes = max(row_bytes, arrays.heaviest_stretch(arrays.row_sizes(_batch(group, _schema(shape)))))
    if rows == 1 and shape.fields and all(_by_row_number(column) for column in shape.fields.values()):
        raise InvalidInput(f"{url} holds columns, not rows. In pandas, use to_json(orient='records', lines=True).")
    return Layout(_schema(shape), rows, max(row_bytes, 1))


def read(file: IO[str], url: str, schema: pa.Schema, start: int, stop: int) -> Iterator[pa.RecordBatch]:
    for group in text.groups(islice(_rows(file, url, start), stop - start)):
        yield _batch(group, schema)


def _schema(shape: Shape) -> pa.Schema:
    return pa.schema([(key, column.column_type()) for key, column in shape.fields.items()])


def _batch(rows: list[Row], schema: pa.Schema) -> pa.RecordBatch:
    """The columns that these rows have."""
    keys = set(chain.from_iterable(rows))
    schema = pa.schema([field for field in schema if field.name in keys])
    if not schema:
        return pa.record_batch([pa.nulls(len(rows))], ["rows"]).select([])
    columns = [
        to_array([row.get(name) for row in rows], kind) for name, kind in zip(schema.names, schema.types, strict=True)
    ]
    return pa.record_batch(columns, schema=schema)


def _by_row_number(column: Shape) -> bool:
    return bool(column.fields) and all(key.isdigit() for key in column.fields)


def _rows(file: IO[str], url: str, skip: int) -> Iterator[tuple[Row, int]]:
    for value, size, line in _values(file, url, skip):
        if type(value) is not dict:
            raise InvalidInput(f'Line {line:,} of {url} is not a JSON object. Write each row as {{"column": value}}.')
        if "custom_id" in value and value.keys() >= BATCH_FILE_COLUMNS and not isinstance(value["body"], str | None):
            # As a struct, each request would gain the others' options as nulls.
            value["body"] = msgspec.json.encode(value["body"]).decode()
        yield value, size


def _values(file: IO[str], url: str, skip: int) -> Iterator[tuple[Any, int, int]]:
    """Each row after the first ``skip``, with its size and its line."""
    head = file.read(1 << 16)
    if re.match(r"\s*(\[|\{[ \t]*[\r\n])", head):
        yield from islice(_Document(head, file, url).values(), skip, None)
        return
    number = 0
    try:
        for number, line in enumerate(text.lines(file, url, head), 1):
            if line.isspace():
                continue
            if skip:
                skip -= 1
                continue
            try:
                value = _decode(line)
            except msgspec.DecodeError:
                # Python's json module writes NaN and half surrogate pairs, and `cat` leaves byte-order marks.
                value = _mend(json.loads(line.lstrip("\ufeff")))
            yield value, len(line), number
    except RecursionError:
        raise limits.too_deep(f"Line {number:,} of {url}") from None
    except UnicodeError:
        raise
    except ValueError as error:
        raise _invalid(url, number, error) from None


def _mend(value: Any) -> Any:
    """Half a surrogate pair becomes U+FFFD, since UTF-8 has no way to write it."""
    written, found = _SURROGATE.subn("\ufffd", json.dumps(value, ensure_ascii=False))
    return json.loads(written) if found else value


def _invalid(url: str, line: int, error: ValueError) -> InvalidInput:
    cause = (
        f"{error.msg.removesuffix(' at')} at column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
    )
    return InvalidInput(f"Line {line:,} of {url} is not valid JSON: {cause}. Mend it, or write the file again.")


class _Document:
    """Reads values one at a time from text that isn't split into lines by them."""

    def __init__(self, head: str, file: IO[str], url: str) -> None:
        self._text, self._file, self._url = head, file, url
        self._at, self._line = 0, 1

    def values(self) -> Iterator[tuple[Any, int, int]]:
        while mark := self._peek():
            if mark != "[":
                yield self._value()
                continue
            self._move(self._at + 1)
            while self._peek() != "]":
                yield self._value()
                if self._peek() == ",":
                    self._move(self._at + 1)
            self._move(self._at + 1)

    def _move(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _refill(self) -> bool:
        where, held = f"The value on line {self._line:,} of {self._url}", len(self._text) - self._at
        if held > limits.ROW_BYTES:
            raise limits.row_too_large(where)
        more = self._file.read(max(1 << 20, min(held, limits.ROW_BYTES - held)))
        self._text, self._at = self._text[self._at :] + more, 0
        text.refuse_crowded(self._text, where)
        return bool(more)

    def _peek(self) -> str:
        for _ in range(limits.ROW_BYTES >> 20):
            self._move(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._refill():
                return self._text[self._at : self._at + 1]
        raise limits.too_blank(self._url)

    def _value(self) -> tuple[Any, int, int]:
        while True:
            try:
                value, end = json.JSONDecoder().raw_decode(self._text, self._at)
                if "\\ud" in self._text[self._at : end].lower():
                    value = _mend(value)
            except RecursionError:
                raise limits.too_deep(f"Line {self._line:,} of {self._url}") from None
            except ValueError as error:
                position = getattr(error, "pos", self._at)
                line = self._line + self._text.count("\n", self._at, position)
                # Only an error at the end of the text so far, or in an open string, may be cured by more of it.
                cut = position > len(self._text) - 16 or "Unterminated" in str(error)
                if not (cut and self._refill()):
                    raise _invalid(self._url, line, error) from None
            else:
                found = value, end - self._at, self._line
                self._move(end)
                return found
