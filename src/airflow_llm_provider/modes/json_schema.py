"""Makes the validator of a user's JSON Schema. It checks formats too, and never fetches anything."""

import re
import sys
from collections.abc import Mapping
from typing import Any
from urllib.parse import quote

import jsonschema_rs
import pydantic

from airflow_llm_provider.errors import InvalidJob

_KNOWN_DRAFT = re.compile(r"https?://json-schema\.org/(?:draft-0[467]|draft/2019-09|draft/2020-12)/schema#?")
_HOLD_VALUES = {"const", "default", "enum", "examples"}
_HOLD_NAMES = {"$defs", "definitions", "dependentSchemas", "properties"}
_PATTERN_PIECE = re.compile(r"\\[pPux]\{[^}]*\}|\\.|\[(?:\\.|[^\]\\])*\]|\{\d*,?\d*\}|[{}]", re.DOTALL)
_RESPELT = {r"\Z": "$", "[^]": r"[\s\S]", "{": r"\{", "}": r"\}", "{}": r"\{\}"}


def as_json_schema(schema: Any) -> dict[str, Any]:
    """Return what an engine is told of a pydantic model or a JSON Schema."""
    if isinstance(schema, type):
        if not issubclass(schema, pydantic.BaseModel):
            raise InvalidJob(f"A schema is a pydantic model or a JSON Schema, and {schema.__name__} is neither.")
        try:
            schema = schema.model_json_schema()
        except pydantic.PydanticUserError as error:
            raise InvalidJob(f"{schema.__name__} has no JSON Schema: {error.message}") from None
    return dict(within_64_bits(schema))


def within_64_bits(value: Any) -> Any:
    """Copy a value. A bound such as ``10**20`` becomes a float, since no request can hold such an integer."""
    if isinstance(value, Mapping):
        return {name: within_64_bits(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return list(map(within_64_bits, value))
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return float(max(-sys.float_info.max, min(value, sys.float_info.max)))
    return value


def make_validator(schema: Mapping[str, Any]) -> jsonschema_rs.Validator:
    strict = _strictly_written(schema)
    if not _KNOWN_DRAFT.fullmatch(str(strict.get("$schema"))):
        strict.pop("$schema", None)
    try:
        return jsonschema_rs.validator_for(strict, validate_formats=True, offline=True)
    except jsonschema_rs.ValidationError as error:
        if error.kind.name == "$ref":
            raise InvalidJob(
                f"response_schema refers to something that isn't inside it. Put that under $defs. {error.message}"
            ) from None
        raise InvalidJob(f"response_schema is not a valid JSON Schema {describe_error(error)}") from None
    except ValueError as error:
        raise InvalidJob(f"response_schema holds something that is not JSON: {error}") from None


def describe_error(error: jsonschema_rs.ValidationError) -> str:
    path = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in error.instance_path)
    # The message opens with the value, which may be the whole answer, and ends with what is wrong.
    message = error.message if len(error.message) <= 500 else f"{error.message[:200]} ... {error.message[-300:]}"
    return f"at ${path}: {message}"


def _strictly_written(schema: Any) -> Any:
    """Copy a schema, with its patterns and references in the one spelling that the validator takes."""
    if isinstance(schema, list | tuple):
        return list(map(_strictly_written, schema))
    if not isinstance(schema, Mapping):
        return schema
    copy: dict[str, Any] = {}
    for key, value in schema.items():
        if isinstance(value, Mapping) and (key in _HOLD_NAMES or key == "patternProperties"):
            spell = str if key in _HOLD_NAMES else _strict_pattern
            copy[key] = {spell(name): _strictly_written(inner) for name, inner in value.items()}
        elif isinstance(value, str) and key in ("pattern", "$ref"):
            copy[key] = _strict_pattern(value) if key == "pattern" else quote(value, safe="%#/:?@!$&'()*+,;=")
        elif (key, value) != ("contentEncoding", "base64url"):  # The validator would demand padding, which zod forbids.
            copy[key] = value if key in _HOLD_VALUES else _strictly_written(value)
    return copy


def _strict_pattern(pattern: str) -> str:
    r"""Respell what JavaScript or Python allow beyond the standard, such as ``[\w-.]`` or a brace that is just text."""

    def respell(match: re.Match[str]) -> str:
        piece = _RESPELT.get(match[0], match[0])
        if piece.startswith("["):
            return re.sub(r"(\\[dsw])-|\\.", lambda x: rf"{x[1]}\-" if x[1] else x[0], piece, flags=re.IGNORECASE)
        return piece.replace("{,", "{0,")

    return _PATTERN_PIECE.sub(respell, pattern)
