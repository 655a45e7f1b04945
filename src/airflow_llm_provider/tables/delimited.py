"""CSV and TSV. Every cell is the text that was typed, and an empty one is null."""

from __future__ import annotations

import csv
import io
import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import IO

import pyarrow as pa

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.tables import arrays, limits, text
from airflow_llm_provider.tables.schemas import tidy
from airflow_llm_provider.tables.shards import Layout

log = logging.getLogger(__name__)

#: Stands for the separator of a file with one column, whose commas are text.
_NO_SEPARATOR = "\x1f"
_TITLE_ROWS = 20


@dataclass(frozen=True)
class _Dialect:
    separator: str
    #: How many records, empty ones too, come before the header.
    above: int
    #: Whether a space follows each separator.
    spaced: bool = False


def describe(file: IO[str], url: str) -> Layout:
    names, rows = _table(file, url, tell=True)
    count = row_bytes = 0
    for group, sizes in text.groups(rows):
        count += len(group)
        weights = sizes if all(map(str.isascii, map("".join, group))) else [len("".join(r).encode()) for r in group]
        row_bytes = max(row_bytes, arrays.heaviest_stretch(pa.array(weights, pa.int64())))
    return Layout(pa.schema([(name, pa.string()) for name in names]), count, row_bytes + 8 * len(names) + 1)


def read(file: IO[str], url: str, schema: pa.Schema, start: int, stop: int) -> Iterator[pa.RecordBatch]:
    names, rows = _table(file, url)
    wanted = set(schema.names)
    for group, _ in text.groups(islice(rows, start, stop)):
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
    head = file.read(1 << 18)
    dialect = _sniff(head, url, whole=len(head) < 1 << 18)
    records = _records(text.lines(file, url, head), dialect, url)
    titles = [cells for cells, _, _ in islice(records, dialect.above) if _extent(cells)]
    header = next(records, ([], 0, 0))[0]
    names = [cell.strip() or f"column_{index + 1}" for index, cell in enumerate(header[: _extent(header)])]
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
            if len(cells) != width and (len(cells) < width or _extent(cells) > width):
                raise InvalidInput(
                    f"Line {line:,} of {url} has {len(cells)} cell(s), and the header {width} "
                    f"({', '.join(names[:10])}). Give each row a cell for each column, and put text that holds "
                    f"{dialect.separator!r} or a line break in double quotes."
                )
            yield cells, size

    return names, rows()


def _records(lines: Iterator[str], dialect: _Dialect, url: str) -> Iterator[tuple[list[str], int, int]]:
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
            if (
                len(line) > 1 << 20
                and '"' not in line
                and size == len(line)
                and line.count(dialect.separator) > 1 << 20
            ):
                raise limits.too_wide(f"Line {first:,} of {url}")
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


def _extent(cells: list[str]) -> int:
    """How many cells there are, up to the last that isn't empty."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def _sniff(head: str, url: str, *, whole: bool) -> _Dialect:
    """The separator under which the most rows are as wide as their header. ``csv.Sniffer`` is misled by prose."""
    separators = "\t,;|" if ".tsv" in url.lower().rpartition("/")[2] else ",;\t|"
    fits = [fit for separator in separators if (fit := _fit(_sample(head, separator, whole), separator))]
    if fits:
        return max(fits, key=lambda fit: fit[0])[1]
    # One column. Spreadsheets pad its rows with separators only when other columns were once in use.
    for separator in (*separators, _NO_SEPARATOR):
        sample = _sample(head, separator, whole)
        header = next((index for index, cells in enumerate(sample) if _extent(cells)), 0)
        if separator == _NO_SEPARATOR or (sample and len(sample[header]) > 1):
            break
    return _Dialect(separator, header)


def _sample(head: str, separator: str, whole: bool) -> list[list[str]]:
    records: list[list[str]] = []
    with suppress(csv.Error):
        records.extend(
            islice(csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=True), 200)
        )
    return records if whole or len(records) < 2 else records[:-1]


def _fit(sample: list[list[str]], separator: str) -> tuple[tuple[float, int, int], _Dialect] | None:
    """How well a separator makes a table of two or more columns, and where its header is."""
    filled = [index for index, cells in enumerate(sample) if _extent(cells)]
    wide = [index for index in filled if _extent(sample[index]) > 1]
    if not wide or filled.index(wide[0]) > _TITLE_ROWS:
        return None
    header = wide[0]
    # Notes of several cells, such as "Exported,2024-05-01", count as titles where an empty row sets them apart.
    usual = Counter(_extent(sample[index]) for index in wide).most_common(1)[0][0]
    start = next(index for index in wide if _extent(sample[index]) >= usual)
    if header < start <= _TITLE_ROWS and not _extent(sample[start - 1]):
        header = start
    cells = sample[header]
    rows = [sample[index] for index in filled if index > header]
    share = sum(len(row) >= _extent(cells) >= _extent(row) for row in rows) / len(rows) if rows else 1
    if header > filled[0] and (share < 0.8 or not rows or any(len(cell) > 100 for cell in cells)):
        return None
    return (share, -header, _extent(cells)), _Dialect(separator, header)
