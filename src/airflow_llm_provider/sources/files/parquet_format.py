"""A Parquet file is read a few pages at a time."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.base import Layout, Span
from airflow_llm_provider.sources.batches import resized, row_sizes, spans_of
from airflow_llm_provider.sources.schemas import plain_schema

_WIDTHS = {"BOOLEAN": 1, "INT32": 4, "FLOAT": 4, "INT64": 8, "DOUBLE": 8, "INT96": 8, "BYTE_ARRAY": 8}
#: At most this many rows are decoded at once, since no footer says where short rows give way to long ones.
_MOST_ROWS = 256
#: A row group is measured row by row if it holds this much more than its first rows lead one to expect.
_HIDDEN_BYTES = 2 * limits.BATCH_BYTES
_LONG_ROW = 32 << 10


def describe(file: IO[bytes], url: str) -> Layout:
    parquet = _open(file)
    schema = plain_schema(parquet.schema_arrow, url)
    for name in _range_index(parquet):
        schema = schema.append(pa.field(name, pa.int64()))
    return Layout(schema, list(_spans(file, parquet, url)))


def read(file: IO[bytes], url: str, schema: pa.Schema, start: int, stop: int) -> Iterator[pa.RecordBatch]:
    """Yield the rows from ``start`` up to ``stop``, with those of the schema's columns that the file has."""
    parquet = _open(file, streams=len(schema))
    footer = parquet.metadata
    stored = set(parquet.schema_arrow.names)
    columns = [name for name in schema.names if name in stored]
    index = _range_index(parquet)
    end = 0
    for group in range(footer.num_row_groups):
        row, end = end, end + footer.row_group(group).num_rows
        if row >= stop:
            return
        if end <= max(start, row):
            continue
        for batch in _batches(parquet, group, columns):
            first, row = row, row + batch.num_rows
            if row > start:
                for name, values in index.items():
                    batch = batch.append_column(name, pa.array(values[first:row], pa.int64()))
                low = max(start - first, 0)
                yield batch.slice(low, min(stop, row) - first - low)
            if row >= stop:
                return
        if row != end:
            raise pa.ArrowInvalid(f"row group {group} holds other rows than the footer says")


