"""Shards whose schemas differ in harmless ways are read in one common schema."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations
from typing import Any

import pyarrow as pa
from pyarrow import types

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.columns import words
from airflow_llm_provider.sources.roles import has_role

#: The metadata of a schema whose types were inferred from JSON. Any of its columns can be read as text too.
INFERRED = {b"inferred": b"true"}
#: Unicode keeps this character for a program's inner use. It starts the name of a column of our own.
RESERVED = "\ufdd0"


def is_list(kind: pa.DataType) -> bool:
    return isinstance(
        kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType | pa.ListViewType | pa.LargeListViewType
    ) and not types.is_map(kind)


def plain(kind: pa.DataType, *, small: bool = False) -> pa.DataType:
    """Return the type without any dictionary, view or private extension, and nullable throughout.

    ``small`` also drops the difference between 32-bit and 64-bit offsets, for comparing.
    """
    if isinstance(kind, pa.BaseExtensionType):
        return kind if kind.extension_name.startswith("arrow.") and not small else plain(kind.storage_type, small=small)
    if types.is_dictionary(kind):
        return plain(kind.value_type, small=small)
    if kind in (pa.large_string(), pa.string_view()):
        return pa.string() if small else pa.large_string()
    if kind in (pa.large_binary(), pa.binary_view()):
        return pa.binary() if small else pa.large_binary()
    if types.is_struct(kind):
        return pa.struct([(field.name, plain(field.type, small=small)) for field in kind])
    if types.is_map(kind):
        return pa.map_(plain(kind.key_type, small=small), plain(kind.item_type, small=small))
    if is_list(kind):
        item = plain(kind.value_type, small=small)
        if types.is_fixed_size_list(kind):
            return pa.list_(item, kind.list_size)
        return pa.large_list(item) if types.is_large_list(kind) and not small else pa.list_(item)
    return kind


def plain_schema(schema: pa.Schema, where: str) -> pa.Schema:
    """Check a file's schema, and return it in plain types. The metadata goes, since it describes another table."""
    if len(schema) > limits.COLUMNS:
        raise limits.too_wide(where)
    if len(set(schema.names)) < len(schema):
        twice = next(name for name in schema.names if schema.names.count(name) > 1)
        raise InvalidInput(f"{where} has two columns named {twice!r}. Rename one.")
    for field in schema:
        if field.name.startswith(RESERVED):
            raise InvalidInput(f"The column {field.name!a} of {where} starts with a reserved character. Rename it.")
        if _depth(field.type) > limits.NESTING:
            raise limits.too_deep(f"Column {field.name!r} of {where}")
    return pa.schema([(field.name, plain(field.type)) for field in schema])


def _depth(kind: pa.DataType) -> int:
    return max((1 + _depth(kind.field(index).type) for index in range(kind.num_fields)), default=0)


def unify(schemas: Iterable[tuple[str, pa.Schema]]) -> pa.Schema:
    """Return the schema that holds every named shard's values, with the columns in the order first seen."""
    merged: dict[str, pa.DataType] = {}
    first_with: dict[str, dict[pa.DataType, str]] = {}
    declared: set[str] = set()
    as_text: set[str] = set()
    together: set[tuple[str, ...]] = set()
    with_role: dict[str, pa.Field] = {}
    previous = None
    for name, schema in schemas:
        if previous is not None and schema.equals(previous, check_metadata=True):
            continue
        previous, inferred = schema, schema.metadata == INFERRED
        together.update(alike for alike, count in Counter(map(words, schema.names)).items() if count > 1)
        with_role |= {field.name: field for field in schema if has_role(field)}
        for field in plain_schema(schema, name):
            met = first_with.setdefault(field.name, {})
            met.setdefault(field.type, name)
            if not inferred and field.type not in (pa.null(), pa.string(), pa.large_string()):
                declared.add(field.name)
            try:
                kind = pa.string() if inferred and field.name in as_text else field.type
                merged[field.name] = _merge(merged.get(field.name, pa.null()), kind)
            except pa.ArrowException:
                if field.name not in declared:  # JSON files that differ are read as one file would be.
                    merged[field.name] = pa.string()
                    as_text.add(field.name)
                    continue
                one, other = next(
                    (pair for pair in combinations(met, 2) if _clash(*pair)), (next(iter(met)), field.type)
                )
                raise InvalidInput(
                    f"Column {field.name!r} is {one} in {met[one]} but {other} in {met[other]}. "
                    "Write both with one type, or run them as separate jobs."
                ) from None
    _refuse_two_spellings({column: next(iter(met.values())) for column, met in first_with.items()}, together)
    return pa.schema(with_role.get(name, (name, kind)) for name, kind in merged.items())


