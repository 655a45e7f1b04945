"""Writes a JSON Schema in the part of the language that Anthropic can hold a model to."""

import json
from typing import Any

from airflow_llm_provider.errors import RowFailed

_KEPT = ("type", "title", "description", "required", "enum", "const", "$ref")
_FORMATS = ("date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid")


def output_schema(schema: Any) -> dict[str, Any]:
    """Close every object, and move the rules that Anthropic refuses, such as ``maximum``, into the description.

    The model still reads them there, and each answer is checked against the whole schema afterwards.
    """
    if not (isinstance(schema, dict) and schema.keys() & {"type", "enum", "const", "$ref", "anyOf", "oneOf", "allOf"}):
        raise RowFailed("rejected", f"Anthropic needs a type for each part of a schema, and {schema!r:.100} has none.")
    written: dict[str, Any] = {}
    told = {}
    for name, value in schema.items():
        if name in ("properties", "$defs", "definitions") and isinstance(value, dict):
            written[name] = {key: output_schema(inner) for key, inner in value.items()}
        elif name in ("anyOf", "oneOf", "allOf") and isinstance(value, list):
            written["allOf" if name == "allOf" else "anyOf"] = list(map(output_schema, value))
        elif name == "items" and isinstance(value, dict):
            written[name] = output_schema(value)
        elif name in _KEPT or (name == "format" and value in _FORMATS) or (name == "minItems" and value in (0, 1)):
            written[name] = value
        elif name not in ("additionalProperties", "$schema"):
            told[name] = value
    kinds = schema.get("type")
    if "properties" in schema or "object" in (kinds if isinstance(kinds, list) else [kinds]):
        if not schema.get("properties") and schema.get("additionalProperties") is not False:
            raise RowFailed(
                "rejected",
                "Anthropic could only answer {} for an object without named properties, such as a dict. Name them in "
                "the schema, or ask for a list of objects with a key and a value.",
            )
        written["additionalProperties"] = False
    if told:
        rules = f"It must also keep these rules of JSON Schema: {json.dumps(told, ensure_ascii=False)}"
        written["description"] = f"{written.get('description', '')}\n\n{rules}".lstrip()
    return written