def _open(file: IO[bytes], streams: int = 32, **options: Any) -> pq.ParquetFile:
    return pq.ParquetFile(
        file,
        # Without a buffer, or with pre-buffering, whole column chunks are loaded.
        buffer_size=max(64 << 10, min(4 << 20, (32 << 20) // max(streams, 1))),
        pre_buffer=False,
        # Spark's timestamps have microseconds, and 9999-12-31 would wrap around in nanoseconds.
        coerce_int96_timestamp_unit="us",
        page_checksum_verification=True,
        **options,
    )


def _batches(parquet: pq.ParquetFile, group: int, columns: list[str]) -> Iterator[pa.RecordBatch]:
    """Yield a row group in batches whose length follows the size of its rows."""
    step = 4
    for batch in parquet.iter_batches(step, [group], columns, use_threads=False):
        fitting = limits.BATCH_BYTES * batch.num_rows // max(batch.get_total_buffer_size(), 1)
        step = max(1, min(fitting, step * 8, _MOST_ROWS))
        parquet.reader.set_batch_size(step)
        yield batch


def _range_index(parquet: pq.ParquetFile) -> dict[str, range]:
    """pandas stores a named index of evenly spaced integers only as a note, and ids are often just that."""
    schema = parquet.schema_arrow
    try:
        indexes = json.loads((schema.metadata or {})[b"pandas"])["index_columns"]
        ranges = {i["name"]: range(i["start"], i["stop"], i["step"]) for i in indexes if isinstance(i, dict)}
    except (KeyError, TypeError, ValueError):
        return {}
    return {
        name: values
        for name, values in ranges.items()
        if isinstance(name, str) and name not in schema.names and len(values) == parquet.metadata.num_rows
    }


def _spans(file: IO[bytes], parquet: pq.ParquetFile, url: str) -> Iterator[Span]:
    """Estimate the rows' sizes from the footer and a sample. A group in which the two disagree is read in full."""
    footer = parquet.metadata
    counts = {group: rows for group in range(footer.num_row_groups) if (rows := footer.row_group(group).num_rows)}
    stated = {group: _stated_row_bytes(footer, group, url) * rows for group, rows in counts.items()}
    kinds = {group: _kind(stated[group] / rows, _repetition(footer.row_group(group))) for group, rows in counts.items()}
    # Of each kind, the group that seems to repeat the most text speaks for the others.
    speakers = {kinds[group]: group for group in sorted(counts, key=lambda group: _repetition(footer.row_group(group)))}
    known = {group: spans_of(_sampled_sizes(file, footer, group, url)) for group in speakers.values()}

    def measured(group: int) -> list[Span]:
        batches = _batches(parquet, group, parquet.schema_arrow.names)
        first = sum(rows for earlier, rows in counts.items() if earlier < group)
        return [span for batch in resized(batches, url, first) for span in spans_of(row_sizes(batch))]

    for group, sample in known.items():
        # Long rows at the top that the footer accounts for are no repeated text, and say nothing of the others.
        atypical = _mean(sample) > max(_LONG_ROW, 4 * stated[group] / counts[group])
        if atypical and sum(span.size for span in sample) <= 1.1 * stated[group]:
            known[group] = measured(group)
    for group, rows in counts.items():
        spans = known.get(group, [])
        left, size = rows - sum(span.rows for span in spans), stated[group] - sum(span.size for span in spans)
        expected = left * _mean(known[speakers[kinds[group]]])
        if left and expected and size - expected > max(_HIDDEN_BYTES, size / 4):
            yield from measured(group)
        else:
            yield from [*spans, Span(left, max(size, expected))] if left else spans


def _kind(row_bytes: float, repetition: float) -> tuple[int, int]:
    """Groups are of one kind if the footer gives them both figures within a factor of four."""
    return int(row_bytes).bit_length() // 2, int(repetition).bit_length() // 2


def _mean(spans: list[Span]) -> int:
    return sum(span.size for span in spans) // max(1, sum(span.rows for span in spans))


def _chunks(group: Any) -> list[Any]:
    return [group.column(index) for index in range(group.num_columns)]


def _stated_row_bytes(footer: Any, index: int, url: str) -> int:
    """Work out the mean size of a group's rows from the footer, which counts repeated text only once."""
    group = footer.row_group(index)
    total = 0
    for column, chunk in enumerate(_chunks(group)):
        total += chunk.num_values * (_WIDTHS.get(chunk.physical_type) or max(footer.schema.column(column).length, 16))
        total += chunk.total_uncompressed_size if chunk.physical_type == "BYTE_ARRAY" else 0
    if total // group.num_rows > limits.ROW_BYTES:
        raise limits.row_too_large(f"A row in group {index + 1} of {url}")
    return int(total // group.num_rows) + 1


def _repetition(group: Any) -> float:
    """The result is high where few bytes stand for much text, as when a dictionary repeats a long prompt."""

    def ratio(chunk: Any) -> float:
        dictionary = chunk.data_page_offset - chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
        return float(chunk.total_uncompressed_size / max(chunk.total_compressed_size - dictionary, 1))

    return max((ratio(chunk) for chunk in _chunks(group) if chunk.physical_type == "BYTE_ARRAY"), default=0)


def _sampled_sizes(file: IO[bytes], footer: Any, group: int, url: str) -> pa.Array:
    """Measure a group's first rows. Their text stays in its dictionary, so even many rows take little memory."""
    group_footer = footer.row_group(group)
    texts = [chunk for chunk in _chunks(group_footer) if chunk.physical_type == "BYTE_ARRAY"]
    if not texts:
        return pa.array([], pa.int64())
    deltas = {chunk.path_in_schema for chunk in texts if any(name.startswith("DELTA") for name in chunk.encodings)}
    coded = [chunk.path_in_schema for chunk in texts if chunk.path_in_schema not in deltas]
    parquet = _open(file, metadata=footer, read_dictionary=coded)
    # A step can't decode more than the chunks hold, unless they are delta-encoded.
    harmless = not deltas and sum(chunk.total_uncompressed_size for chunk in texts) <= 64 << 20
    leaves = [chunk.path_in_schema for chunk in texts]
    sizes: list[pa.Array] = []
    step, budget = 1, None
    for batch in islice(parquet.iter_batches(step, [group], leaves, use_threads=False), 40):
        sizes.append(row_sizes(batch))
        budget = budget or batch.get_total_buffer_size() + (1 << 20) + (len(texts) << 18)
        if batch.get_total_buffer_size() > budget:
            break
        step = min(step * 4, 1 << 15 if harmless else 64)
        parquet.reader.set_batch_size(step)
    sampled = pa.chunked_array(sizes, pa.int64()).combine_chunks()
    if (pc.max(sampled).as_py() or 0) > limits.ROW_BYTES:
        raise limits.row_too_large(f"A row in group {group + 1} of {url}")
    others = sum(chunk.num_values * 8 for chunk in _chunks(group_footer) if chunk.physical_type != "BYTE_ARRAY")
    return pc.add(sampled, others // group_footer.num_rows)
