"""Which separator a CSV file uses and where its header is. ``csv.Sniffer`` is misled by prose, which is all we read."""

from __future__ import annotations

import csv
import io
import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice

SAMPLE = 1 << 18

#: Stands for the separator of a file with one column, whose commas are text.
_NO_SEPARATOR = "\x1f"
_TITLE_ROWS = 20
_NOTE = re.compile(r"# |sep=.?$")
_NAME = re.compile(r"\s*[\w.-]+\s*")
_SENTENCE = re.compile(r"^.{80}|\w[.!]$")

Records = list[list[str]]


@dataclass(frozen=True)
class Dialect:
    separator: str
    #: How many records, empty ones too, come before the header.
    above: int
    #: Whether a space follows each separator.
    spaced: bool = False


def extent(cells: list[str]) -> int:
    """How many cells there are, up to the last that isn't empty."""
    return next((index for index in range(len(cells), 0, -1) if cells[index - 1].strip()), 0)


def sniff(head: str, separators: str) -> Dialect:
    """From a file's first ``SAMPLE`` characters. Of separators that fit equally well, the first wins."""
    if fits := [fit for separator in separators if (fit := _table(head, separator))]:
        return max(fits, key=lambda fit: fit[0])[1]
    for separator in separators:
        records = _sample(head, separator)
        header = _lone_header(records)
        # A spreadsheet pads one column with separators where others were once in use.
        if records and len(records[header]) > 1 == extent(records[header]):
            return Dialect(separator, header)
    return Dialect(_NO_SEPARATOR, _lone_header(_sample(head, _NO_SEPARATOR)))


def _sample(head: str, separator: str, *, spaced: bool = True) -> Records:
    records: Records = []
    with suppress(csv.Error):
        reader = csv.reader(io.StringIO(head, newline=""), delimiter=separator, skipinitialspace=spaced)
        records.extend(islice(reader, 200))
    return records[:-1] if len(head) >= SAMPLE and len(records) > 2 else records


def _table(head: str, separator: str) -> tuple[tuple[float, int, int], Dialect] | None:
    """How well a separator makes a table of two or more columns."""
    records = _sample(head, separator)
    filled = [index for index, cells in enumerate(records) if extent(cells)]
    if (header := _header(records)) is None:
        return None
    width = extent(records[header])
    rows = [records[index] for index in filled if index > header]
    share = sum(len(row) >= width >= extent(row) for row in rows) / len(rows) if rows else 1
    typed = _sample(head, separator, spaced=False)[header:]
    spaced = bool(typed) and all(cell.startswith(" ") for cell in typed[0][1:width])
    if header > filled[0]:
        # One column of sentences with a comma in each looks like a title and a table.
        sentences = spaced or not rows or any(_SENTENCE.search(cell) for cell in records[header])
        if share < 0.8 or (sentences and _NAME.fullmatch(records[_lone_header(records)][0].rstrip(",;|"))):
            return None
    return (share, -header, width), Dialect(separator, header, spaced)


def _header(records: Records) -> int | None:
    wide = [index for index, cells in enumerate(records) if extent(cells) > 1]
    if not wide or wide[0] > _TITLE_ROWS:
        return None
    header = wide[0]
    usual = Counter(extent(records[index]) for index in wide).most_common(1)[0][0]
    start = next(index for index in wide if extent(records[index]) >= usual)
    # Notes of several cells, such as "Exported,2024-05-01", are titles where something sets them apart.
    if header < start <= _TITLE_ROWS and (not extent(records[start - 1]) or _NOTE.match(records[start - 1][0])):
        header = start
    # Merged cells that group the columns leave a row that is mostly gaps.
    cells, below = records[header], records[header + 1 : header + 2]
    gaps = sum(not cell.strip() for cell in cells[1:])
    if below and gaps * 2 >= len(cells) == extent(below[0]) and all(below[0]):
        return header + 1
    return header


def _lone_header(records: Records) -> int:
    """With one column, only a comment, or a phrase that an empty row sets apart from a name, is a title."""
    filled = [index for index, cells in enumerate(records[:_TITLE_ROWS]) if extent(cells) and not _NOTE.match(cells[0])]
    named = next((index for index in filled if _NAME.fullmatch(records[index][0])), 0)
    return named if named and not extent(records[named - 1]) else next(iter(filled), 0)
