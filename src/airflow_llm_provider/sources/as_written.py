"""A row's values travel to the prompt as they were written, beside the typed columns.

A column has one type for all rows, which turns 4 into 4.0 and gives an object the keys of its neighbours. That suits
the results, but a prompt must not depend on other rows. So a plan's schema gets one more column, which is never stored.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import pyarrow as pa

from airflow_llm_provider.sources.schemas import RESERVED, is_list, plain

AS_WRITTEN = f"{RESERVED}as written"

_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def with_as_written(schema: pa.Schema, columns: Iterable[str]) -> pa.Schema:
    """Add the column, which will hold the values of these other columns."""
    return schema.append(pa.field(AS_WRITTEN, pa.large_string(), metadata={"columns": json.dumps(list(columns))}))


def typed_columns(schema: pa.Schema) -> pa.Schema:
    return schema.remove(schema.get_field_index(AS_WRITTEN)) if AS_WRITTEN in schema.names else schema


def from_stored(schema: pa.Schema) -> pa.Schema:
    """Read a plan's schema. Format 2 gave the column a name that a user's could have, but only ours has metadata."""
    ours = (field.name == "__llm_as_written__" and bool(field.metadata) for field in schema)
    fields = [field.with_name(AS_WRITTEN) if own else field for field, own in zip(schema, ours, strict=True)]
    return pa.schema(fields, schema.metadata)


def pack(rows: Iterable[Mapping[str, Any]], field: pa.Field) -> pa.Array:
    """Build the column. Text is left empty in it, since the typed column holds that unchanged."""
    columns = dict.fromkeys(json.loads(field.metadata[b"columns"]), "")
    only_text = list(columns.items())
    kept = ([(key, "" if type(row[key]) is str else row[key]) for key in row if key in columns] for row in rows)
    # The usual row is all text, in the columns' order, and needs nothing.
    return pa.array([None if pairs == only_text else _encode(dict(pairs)) for pairs in kept], field.type)


def widened(own: pa.Schema, common: pa.Schema) -> list[str]:
    """Name those of a typed file's columns whose values the common schema would spell differently."""
    kinds = {field.name: plain(field.type, small=True) for field in common}
    return [
        field.name
        for field in own
        if field.name in kinds and (kind := plain(field.type, small=True)) not in (kinds[field.name], pa.null())
        if _is_like_json(kind)
    ]


def _is_like_json(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind) or is_list(kind):
        return all(_is_like_json(kind.field(index).type) for index in range(kind.num_fields))
    return pa.types.is_integer(kind) or kind in (pa.null(), pa.bool_(), pa.float32(), pa.float64(), pa.string())


def pack_widened(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """Add the column to a batch of a typed file, if the common schema would change some of its values."""
    if AS_WRITTEN not in schema.names or AS_WRITTEN in batch.schema.names:
        return batch
    field = schema.field(AS_WRITTEN)
    unchanged = dict.fromkeys(json.loads(field.metadata[b"columns"]), "")
    if not (names := [name for name in widened(batch.schema, schema) if name in unchanged]):
        return batch
    return batch.append_column(field, pack((unchanged | row for row in batch.select(names).to_pylist()), field))


def unpack(row: dict[str, Any]) -> dict[str, Any]:
    """Return a typed row with its values as they were written. ``AS_WRITTEN`` then lists the keys that it lacked."""
    if (packed := row.pop(AS_WRITTEN)) is None:
        return row
    written = {key: row[key] if value == "" else value for key, value in json.loads(packed).items()}
    others = {key: value for key, value in row.items() if key not in written}
    return {**written, **others, AS_WRITTEN: [key for key, value in others.items() if value is None]}


def for_function(row: Mapping[str, Any], schema: pa.Schema) -> dict[str, Any]:
    """Return a copy of a row for a prompt function, with only the keys that the row was written with."""
    if (lacked := row.get(AS_WRITTEN)) is None:
        return dict(row)
    own: dict[str, Any] = _lenient({key: row[key] for key in row if key != AS_WRITTEN and key not in lacked}, schema)
    return own


class _Object(dict[str, Any]):
    """A JSON object in which a key that only other rows have reads as None, as it does in a table."""

    fields: Any

    def __missing__(self, key: str) -> None:
        if not isinstance(key, str) or self.fields.get_field_index(key) < 0:
            raise KeyError(key)


def _lenient(value: Any, kind: Any) -> Any:
    if isinstance(value, list) and (item := getattr(kind, "value_type", None)) and pa.types.is_nested(item):
        return [_lenient(each, item) for each in value]
    if not (isinstance(value, dict) and isinstance(kind, pa.Schema | pa.StructType)):
        return value
    found = _Object(value)
    found.fields = kind
    for key, inner in value.items():
        if isinstance(inner, dict | list) and (index := kind.get_field_index(key)) >= 0:
            found[key] = _lenient(inner, kind.field(index).type)
    return found
