"""Checks answers against a JSON Schema, and gives them the types of an Arrow column."""

import json
import re
from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Self
from urllib.parse import unquote

import jsonschema_rs
import msgspec
import pyarrow as pa

from airflow_llm_provider.modes.json_schema import describe_error, make_validator
from airflow_llm_provider.types import Answer, RowError

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
#: This is how a number or a string is stored, which is pydantic's way to write a ``Decimal``.
_DECIMAL = "decimal"
# A chat template may open the reasoning block itself, so that the answer has only its end.
_THINKING_ENDS = re.compile(r"</(?:think|thinking|thought|reasoning)>|\[/THINK\]", re.IGNORECASE)
_THINKING_STARTS = re.compile(r"\s*(?:<(?:think|thinking|thought|reasoning)>|\[THINK\])", re.IGNORECASE)
_FENCE = re.compile(r"(`{3,}+|~{3,}+) ?(?:json\w*|javascript|js)?", re.IGNORECASE)

#: How a value is stored: a scalar's name, a list of one type, a struct's fields, or None for JSON text.
StoredType = str | list["StoredType"] | dict[str, "StoredType"] | None


class ColumnType:
    """How the values of a JSON Schema are stored."""

    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._type = _stored_type(schema, schema, frozenset())
        self.arrow_type = _arrow_type(self._type)

    def stored(self, value: Any) -> Any:
        return _stored(value, self._type, False)

    def fitted(self, value: Any, *, whole: bool = False) -> Any:
        """Do as ``stored`` does, for a value that may not fit.

        :param whole: Whether a key that the schema doesn't name is an error.
        """
        pa.scalar(stored := _stored(value, self._type, whole), self.arrow_type)
        return stored


class Structure:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        self._validator = make_validator(schema)
        self.column = ColumnType(schema)

    def check(self, answer: Answer) -> Answer:
        """Return the answer, with an error beside its text if that isn't what the schema asks for."""
        try:
            text = json_text(answer.text or "")
            self._validator.validate(msgspec.json.decode(text))
            self.column.fitted(_DECODER.decode(text))
        except jsonschema_rs.ValidationError as error:
            problem = f"The answer breaks the schema {describe_error(error)}"
        except OverflowError:
            problem = "The answer holds an integer that 64 bits can't store. Ask for it as a string."
        except (msgspec.DecodeError, pa.ArrowException, RecursionError, ValueError) as error:
            problem = unreadable(answer, error)
        else:
            return answer
        return msgspec.structs.replace(answer, error=RowError("invalid_output", problem))

    def value(self, answer: Answer) -> Any:
        if answer.error or answer.text is None:
            return None
        return self.column.stored(_DECODER.decode(json_text(answer.text)))


def unreadable(answer: Answer, reason: object) -> str:
    cut = " It was cut off: raise max_tokens." if answer.finish_reason == "length" else ""
    return f"The answer can't be read as the schema's JSON ({reason}).{cut}"


def json_text(text: str) -> str:
    """Return the JSON of an answer, which may follow a ``<think>`` block, and may stand in one fenced block."""
    if _is_json(text):
        return text
    # Reasoning may hold drafts, and an answer's strings may hold the tag, so the last tag that JSON follows is the end.
    rests = [text[end.end() :] for end in list(_THINKING_ENDS.finditer(text))[-10:]]
    found = [_unfenced(rest) for rest in reversed(rests)]
    if not rests or _FENCE.match(text.lstrip()):
        found.append(_unfenced(text))
    return next(filter(_is_json, found), found[0])


def _unfenced(text: str) -> str:
    """Return what a text's fenced block holds, or else the text. Reasoning that never ended leaves nothing."""
    if _THINKING_STARTS.match(text):
        return ""
    fence = None if _is_json(text) else _FENCE.search(text)
    end = text.rfind(fence[1], fence.end()) if fence else -1
    return text[fence.end() : end] if fence and end >= 0 else text


