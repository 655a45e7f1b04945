"""What became of some rows."""

from __future__ import annotations

from collections.abc import Iterable

import msgspec

from airflow_llm_provider.types import PASSING_KINDS, Answer


class Counts(msgspec.Struct, omit_defaults=True):
    rows: int = 0
    skipped: int = 0
    cut_off: int = 0
    truncated: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0
    #: By kind: how many, and one row's id with its message.
    errors: dict[str, int] = {}
    examples: dict[str, str] = {}

    @property
    def failed(self) -> int:
        return sum(self.errors.values())

    @property
    def answered(self) -> int:
        return self.rows - self.failed - self.skipped

    @property
    def lasting(self) -> int:
        return sum(count for kind, count in self.errors.items() if kind not in PASSING_KINDS)

    def count(self, answer: Answer, shard: str, row: int) -> None:
        self.rows += 1
        self.prompt_tokens += answer.prompt_tokens or 0
        self.completion_tokens += answer.completion_tokens or 0
        self.truncated += answer.input_truncated
        if answer.finish_reason == "length":
            self.cut_off += 1
        elif answer.finish_reason == "skipped":
            self.skipped += 1
        if error := answer.error:
            self.errors[error.kind] = self.errors.get(error.kind, 0) + 1
            self.examples.setdefault(error.kind, f"{row_id(shard, row)}: {error.message[:400]}")

    def explain_errors(self) -> str:
        by_count = sorted(self.errors.items(), key=lambda entry: -entry[1])
        return "\n".join(f"  {count:,} {kind}, such as {self.examples[kind]}" for kind, count in by_count)


def total(counts: Iterable[Counts]) -> Counts:
    summed = Counts()
    for some in counts:
        for name in ("rows", "skipped", "cut_off", "truncated", "prompt_tokens", "completion_tokens"):
            setattr(summed, name, getattr(summed, name) + getattr(some, name))
        for kind, count in some.errors.items():
            summed.errors[kind] = summed.errors.get(kind, 0) + count
        summed.examples = some.examples | summed.examples
    return summed


def row_id(shard: str, row: int) -> str:
    return f"{shard}:{row}"
