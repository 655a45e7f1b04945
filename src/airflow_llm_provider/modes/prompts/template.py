"""Templates in which only ``${column}``, ``${column.field}`` and ``${column:-default}`` are special."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob, RowFailed, nearest
from airflow_llm_provider.sources.as_written import AS_WRITTEN, typed_columns
from airflow_llm_provider.sources.columns import find_column

_SPECIAL = re.compile(r"\$\$\{|\$\{([^{}]*)\}")


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | tuple):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    return value.decode() if isinstance(value, bytes) else str(value)


@dataclass(frozen=True)
class _Slot:
    column: str
    fields: tuple[str, ...]
    default: str | None

    def value(self, row: Mapping[str, Any]) -> Any:
        value = row[self.column]
        for field in self.fields:
            value = _field(value, field)
        return value

    def fill(self, row: Mapping[str, Any]) -> str:
        value = self.value(row)
        missing = value is None or value != value  # pandas writes a missing number as NaN.
        if self.default is not None and (missing or value == ""):
            return self.default
        if missing:
            name = ".".join((self.column, *self.fields))
            raise RowFailed("invalid_input", f"{name} is null. To allow that, write ${{{name}:-some default}}.")
        try:
            return value if type(value) is str else as_text(value)
        except (UnicodeDecodeError, RecursionError):
            raise RowFailed("invalid_input", f"{self.column} holds a value that can't be written as text.") from None


class Template:
    """A template, checked against the source's columns."""

    def __init__(self, text: str, schema: pa.Schema, variables: Mapping[str, Any], argument: str) -> None:
        self._schema, self._variables, self._argument = typed_columns(schema), variables, argument
        self._as_written = AS_WRITTEN in schema.names
        self._pieces: list[str | _Slot] = []
        position = 0
        for match in _SPECIAL.finditer(text):
            self._pieces += [text[position : match.start()], "${" if match[1] is None else self._piece(match[1])]
            position = match.end()
        self._pieces = [piece for piece in (*self._pieces, text[position:]) if piece]
        self.columns = {piece.column for piece in self._pieces if isinstance(piece, _Slot)}
        # A block of text in YAML ends in a line break.
        filled = [piece for piece in self._pieces if not _is_blank(piece)]
        self._only = filled[0] if len(filled) == 1 else None

    def only_value(self, row: Mapping[str, Any], *, chat: bool) -> Any:
        """Return the value of the template's only column. In a chat it may be a field, or have spaces around it."""
        if not isinstance(slot := self._only, _Slot) or slot.default is not None:
            return None
        return slot.value(row) if chat or not (slot.fields or self._pieces[1:]) else None

    def render(self, row: Mapping[str, Any]) -> str:
        return "".join([piece if isinstance(piece, str) else piece.fill(row) for piece in self._pieces])

    def is_blank(self, row: Mapping[str, Any]) -> bool:
        """Whether the row adds nothing, so that the model would get the bare instruction."""
        for piece in self._pieces:
            if isinstance(piece, _Slot) and (piece.default is not None or not _is_blank(row[piece.column])):
                return False
        return bool(self.columns)

    def _piece(self, inside: str) -> str | _Slot:
        name, has_default, default = inside.partition(":-")
        name = name.strip()
        whole = name in self._variables or find_column(name, self._schema)
        root, *fields = [name] if whole else name.split(".")
        if root in self._variables:
            if root in self._schema.names:
                raise InvalidJob(f"{root!r} is both a column and one of prompt_vars. Rename the variable.")
            try:
                return _Slot(root, tuple(fields), default if has_default else None).fill(self._variables)
            except (RowFailed, TypeError, ValueError):
                raise InvalidJob(f"prompt_vars has no value for ${{{name}}}.") from None
        if (column := find_column(root, self._schema)) is None:
            raise InvalidJob(
                f"The {self._argument} holds ${{{inside}}}, but the source has no column {root!r}. "
                f"{nearest(root, [*self._schema.names, *self._variables])} For plain text, write $${{{inside}}}."
            )
        self._check_fields(column, fields)
        return _Slot(column, tuple(fields), default if has_default else None)

    def _check_fields(self, column: str, fields: list[str]) -> None:
        kind = self._schema.field(column).type
        for field in fields:
            names = [child.name for child in kind] if pa.types.is_struct(kind) else []
            if self._as_written and kind == pa.string():  # Objects beside other values make a column of text.
                return
            if pa.types.is_map(kind):
                kind = kind.item_type
            elif field in names:
                kind = kind.field(field).type
            else:
                hint = nearest(field, names) if names else f"Its type is {kind}."
                raise InvalidJob(f"The {self._argument} asks for the field {field!r}, which {column!r} lacks. {hint}")


def mentioned(text: str) -> set[str]:
    """Return every name in a template that could be a column's."""
    names = {match[1].partition(":-")[0] for match in _SPECIAL.finditer(text) if match[1]}
    return names | {name.partition(".")[0] for name in names}


def _field(value: Any, name: str) -> Any:
    if isinstance(value, list) and all(isinstance(pair, tuple) for pair in value):  # Arrow gives a map as its pairs.
        value = dict(value)
    return value.get(name) if isinstance(value, Mapping) else None


def _is_blank(value: object) -> bool:
    return isinstance(value, str) and (not value or value.isspace())