def _is_json(text: str) -> bool:
    try:
        msgspec.json.decode(text, type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError):
        return False
    return True


class _Number(float):
    """A number that remembers how it was written, so that a decimal loses no digit."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number


_DECODER = msgspec.json.Decoder(float_hook=_Number)


def _resolve(reference: str, root: Any) -> Any:
    """Follow a JSON Pointer. Any other reference gives None, so its values are stored as JSON text."""
    start, *path = unquote(reference).split("/")
    found = root if start == "#" else None
    for name in path:
        children = {str(index): item for index, item in enumerate(found)} if isinstance(found, list) else found
        found = children.get(name.replace("~1", "/").replace("~0", "~")) if isinstance(children, Mapping) else None
    return found


def _stored_type(schema: Any, root: Any, within: frozenset[str]) -> StoredType:
    """Decide how a value is stored. A union, a free mapping or a recursion has no Arrow type, and is JSON text."""
    if not isinstance(schema, Mapping) or schema.get("$ref") in within:
        return None
    root = root if str(schema.get("$id", "#")).startswith("#") else schema
    if sum(bool(schema.get(name)) for name in ("properties", "$ref", "anyOf", "oneOf", "allOf")) > 1:
        return None  # Each of them may name fields, and a struct of one's would lose the others'.
    if reference := schema.get("$ref"):
        return _stored_type(_resolve(reference, root), root, within | {reference})
    if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
        return _common([_stored_type(choice, root, within) for choice in choices if choice != {"type": "null"}])
    values = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
    named = schema.get("type") or [_TYPE_NAMES.get(type(value), "") for value in values]
    kinds = ({named} if isinstance(named, str) else set(named)) - {"null"}
    has_more = schema.get("additionalProperties", False) is not False or schema.get("patternProperties")
    if kinds == {"object"} and schema.get("properties") and not has_more:
        return {name: _stored_type(inner, root, within) for name, inner in schema["properties"].items()}
    if kinds == {"array"} and "prefixItems" not in schema:
        return [_stored_type(schema.get("items"), root, within)]
    return _common(list(kinds)) if kinds <= _SCALARS.keys() else None


def _common(kinds: list[StoredType]) -> StoredType:
    if kinds and all(kind == kinds[0] for kind in kinds):
        return kinds[0]
    return _DECIMAL if kinds and all(kind in ("number", "string", _DECIMAL) for kind in kinds) else None


def _arrow_type(kind: StoredType) -> pa.DataType:
    if isinstance(kind, dict):
        return pa.struct({name: _arrow_type(inner) for name, inner in kind.items()})
    return pa.list_(_arrow_type(kind[0])) if isinstance(kind, list) else _SCALARS.get(kind or "", pa.string())


def _stored(value: Any, kind: StoredType, whole: bool) -> Any:
    if value is None:
        return None
    if kind is None:
        return json.dumps(value, ensure_ascii=False)
    if isinstance(kind, dict) and isinstance(value, dict):
        if whole and (others := value.keys() - kind.keys()):
            raise ValueError(f"its schema lacks {min(others)!r}")
        return {name: _stored(value.get(name), inner, whole) for name, inner in kind.items()}
    if isinstance(kind, list) and isinstance(value, list):
        return [_stored(item, kind[0], whole) for item in value]
    if kind == _DECIMAL:
        return value.text if isinstance(value, _Number) else str(value)
    if kind == "number" and isinstance(value, int | float):
        return float(value)
    if kind == "integer" and isinstance(value, int | float):
        # A float may have lost digits of 9007199254740993.0, which is an integer to a schema.
        if (exact := Decimal(value.text if isinstance(value, _Number) else value)) == int(exact):
            return int(exact)
    elif _TYPE_NAMES.get(type(value)) == kind:
        return value
    raise ValueError(f"{value!r:.100} is not of the type that its schema names")
