"""Finds out what a destination holds, from its parts and its journal, so that a report can't disagree with them."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.checkpoint.counts import Counts, total
from airflow_llm_provider.checkpoint.destination import Footer
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.plan import Part, row_id
from airflow_llm_provider.checkpoint.row_keys import RowKeys
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.reporting.preview import answer_text, shortened
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import KEY_BYTES, Answer

#: These count as kinds of row, beside the kinds of error.
CUT_OFF, _EXAMPLE = "cut_off", "example"
#: No text in a report is longer than this.
LONGEST_TEXT = 4000
#: A row that is shown without its prompt has this many of its input columns.
MOST_COLUMNS = 6
_EXAMPLES, _MEASURED_PARTS = 3, 200
_SECONDS_FOR_PARTS = 15

#: A row's number in its part, its result, and its input.
_Found = tuple[int, Answer, list[tuple[str, str]]]


@dataclass
class ShownRow:
    """An output row, as a report shows it."""

    part: Part
    #: The input row's place in its shard, and the number of its sample.
    row: int
    sample: int
    #: What is wrong with it: the kind of its error, that it was cut off, both or neither.
    kinds: list[str]
    error: str
    answer: str
    #: What it asked, as texts with their labels.
    asked: list[tuple[str, str]] = field(default_factory=list)

    @property
    def id(self) -> str:
        return row_id(self.part.shard.name, self.row)


class Survey:
    """All of this blocks. It reads the parts for a bounded time.

    :param most: How many rows of each kind to list.
    """

    def __init__(self, planned: PlannedJob, most: int) -> None:
        self._planned, self._plan, self.most = planned, planned.plan, most
        inventory = Inventory(planned.destination)
        footers, right = inventory.footers, inventory.right_parts(planned.plan)
        self.counts = total(footer.counts for footer in right.values())
        #: The rows of parts that are still there, though this plan replaces them.
        self.replaced_rows = sum(each.counts.rows for name, each in footers.items() if each and name not in right)
        #: Whether the parts say what their rows asked, so that their answers outlive a change of the job.
        self.has_keys = all(footer.format_version > 1 for footer in right.values())
        self.in_journal = 0
        #: How many whole answers have each number of tokens, and the share of the rows that were measured.
        self.lengths, self.measured = Counter[int](), 1.0
        #: The measured answers that ``ask_again`` has mended. Their results count the tokens of all their requests.
        self.asked_again = 0
        most_tokens = None if planned.job.sampling_column else planned.job.make_mode().sampling.get("max_tokens")
        self._longest_first = most_tokens or math.inf
        self._shown: dict[tuple[str, int], ShownRow] = {}
        self._taken = Counter[str]()
        if right:
            self._fields, self._inputs = planned.columns.fields, planned.columns.carried.names[:MOST_COLUMNS]
            self._list_rows(right)
            self._measure(right)
        for part, answers in inventory.only_in_journal(planned.plan, settled=False):
            self._add_from_journal(part, answers)

    @property
    def rows(self) -> list[ShownRow]:
        """The listed rows and the examples, in the order of the results."""
        return [row for _, row in sorted(self._shown.items())]

    @property
    def kinds(self) -> dict[str, int]:
        return _kinds_in(self.counts)

    def listed(self, kind: str) -> int:
        return self._taken[kind]

    def _has_room(self, kinds: Iterable[str]) -> bool:
        return any(self._taken[kind] < self.most for kind in kinds)

    def _offer(self, name: str, number: int, answer: Answer, asked: Iterable[tuple[str, str]] = ()) -> None:
        kinds = _kinds_of(answer)
        if self._has_room(kinds) if kinds else self._taken[_EXAMPLE] < _EXAMPLES and answer.finish_reason != "skipped":
            self._taken.update(kinds or [_EXAMPLE])
            part, (row, sample) = self._plan.parts[name], divmod(number, self._planned.job.samples)
            error = f"{answer.error.kind}: {answer.error.message}" if answer.error else ""
            error, text = shortened(error, LONGEST_TEXT), shortened(answer_text(answer), LONGEST_TEXT)
            self._shown[name, number] = ShownRow(part, part.start + row, sample, kinds, error, text, list(asked))

    def _list_rows(self, footers: Mapping[str, Footer]) -> None:
        """Read only those parts whose footers promise a row that is still wanted, and one of each kind first."""
        kinds = {name: _kinds_in(footer.counts) for name, footer in footers.items()}
        firsts = {kind: name for name in reversed(kinds) for kind in kinds[name]}
        whole = (name for name, footer in footers.items() if footer.counts.answered > footer.counts.cut_off)
        with_examples, until = next(whole, next(iter(footers))), time.monotonic() + _SECONDS_FOR_PARTS
        names = dict.fromkeys([with_examples, *sorted(firsts.values()), *footers])
        wanted = (name for name in names if name == with_examples or self._has_room(kinds[name]))

        def read(name: str) -> tuple[str, list[_Found]]:
            has_gaps = bool(footers[name].counts.forgotten)
            return name, self._notable_answers(name, kinds[name], examples=name == with_examples, has_gaps=has_gaps)

        for name, answers in in_parallel(read, takewhile(lambda _: time.monotonic() < until, wanted), 2):
            for found in answers:
                self._offer(name, *found)

    def _notable_answers(self, name: str, kinds: Iterable[str], *, examples: bool, has_gaps: bool) -> list[_Found]:
        large = {"logprobs", "reasoning"} if examples else {"logprobs", "reasoning", "embedding"}
        fields = {column: of_answer for column, of_answer in self._fields.items() if of_answer not in large}
        table = self._planned.destination.read_columns(name, [*self._inputs, *fields])
        inputs, prefix = table.select(self._inputs), self._planned.job.column_prefix
        errors = pc.struct_field(table[f"{prefix}error"], "kind").to_pylist()
        reasons = table[f"{prefix}finish_reason"].to_pylist()
        numbers = set[int]()
        for kind in kinds:
            values, wanted = (reasons, "length") if kind == CUT_OFF else (errors, kind)
            numbers.update([number for number, value in enumerate(values) if value == wanted][: self.most])
        if examples:
            whole = [at for at, reason in enumerate(reasons) if reason not in ("length", "skipped") and not errors[at]]
            numbers.update(whole[:_EXAMPLES])
        chosen = sorted(numbers)
        answers = RowKeys(fields, b"").answers(table.select(list(fields)).take(chosen)) if chosen else []
        rows = self._planned.destination.read_keys(name).stored_rows(len(table)) if has_gaps else range(len(table))
        return [(rows[at], answer, input_texts(inputs, at)) for at, answer in zip(chosen, answers, strict=True)]

    def _measure(self, footers: Mapping[str, Footer]) -> None:
        """Count the answers' lengths, in parts that are spread over the whole result."""
        if not self.counts.completion_tokens:
            return
        prefix, until, rows = self._planned.job.column_prefix, time.monotonic() + _SECONDS_FOR_PARTS, 0
        tokens, reason, error = columns = [prefix + name for name in ("completion_tokens", "finish_reason", "error")]
        names = list(footers)[:: -(-len(footers) // _MEASURED_PARTS)]
        in_time = takewhile(lambda _: time.monotonic() < until, names)

        def read(name: str) -> tuple[pa.Table, pa.BooleanArray]:
            """Return a part's columns, and which of its rows were asked again."""
            table = self._planned.destination.read_columns(name, columns)
            if not self._planned.job.ask_again:
                return table, pa.repeat(False, len(table))
            keys = self._planned.destination.read_keys(name)
            followed_up = [len(keys.used.get(row, b"")) > KEY_BYTES for row in keys.stored_rows(len(table))]
            return table, pa.array(followed_up, pa.bool_())

        for table, followed_up in in_parallel(read, in_time, 8):
            is_whole = pc.and_(pc.is_null(table[error]), pc.fill_null(pc.not_equal(table[reason], "length"), True))
            for has_more, among in (False, pc.invert(followed_up)), (True, followed_up):
                lengths = table[tokens].filter(pc.and_(is_whole, among)).drop_null()
                for found in pc.value_counts(lengths).to_pylist():
                    self._count_length(found["values"], has_more, found["counts"])
            rows += len(table)
        self.measured = rows / max(1, self.counts.rows - self.counts.forgotten) or 1

    def _count_length(self, tokens: int, followed_up: bool, answers: int = 1) -> None:
        # Format 2 doesn't say which rows were asked again, but no first answer can be so long.
        if self._planned.job.ask_again and (followed_up or tokens > self._longest_first):
            self.asked_again += answers
        else:
            self.lengths[tokens] += answers

    def _add_from_journal(self, part: Part, answers: Mapping[int, Answer]) -> None:
        self.in_journal += len(answers)
        for number, answer in sorted(answers.items()):
            self.counts.count(answer, part.shard.name, part.start + number // self._plan.samples)
            self._offer(part.name, number, answer)
            if answer.completion_tokens and not _kinds_of(answer):
                self._count_length(answer.completion_tokens, len(answer.used or b"") > KEY_BYTES)


def input_texts(table: pa.Table, row: int) -> list[tuple[str, str]]:
    """Return the name of each column, with the text of this row's value."""
    return [(name, shortened(_as_text(table[name][row]), LONGEST_TEXT)) for name in table.column_names]


def _as_text(cell: "pa.Scalar[pa.DataType]") -> str:
    try:
        value = cell.as_py()
    except (ValueError, OverflowError):  # Such as a date that Python can't hold.
        return f"a {cell.type}"
    return f"{len(value):,} bytes" if isinstance(value, bytes) else "null" if value is None else str(value)


def _kinds_of(answer: Answer) -> list[str]:
    return [*([answer.error.kind] if answer.error else []), *([CUT_OFF] if answer.finish_reason == "length" else [])]


def _kinds_in(counts: Counts) -> dict[str, int]:
    """Return how many rows have each kind of error, the commonest first, and how many were cut off."""
    return dict(Counter(counts.errors).most_common()) | ({CUT_OFF: counts.cut_off} if counts.cut_off else {})