def _refuse_two_spellings(first_shards: Mapping[str, str], together: set[tuple[str, ...]]) -> None:
    """Each would be null in the other's files, though they are surely meant as one, unless a file has both."""
    spelt: dict[tuple[str, ...], str] = {}
    for column, shard in first_shards.items():
        if (other := spelt.setdefault(words(column), column)) != column and words(column) not in together:
            raise InvalidInput(
                f"{first_shards[other]} has the column {other!r}, and {shard} has {column!r}. Spell them alike, run "
                "the files as separate jobs, or leave the column out with keep_columns."
            )


def check_fits(schema: pa.Schema, name: str, shard_schema: pa.Schema) -> None:
    """Refuse a shard whose values would lose something in the columns that ``schema`` has fixed."""
    fixed = dict(zip(schema.names, schema.types, strict=True))
    for field in shard_schema:
        if field.name not in fixed:
            continue
        wanted, given = plain(fixed[field.name], small=True), plain(field.type, small=True)
        if _clash(wanted, given) or _merge(wanted, given) != wanted:
            raise InvalidInput(
                f"Column {field.name!r} is {field.type} in {name}, which doesn't fit the {fixed[field.name]} that "
                "earlier files gave it. Write the file with that type, or use a new destination."
            )


def without_nulls(value: Any) -> Any:
    """Drop a value's null fields, since a common schema gives each struct every field that any row has."""
    if isinstance(value, Mapping):
        return {name: without_nulls(inner) for name, inner in value.items() if inner is not None}
    return [without_nulls(item) for item in value] if isinstance(value, list | tuple) else value


def _clash(one: pa.DataType, other: pa.DataType) -> bool:
    try:
        _merge(one, other)
    except pa.ArrowException:
        return True
    return False


def _merge(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Return the type that holds the values of both, or raise one of Arrow's errors if there is none."""
    if one == other or types.is_null(other):
        return one
    if types.is_null(one):
        return other
    if isinstance(one, pa.BaseExtensionType) or isinstance(other, pa.BaseExtensionType):
        return _merge(getattr(one, "storage_type", one), getattr(other, "storage_type", other))
    if types.is_struct(one) and types.is_struct(other):
        fields = {field.name: field.type for field in one}
        for field in other:
            fields[field.name] = _merge(fields.get(field.name, pa.null()), field.type)
        return pa.struct(fields.items())
    if types.is_map(one) and types.is_map(other):
        return pa.map_(_merge(one.key_type, other.key_type), _merge(one.item_type, other.item_type))
    if is_list(one) and is_list(other):
        item = _merge(one.value_type, other.value_type)
        if getattr(one, "list_size", -1) == getattr(other, "list_size", -2):
            return pa.list_(item, one.list_size)
        return pa.large_list(item) if types.is_large_list(one) or types.is_large_list(other) else pa.list_(item)
    if types.is_timestamp(one) and types.is_timestamp(other) and one.tz and other.tz:
        other = pa.timestamp(other.unit, one.tz)
    return _widen(one, other)


def _as_decimal(integer: pa.DataType) -> pa.DataType:
    return pa.decimal128(len(str(2 ** (integer.bit_width - types.is_signed_integer(integer)))))


def _widen(one: pa.DataType, other: pa.DataType) -> pa.DataType:
    """Promote two types as Arrow does, except where that would lose something."""

    def mixes(first: Callable[[pa.DataType], bool], second: Callable[[pa.DataType], bool]) -> bool:
        return (first(one) and second(other)) or (first(other) and second(one))

    texts = (pa.string(), pa.large_string())
    lossy = mixes(types.is_decimal, types.is_floating) or mixes(types.is_uint64, types.is_signed_integer)
    if lossy or (one in texts) != (other in texts):
        raise pa.ArrowTypeError
    if mixes(types.is_integer, types.is_floating):
        # pandas writes integers as floats once one is missing. A value that a float can't hold is refused when read.
        return pa.float64()
    if mixes(types.is_integer, types.is_decimal):
        # Arrow's own rule leaves the largest integers one digit short.
        one, other = (kind if types.is_decimal(kind) else _as_decimal(kind) for kind in (one, other))
    schemas = [pa.schema([("value", kind)]) for kind in (one, other)]
    return pa.unify_schemas(schemas, promote_options="permissive").field(0).type
