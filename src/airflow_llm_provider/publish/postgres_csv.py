"""Spells a batch as the CSV that PostgreSQL's COPY reads. Arrow does that a column at a time."""

import re
from collections.abc import Collection, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
from pyarrow import types

from airflow_llm_provider.publish.values import as_text, fit, with_items
from airflow_llm_provider.sources.schemas import is_list

_ESCAPED_NUL = re.compile(r"(\\\\)|\\u0000")


def encode(batch: pa.RecordBatch, spellings: Sequence[str], exact: Collection[int | None]) -> tuple[bytes, int]:
    """Return the CSV, and the number of NUL characters that were dropped, since PostgreSQL can't hold them.

    :param spellings: Those of the first columns.
    :param exact: The columns that keep theirs, and so are refused.
    """
    columns, dropped = batch.columns, 0
    columns[: len(spellings)] = map(_spelt, columns, spellings)
    data = _csv(columns)
    if b"\0" not in data and ("json" not in spellings or b"\\u0000" not in data):
        return data, 0
    for index, spelling in enumerate(spellings):
        if index not in exact and columns[index].type == pa.string():
            columns[index], count = _without_nuls(columns[index], spelling == "json")
            dropped += count
    return _csv(columns), dropped


def _csv(columns: list[pa.Array]) -> bytes:
    batch, sink = pa.record_batch(columns, list(map(str, range(len(columns))))), pa.BufferOutputStream()
    pyarrow.csv.write_csv(batch, sink, pyarrow.csv.WriteOptions(include_header=False))
    return bytes(sink.getvalue())


def _spelt(array: pa.Array, spelling: str) -> pa.Array:
    kind = array.type
    if is_list(kind) and spelling == "vector":
        return _enclosed(
            "[", pc.binary_join(with_items(array, lambda items: as_text(items).fill_null("NULL")), ","), "]"
        )
    if is_list(kind) and spelling == "array":
        return _enclosed("{", pc.binary_join(with_items(array, _items), ","), "}")
    if types.is_binary(kind) or types.is_large_binary(kind) or types.is_fixed_size_binary(kind):
        return pa.array([value if value is None else f"\\x{value.hex()}" for value in array.to_pylist()], pa.string())
    return array if types.is_integer(kind) else fit(array, pa.string())


def _items(items: pa.Array) -> pa.Array:
    texts = _spelt(items, "array").cast(pa.string())
    if not is_list(items.type):
        texts = _enclosed('"', pc.replace_substring(pc.replace_substring(texts, "\\", "\\\\"), '"', '\\"'), '"')
    return texts.fill_null("NULL")


def _enclosed(left: str, texts: pa.Array, right: str) -> pa.Array:
    return pc.binary_join_element_wise(left, texts, right, "")


def _without_nuls(texts: pa.Array, is_json: bool) -> tuple[pa.Array, int]:
    dropped = pc.sum(pc.count_substring(texts, "\0")).as_py() or 0
    texts = pc.replace_substring(texts, "\0", "")
    if not is_json:
        return texts, dropped
    before = pc.sum(pc.binary_length(texts)).as_py() or 0
    texts = pa.array([text and _ESCAPED_NUL.sub(r"\1", text) for text in texts.to_pylist()], pa.string())
    return texts, dropped + (before - (pc.sum(pc.binary_length(texts)).as_py() or 0)) // len(r"\u0000")
