"""OpenAI enforces a schema only if it is called ``strict``, and refuses a strict one that breaks its rules."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

# These are the keywords that every model takes. A fine-tuned one takes none of those that limit a value.
_KEYWORDS = {
    "type",
    "properties",
    "required",
    "additionalProperties",
    "items",
    "anyOf",
    "enum",
    "const",
    "$ref",
    "$defs",
}
_NOTES = {"title", "description"}
_LIMITS = {"pattern", "format", "multipleOf", "minItems", "maxItems"}
_LIMITS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "minLength", "maxLength"}
_FORMATS = {None, "date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
_MOST_PROPERTIES, _MOST_LEVELS, _MOST_CHOICES, _MOST_CHARACTERS = 5000, 10, 1000, 120_000
_MANY_CHOICES, _MOST_CHARACTERS_OF_MANY = 250, 15_000


def with_strict(response_format: Any, model: str) -> Any:
    """Add ``strict`` for a schema that keeps the rules. It is added as a request is sent, and so is in no key."""
    described = response_format.get("json_schema") if isinstance(response_format, Mapping) else None
    if not isinstance(described, Mapping) or "strict" in described:
        return response_format
    if not _keeps_the_rules(msgspec.json.encode(described.get("schema")), model.startswith("ft:")):
        return response_format
    return {**response_format, "json_schema": {**described, "strict": True}}


@functools.lru_cache(64)
def _keeps_the_rules(encoded: bytes, is_fine_tuned: bool) -> bool:
    root, known = msgspec.json.decode(encoded), _KEYWORDS | _NOTES | (set() if is_fine_tuned else _LIMITS)
    try:
        parts = list(_parts(root, root, 0, frozenset()))
        names = [name for part in parts for name in (*part.get("properties", ()), *part.get("$defs", ()))]
        choices = [choice for part in parts for choice in part.get("enum", ())]
        return (
            root.get("type") == "object"
            and "anyOf" not in root
            and all(part.keys() <= known and _is_strict(part) for part in parts)
            and len(names) <= _MOST_PROPERTIES
            and len(choices) <= _MOST_CHOICES
            and _characters([*names, *choices, *(part.get("const", "") for part in parts)]) <= _MOST_CHARACTERS
        )
    except (AttributeError, KeyError, TypeError, ValueError):  # It is nested too deeply, or is no plain schema.
        return False


def _parts(schema: Any, root: Any, level: int, within: frozenset[str]) -> Iterator[Any]:
    """Yield a schema and all those inside it, or raise ``ValueError`` if they are nested too deeply."""
    if (level := level + ("properties" in schema or "items" in schema)) > _MOST_LEVELS:
        raise ValueError(level)
    yield schema
    if (name := schema.get("$ref", "#")) not in {"#", *within}:
        for _ in _parts(root["$defs"][name.removeprefix("#/$defs/")], root, level, within | {name}):
            pass  # A definition counts once, but is as deep as the place where it is used.
    inside = [*schema.get("properties", {}).values(), *schema.get("$defs", {}).values(), *schema.get("anyOf", ())]
    for inner in inside + ([schema["items"]] if "items" in schema else []):
        yield from _parts(inner, root, level, within)


def _is_strict(part: Mapping[str, Any]) -> bool:
    if "$ref" in part:
        return len(part) == 1
    kinds, choices = part.get("type", ()), part.get("enum", ())
    is_closed = part.get("additionalProperties") is False and "properties" in part
    return (
        bool(kinds or "anyOf" in part)
        and ("object" not in kinds or (is_closed and set(part.get("required", ())) == set(part["properties"])))
        and ("array" not in kinds or "items" in part)
        and part.get("format") in _FORMATS
        and "(?" not in part.get("pattern", "").replace("(?:", "")  # It takes no lookaround.
        and (len(choices) <= _MANY_CHOICES or _characters(choices) <= _MOST_CHARACTERS_OF_MANY)
    )


def _characters(values: list[Any]) -> int:
    return sum(len(str(value)) for value in values)
