"""Structured output: answers checked against a JSON Schema, and typed as an Arrow column."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import jsonschema
import msgspec
import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.types import Answer, RowError

_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_TYPE_NAMES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}

#: How a value is stored: a scalar's name, a list of one shape, a struct's fields, or None for JSON text.
Shape = str | list["Shape"] | dict[str, "Shape"] | None


class Structure:
    def __init__(self, schema: Mapping[str, Any]) -> None:
        validator = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
        try:
            validator.check_schema(dict(schema))
        except jsonschema.SchemaError as error:
            raise InvalidJob(f"response_schema is not a valid JSON Schema: {error.message}") from None
        self._root = schema
        self._check_references(schema)
        self._validator = validator(schema)
        self._shape = self._shape_of(schema, frozenset())
        self.arrow_type = _arrow_type(self._shape)

    def check(self, answer: Answer) -> Answer:
        """The answer, with an error beside its text if that isn't what the schema asks for."""
        try:
            value = msgspec.json.decode(answer.text or "")
            self._validator.validate(value)
            pa.scalar(_stored(value, self._shape), self.arrow_type)
        except jsonschema.ValidationError as error:
            problem = f"The answer breaks the schema at {error.json_path}: {error.message[:500]}"
        except (msgspec.DecodeError, pa.ArrowException, OverflowError, RecursionError) as error:
            cut = " It was cut off: raise max_tokens." if answer.finish_reason == "length" else ""
            problem = f"The answer can't be read as the schema's JSON ({error}).{cut}"
        else:
            return answer
        return msgspec.structs.replace(answer, error=RowError("invalid_output", problem))

    def value(self, answer: Answer) -> Any:
        return None if answer.error or answer.text is None else _stored(msgspec.json.decode(answer.text), self._shape)

    def _resolve(self, reference: str) -> Any:
        found: Any = self._root
        start, *path = reference.split("/")
        try:
            for name in path:
                found = found[name.replace("~1", "/").replace("~0", "~")]
        except (KeyError, TypeError):
            start = ""
        if start != "#":
            raise InvalidJob(f"response_schema refers to {reference!r}, which isn't inside it. Put it under $defs.")
        return found

    def _check_references(self, schema: object) -> None:
        if isinstance(schema, Mapping) and isinstance(schema.get("$ref"), str):
            self._resolve(schema["$ref"])
        for inner in schema.values() if isinstance(schema, Mapping) else schema if isinstance(schema, list) else ():
            self._check_references(inner)

    def _shape_of(self, schema: Any, within: frozenset[str]) -> Shape:
        """What has no one Arrow type, such as a union, a free mapping or a recursion, is kept as JSON text."""
        if not isinstance(schema, Mapping) or schema.get("$ref") in within:
            return None
        if reference := schema.get("$ref"):
            return self._shape_of(self._resolve(reference), within | {reference})
        if choices := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            shapes = [self._shape_of(choice, within) for choice in choices if choice != {"type": "null"}]
            return shapes[0] if shapes and all(shape == shapes[0] for shape in shapes) else None
        values = schema.get("enum") or ([schema["const"]] if "const" in schema else [])
        named = schema.get("type") or [_TYPE_NAMES.get(type(value), "") for value in values]
        kinds = ({named} if isinstance(named, str) else set(named)) - {"null"}
        if kinds == {"object"} and schema.get("properties"):
            return {name: self._shape_of(inner, within) for name, inner in schema["properties"].items()}
        if kinds == {"array"} and "prefixItems" not in schema:
            return [self._shape_of(schema.get("items"), within)]
        return kinds.pop() if len(kinds) == 1 and kinds <= _SCALARS.keys() else None


def _arrow_type(shape: Shape) -> pa.DataType:
    if isinstance(shape, dict):
        return pa.struct({name: _arrow_type(inner) for name, inner in shape.items()})
    return pa.list_(_arrow_type(shape[0])) if isinstance(shape, list) else _SCALARS[shape or "string"]


def _stored(value: Any, shape: Shape) -> Any:
    if value is None:
        return None
    if isinstance(shape, dict):
        return {name: _stored(value.get(name), inner) for name, inner in shape.items()}
    if isinstance(shape, list):
        return [_stored(item, shape[0]) for item in value]
    if shape is None:
        return json.dumps(value, ensure_ascii=False)
    return int(value) if shape == "integer" else float(value) if shape == "number" else value
