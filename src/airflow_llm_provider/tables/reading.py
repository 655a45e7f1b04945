"""Any shard as batches of a given schema and a bounded size."""

from __future__ import annotations

import lzma
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.errors import InvalidInput, NoRows, nearest
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.tables import arrays, delimited, json_lines, limits, parquet, text
from airflow_llm_provider.tables.schemas import unify
from airflow_llm_provider.tables.shards import Layout, Shard, find_shards

_TEXT_FORMATS = {".jsonl": json_lines, ".ndjson": json_lines, ".json": json_lines, ".csv": delimited, ".tsv": delimited}
_BATCH_ROWS = 16_384


def describe(storage: Storage, shard: Shard) -> Layout:
    """A shard's columns and size: from a Parquet file's footer and a sample, or from one pass over a text file."""
    with _opened(storage, shard) as (reader, file):
        layout: Layout = reader.describe(file, shard.url)
    schema, row_bytes = layout.schema, layout.row_bytes
    # Where the file has the column too, as DuckDB and Polars can write it, the file knows its type.
    for name, value in shard.partitions.items():
        if name not in schema.names:
            schema = schema.append(pa.field(name, pa.string()))
            row_bytes += len(value or "") + 8
    return Layout(schema, layout.rows, row_bytes)


def read_batches(
    storage: Storage, shard: Shard, schema: pa.Schema | None = None, *, start: int = 0, stop: int | None = None
) -> Iterator[pa.RecordBatch]:
    """Rows ``start`` up to ``stop``, with exactly the schema's columns and types. One that the shard lacks is null."""
    if schema is None:
        schema = describe(storage, shard).schema
    if stop is not None and stop <= start:
        return
    with _opened(storage, shard) as (reader, file):
        batches = reader.read(file, shard.url, schema, start, sys.maxsize if stop is None else stop)
        for batch in _resized(batches, shard.url, start):
            yield _conform(batch, schema, shard)


def read_table(storage: Storage, sources: Sequence[str], columns: Sequence[str] | None = None) -> pa.Table:
    """All the rows of some sources, in memory."""
    layouts = {shard: describe(storage, shard) for shard in find_shards(storage, sources)}
    if not any(layout.rows for layout in layouts.values()):
        raise NoRows(f"There are no rows at {', '.join(sources)}. Check the path, and the task that writes there.")
    known = dict.fromkeys(name for layout in layouts.values() for name in layout.schema.names)
    wanted = dict.fromkeys(known if columns is None else columns)
    for name in wanted:
        if name not in known:
            raise InvalidInput(f"{', '.join(sources)} has no column {name!r}. {nearest(name, known)}")
    found = unify(
        (shard.name, pa.schema([field for field in layout.schema if field.name in wanted]))
        for shard, layout in layouts.items()
    )
    schema = pa.schema([found.field(name) for name in wanted])
    return pa.Table.from_batches([batch for shard in layouts for batch in read_batches(storage, shard, schema)], schema)


@contextmanager
def _opened(storage: Storage, shard: Shard) -> Iterator[tuple[Any, Any]]:
    """The module for a shard's format, and the file as that module wants it."""
    stem, extension = os.path.splitext(shard.url.lower())
    if compression := text.COMPRESSIONS.get(extension):
        extension = os.path.splitext(stem)[1]
    try:
        with shard.open(storage) as file:
            if extension in _TEXT_FORMATS:
                yield _TEXT_FORMATS[extension], text.decode(file, compression)
                return
            # Hive gives its files no extension, so any other name may be Parquet.
            if (extension != ".parquet" or compression) and file.read(4) != b"PAR1":
                raise InvalidInput(
                    f"{shard.url} is not Parquet, and isn't named .jsonl, .ndjson, .json, .csv or .tsv (with .gz, "
                    ".bz2, .xz or .zst if compressed). Convert or rename it, or leave it out with a glob."
                )
            yield parquet, file
    except UnicodeDecodeError as error:
        raise InvalidInput(
            f"{shard.url} is not UTF-8 text: it holds the byte {error.object[error.start]:#04x}. "
            'Save it as UTF-8 ("CSV UTF-8" in Excel) or, if it is compressed, name it so.'
        ) from None
    except (pa.ArrowException, OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        if isinstance(error, MemoryError):
            raise
        raise InvalidInput(
            f"Can't read {shard.url}: {str(error).strip().rstrip('.')[:300]}. "
            "If it is damaged or cut short, write it again."
        ) from error


def _resized(batches: Iterable[pa.RecordBatch], url: str, row: int) -> Iterator[pa.RecordBatch]:
    """Join small batches and split large ones, by their decoded size. Each result is a copy, and so pins nothing."""
    for joined in _joined(batches):
        sizes = arrays.row_sizes(joined)
        if pc.max(sizes).as_py() > limits.ROW_BYTES:
            place = pc.index(pc.greater(sizes, limits.ROW_BYTES), True).as_py()
            raise limits.row_too_large(f"Row {row + place + 1:,} of {url}")
        row += joined.num_rows
        yield from _halved(joined, sizes, copied=True)


def _joined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    held: list[pa.RecordBatch] = []
    weight = rows = 0
    for batch in batches:
        size = batch.get_total_buffer_size()
        if held and (weight + size > limits.BATCH_BYTES or rows >= _BATCH_ROWS or batch.schema != held[0].schema):
            yield _copied(held)
            held, weight, rows = [], 0, 0
        held.append(batch)
        weight, rows = weight + size, rows + batch.num_rows
    if held:
        yield _copied(held)


def _copied(batches: list[pa.RecordBatch]) -> pa.RecordBatch:
    """As one batch that pins no other's buffers. Airflow 3.1 pins pyarrow 18, which has no ``concat_batches``."""
    return pa.RecordBatch.from_struct_array(pa.concat_arrays([batch.to_struct_array() for batch in batches]))


def _halved(batch: pa.RecordBatch, sizes: pa.Array, *, copied: bool = False) -> Iterator[pa.RecordBatch]:
    if batch.num_rows == 1 or pc.sum(sizes).as_py() <= limits.BATCH_BYTES:
        yield batch if copied else _copied([batch])
    else:
        half = batch.num_rows // 2
        yield from _halved(batch[:half], sizes[:half])
        yield from _halved(batch[half:], sizes[half:])


def _conform(batch: pa.RecordBatch, schema: pa.Schema, shard: Shard) -> pa.RecordBatch:
    if not schema:
        return batch.select([])
    stored = dict(zip(batch.schema.names, batch.columns, strict=True))
    partitions = shard.partitions
    columns = []
    for field in schema:
        if (column := stored.get(field.name)) is None:
            value = partitions.get(field.name)
            column = pa.nulls(batch.num_rows) if value is None else pa.repeat(value, batch.num_rows)
        try:
            if column.type != field.type:
                empty = pa.types.is_null(column.type)
                column = pa.nulls(len(column), field.type) if empty else arrays.decoded(column).cast(field.type)
            column.validate(full=True)
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError) as error:
            raise InvalidInput(
                f"Column {field.name!r} of {shard.url} can't be read as {field.type}: {error}. "
                "Write it again, with the same type in every file."
            ) from None
        columns.append(column)
    return pa.record_batch(columns, schema=schema)
