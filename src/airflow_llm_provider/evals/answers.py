"""``Answers`` reads the ids, the responses and how each row ended from a table, whoever wrote it."""

import json
import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any, Literal

import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.errors import InvalidInput, nearest
from airflow_llm_provider.evals.cells import Cells
from airflow_llm_provider.evals.extract import without_thinking
from airflow_llm_provider.evals.questions import Questions
from airflow_llm_provider.sources.columns import find_column
from airflow_llm_provider.sources.schemas import without_nulls

#: ``failed`` is the engine's doing. The rest are the model's.
Status = Literal["answered", "failed", "invalid", "cut_off", "empty"]


@dataclass(frozen=True)
class ColumnRoles:
    """These name the column that has each role. A summary stores them, so a baseline keeps its own."""

    id: str | None = None
    response: str | None = None
    expected: str | None = None
    sample: str | None = None


@dataclass(frozen=True)
class Answers:
    table: pa.Table
    roles: ColumnRoles
    #: Messages use this to say where the table came from.
    origin: str

    def __len__(self) -> int:
        return int(self.table.num_rows)

    def find(self, name: str) -> list[str] | None:
        """Return the path to a column, or to a struct's field that is named as ``column.field``."""
        fields, path = self.table.schema, []
        for part in [name] if find_column(name, fields) else name.split("."):
            if not (found := find_column(part, fields)):
                return None
            path.append(found)
            kind = fields.field(found).type
            fields = pa.schema(kind if pa.types.is_struct(kind) else [])
        return path

    def column(self, name: str, option: str = "a column") -> Cells:
        if not (path := self.find(name)):
            known = [*self.table.column_names, *self.table.flatten().column_names]
            raise InvalidInput(f"{self.origin} has no column {name!r}, which {option} names. {nearest(name, known)}")
        values = self.table.column(path[0])
        return Cells(pc.struct_field(values, path[1:]) if path[1:] else values)

    def optional(self, name: str) -> Cells:
        return self.column(name) if self.find(name) else Cells(pa.chunked_array([pa.nulls(len(self), pa.string())]))

    def texts(self, name: str, option: str) -> pa.ChunkedArray:
        """Return a column that must have a value in every row."""
        texts = trimmed(self.column(name, option))
        if (empty := pc.index(texts, "").as_py()) >= 0:
            raise InvalidInput(f"Row {empty + 1} of {self.origin} has no {name!r}, which {option} needs.")
        return texts

    @cached_property
    def prefix(self) -> str:
        """Return the prefix of the columns beside the response, such as ``judge_`` for ``judge_parsed.correct``."""
        match = re.fullmatch(r"(.*)(?:response|parsed|tool_calls)(?:\..*)?", self.roles.response or "", re.IGNORECASE)
        return match[1] if match else "llm_"

    @cached_property
    def ids(self) -> Cells:
        if self.roles.id is None:
            return Cells(pa.array(range(1, len(self) + 1)).cast(pa.large_string()))
        return Cells(self.texts(self.roles.id, "id_column"))

    @cached_property
    def questions(self) -> Questions:
        return Questions.of(self.ids.values)

    @cached_property
    def responses(self) -> Cells:
        name = self.roles.response
        return Cells(pa.nulls(len(self)) if name is None else self.column(name, "response_column").values, as_text)

    @cached_property
    def job_prefixes(self) -> list[str]:
        """Return the column prefixes of the batch jobs that made the table. A judge's results have two."""
        names = self.table.column_names
        prefixes = [name.removesuffix("row_id") for name in names if name.endswith("_row_id")]
        return [prefix for prefix in prefixes if prefix == "llm_" or f"{prefix}error" in names]

    @cached_property
    def errors(self) -> list[Any]:
        columns = [self.optional(f"{prefix}error") for prefix in dict.fromkeys([self.prefix, *self.job_prefixes])]
        if all(column.values.null_count == len(self) for column in columns):
            return [None] * len(self)
        return [next(filter(_is_error, filter(None, row)), None) for row in zip(*columns, strict=True)]

    @cached_property
    def answered(self) -> list[bool]:
        """Say whether each row has anything to score."""
        if self.roles.response is None:
            return [error is None for error in self.errors]
        calls = self.optional(f"{self.prefix}tool_calls")
        return [bool(without_thinking(text).strip() or call) for text, call in zip(self.responses, calls, strict=True)]

    @cached_property
    def statuses(self) -> list[Status]:
        cut_off = pc.equal(pc.utf8_lower(trimmed(self.optional(f"{self.prefix}finish_reason"))), "length")
        return list(map(_status, self.answered, self.errors, Cells(cut_off)))

    @cached_property
    def failed_rows(self) -> list[int]:
        return [row for row, status in enumerate(self.statuses) if status == "failed"]

    def only(self, rows: Sequence[int]) -> "Answers":
        return replace(self, table=self.table.take(pa.array(rows, pa.int64())))

    def check_ids(self, *, repeats_allowed: bool) -> None:
        """Refuse repeated ids, unless they are told apart as samples."""
        keys = {"id": self.ids.values}
        if self.roles.sample:
            keys["sample"] = self.texts(self.roles.sample, "sample_column")
        if repeats_allowed or len(self.questions) == len(self):
            return
        counts = pa.table(keys).group_by(list(keys), use_threads=False).aggregate([([], "count_all")])
        if repeated := Cells(counts.filter(pc.field("count_all") > 1)["id"]):
            raise InvalidInput(
                f"In {self.origin}, {self.roles.id!r} repeats: {quoted(repeated)}. Set id_column to a column that "
                "tells questions apart, or if these are samples of one question, set cluster_by to the id column."
            )


def as_text(value: Any) -> str:
    """Spell a value in one way, whether a CSV, JSONL or Parquet file held it."""
    if type(value) is str:
        return value
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    if isinstance(value, bool | dict | list):
        return json.dumps(without_nulls(value), ensure_ascii=False, sort_keys=True, default=str)
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def trimmed(cells: Cells) -> pa.ChunkedArray:
    """Spell each cell as text, without the spaces around it. Where that changes nothing, the text is not copied."""
    if cells.values.type not in (pa.string(), pa.large_string()):
        return pa.chunked_array([pa.array((as_text(x).strip() for x in cells), pa.large_string(), size=len(cells))])
    chunks = [each.cast(pa.large_string()).fill_null("") for each in cells.values.chunks]
    pairs = ((each, pc.utf8_trim_whitespace(each)) for each in chunks)
    return pa.chunked_array([old if old.equals(new) else new for old, new in pairs], pa.large_string())


def quoted(listed: Collection[str] | Cells, most: int = 5) -> str:
    more = f" and {len(listed) - most:,} more" if len(listed) > most else ""
    return ", ".join(repr(name[:80]) for name in islice(listed, most)) + more


def _is_error(cell: Any) -> bool:
    if isinstance(cell, dict):
        return any(cell.values())
    return as_text(cell).strip().casefold() not in {"", "0", "false", "none", "null", "nan", "na", "n/a", "-"}


def _status(answered: bool, error: Any, cut_off: bool) -> Status:
    if isinstance(error, dict) and error.get("kind") == "invalid_output":
        return "cut_off" if cut_off else "invalid"
    # In a table that isn't ours, text beside an answer may describe the model's mistake and not the engine's.
    if isinstance(error, dict) or (error is not None and not answered):
        return "failed"
    return "cut_off" if cut_off else "answered" if answered else "empty"
