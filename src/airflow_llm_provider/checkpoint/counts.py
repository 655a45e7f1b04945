"""Counts the rows that were answered, failed, skipped or cut off, and decides when too many have failed."""

import math
from collections.abc import Iterable
from fractions import Fraction

import msgspec

from airflow_llm_provider.checkpoint.plan import row_id
from airflow_llm_provider.checkpoint.row_keys import is_erased
from airflow_llm_provider.errors import InvalidJob, TooManyErrors
from airflow_llm_provider.job import Job
from airflow_llm_provider.types import TRANSIENT_KINDS, Answer, RowError

_FIRST_ROWS = 32
_PERMANENT = " Rows with a permanent error are asked again only once the engine's options have changed."


class Counts(msgspec.Struct, omit_defaults=True):
    rows: int = 0
    skipped: int = 0
    cut_off: int = 0
    truncated: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    #: For each kind of error: the number of rows, and one row's id with its message.
    errors: dict[str, int] = {}
    examples: dict[str, str] = {}
    #: The answers that hold no text.
    empty: int = 0
    #: The names under which a remote server answered.
    models: set[str] = set()
    #: Those of the rows that were erased, and so are in no table.
    forgotten: int = 0

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def answered(self) -> int:
        return self.rows - self.failed - self.skipped - self.forgotten

    @property
    def permanent(self) -> int:
        return sum(count for kind, count in self.errors.items() if kind not in TRANSIENT_KINDS)

    def count(self, answer: Answer, shard: str, row: int) -> None:
        self.rows += 1
        if is_erased(answer):
            self.forgotten += 1
            return
        self.prompt_tokens += (answer.prompt_tokens or 0) + (answer.call_tokens or 0)
        self.completion_tokens += answer.completion_tokens or 0
        self.truncated += answer.input_truncated
        if answer.finish_reason == "length":
            self.cut_off += 1
        elif answer.finish_reason == "skipped":
            self.skipped += 1
        if answer.model:
            self.models.add(answer.model)
        self.empty += is_empty(answer)
        if error := answer.error:
            self.errors[error.kind] = self.errors.get(error.kind, 0) + 1
            self.examples.setdefault(error.kind, f"{row_id(shard, row)}: {error.message[:400]}")

    def add(self, other: "Counts") -> None:
        for name in (
            "rows",
            "skipped",
            "cut_off",
            "truncated",
            "empty",
            "forgotten",
            "prompt_tokens",
            "completion_tokens",
        ):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        for kind, count in other.errors.items():
            self.errors[kind] = self.errors.get(kind, 0) + count
        self.examples = other.examples | self.examples
        self.models |= other.models

    def explain_errors(self) -> str:
        by_count = sorted(self.errors.items(), key=lambda entry: -entry[1])
        return "\n".join(f"  {count:,} {kind}, such as {self.examples[kind]}" for kind, count in by_count)


def is_empty(answer: Answer) -> bool:
    """Say whether a reply that is no error holds nothing at all."""
    if (answer.text and not answer.text.isspace()) or answer.error or answer.finish_reason == "skipped":
        return False
    others = (answer.tool_calls, answer.logprobs, answer.embedding, answer.loglikelihoods, answer.scores)
    return not any(others) and answer.score is None


def total(counts: Iterable[Counts]) -> Counts:
    summed = Counts()
    for some in counts:
        summed.add(some)
    return summed


def allowed_failures(job: Job, rows: int) -> int:
    """Return how many rows may fail. In a preview any number may, since it is there to show errors."""
    return rows if job.preview else math.ceil(Fraction(str(job.max_error_rate)) * rows)


def check_failures(job: Job, rows: int, counts: Counts) -> None:
    """Raise if more of the job's ``rows`` have failed than it allows, or all that were asked have."""
    asked = rows - counts.skipped - counts.forgotten
    allowed = min(allowed_failures(job, rows), asked - 1)
    if not counts.failed or counts.failed <= allowed:
        return
    everything = counts.failed == asked
    limit = "" if everything else f", and max_error_rate ({job.max_error_rate:g}) allows {allowed:,}"
    raise TooManyErrors(
        f"{counts.failed:,} of {rows:,} rows have failed{limit}:\n{counts.explain_errors()}\n"
        f"Finished rows are kept. Mend the cause{'' if everything else ' or raise max_error_rate'}, and run it again."
        f"{_PERMANENT if counts.permanent and counts.answered else ''}",
        retryable=counts.permanent <= allowed,
    )


class FirstRows:
    """Refuses a steps function whose first rows all fail in the same way, long before ``max_error_rate`` would."""

    def __init__(self, job: Job) -> None:
        self._begun = _FIRST_ROWS if job.preview or job.max_error_rate >= 0.5 or not job.steps else 0
        self._causes: list[str] = []

    def begin(self) -> int:
        """Return the place of a row that begins. Rows that fail end sooner, so the order of ending would mislead."""
        self._begun += 1
        return self._begun

    def failed(self, place: int, error: RowError) -> None:
        """Note a row's error, while the job has no answer at all."""
        if place <= _FIRST_ROWS and error.kind == "step_failed":
            self._causes.append(error.message.partition(": ")[0])
            if self._causes.count(self._causes[0]) == _FIRST_ROWS:
                raise InvalidJob(
                    f"The steps function has failed in the same way on each of the first {_FIRST_ROWS} rows. "
                    f"{error.message}\nMend it. If these rows are meant to fail, set max_error_rate to 0.5."
                )
