"""CSV and TSV. Every cell is the text that was typed, and an empty one is null."""

from __future__ import annotations

import csv
import logging
from collections.abc import Iterator
from itertools import islice
from typing import IO

import pyarrow as pa

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.tables import arrays, limits, text
from airflow_llm_provider.tables.dialect import SAMPLE, Dialect, extent, sniff
from airflow_llm_provider.tables.schemas import tidy
from airflow_llm_provider.tables.shards import Layout

log = logging.getLogger(__name__)


def describe(file: IO[str], url: str) -> Layout:
    names, rows = _table(file, url, tell=True)
    count = row_bytes = 0
    for group in text.groups(rows):
        count += len(group)
        weights = [len("".join(cells).encode()) for cells in group]
        row_bytes = max(row_bytes, arrays.heaviest_stretch(pa.array(weights, pa.int64())))
    return Layout(pa.schema([(name, pa.string()) for name in names]), count, row_bytes + 8 * len(names) + 1)


def read(file: IO[str], url: str, schema: pa.Schema, start: int, stop: int) -> Iterator[pa.RecordBatch]:
    names, rows = _table(file, url)
    wanted = set(schema.names)
    for group in text.groups(islice(rows, start, stop)):
        columns = {
            name: pa.array([row[index] or None for row in group], pa.string())
            for index, name in enumerate(names)
            # One column is always built, to carry the number of rows.
            if name in wanted or not index
        }
        yield pa.record_batch(columns)


def _table(file: IO[str], url: str, *, tell: bool = False) -> tuple[list[str], Iterator[tuple[list[str], int]]]:
    """The column names, and each row with its size."""
    # The module's limit of 128 KiB for a cell is process-wide, and can only be raised for all.
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES + 1))
    head = file.read(SAMPLE)
    dialect = sniff(head, "\t,;|" if ".tsv" in url.lower().rpartition("/")[2] else ",;\t|")
    records = _records(text.lines(file, url, head), dialect, url)
    titles = [cells for cells, _, _ in islice(records, dialect.above) if extent(cells)]
    header = next(records, ([], 0, 0))[0]
    names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(header[: extent(header)])]
    if len(names) > limits.COLUMNS:
        raise limits.too_wide(url)
    tidy(pa.schema([(name, pa.string()) for name in names]), url)
    if titles and tell:
        log.info("Skipping %d title row(s) of %s, above the header %s.", len(titles), url, ", ".join(names[:10]))

    def rows() -> Iterator[tuple[list[str], int]]:
        width = len(names)
        for cells, size, line in records:
            # A header comes again where files were joined.
            if not "".join(cells).strip() or (width > 1 and cells == header):
                continue
            if len(cells) != width and (len(cells) < width or extent(cells) > width):
                raise InvalidInput(
                    f"Line {line:,} of {url} has {len(cells)} cell(s), and the header {width} "
                    f"({', '.join(names[:10])}). Give each row a cell for each column, and put text that holds "
                    f"{dialect.separator!r} or a line break in double quotes."
                )
            yield cells, size

    return names, rows()


def _records(lines: Iterator[str], dialect: Dialect, url: str) -> Iterator[tuple[list[str], int, int]]:
    """Each record with its size and its first line."""
    size, first = 0, 1

    def counted() -> Iterator[str]:
        nonlocal size
        for line in lines:
            size += len(line)
            if size > limits.ROW_BYTES:
                raise limits.row_too_large(
                    f"The row that starts on line {first:,} of {url}, perhaps with an open quote,"
                )
            yield line

    reader = csv.reader(counted(), delimiter=dialect.separator, skipinitialspace=dialect.spaced, strict=True)
    try:
        for cells in reader:
            yield cells, size, first
            size, first = 0, reader.line_num + 1
    except csv.Error as error:
        raise InvalidInput(
            f"The row that starts on line {first:,} of {url} has a quote that isn't closed, or text after one "
            f'({error}). If the file is whole, put the cell in double quotes and write each " inside it as "".'
        ) from None
