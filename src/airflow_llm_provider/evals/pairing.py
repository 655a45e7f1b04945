"""Which of tonight's questions the baseline answered too, and which are no longer the same question."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from airflow_llm_provider.evals.answers import Answers, as_text
from airflow_llm_provider.evals.scorers import Column, Scorer

#: Any other column of a table that isn't ours may be a measurement or a verdict, which changes with the answer.
#: Leaving such rows out as "changed" would hide just the rows that got worse.
_QUESTION_NAMES = ("prompt", "messages", "question", "input", "instruction", "problem", "query", "context", "choices")
#: How many ids of each kind a summary names.
_NAMED = 100


@dataclass(frozen=True)
class Pairing:
    paired: list[str]
    #: The columns in which each changed question differs.
    changed: dict[str, list[str]]
    missing: list[str]
    new: list[str]

    @property
    def baseline_questions(self) -> int:
        return len(self.paired) + len(self.changed) + len(self.missing)

    @property
    def changed_columns(self) -> list[str]:
        return sorted({name for names in self.changed.values() for name in names})

    def summary(self) -> dict[str, Any]:
        kinds = {"changed": list(self.changed), "missing": self.missing, "new": self.new}
        return {
            "paired": len(self.paired),
            **{kind: len(ids) for kind, ids in kinds.items()},
            **{f"{kind}_ids": [key[:200] for key in ids[:_NAMED]] for kind, ids in kinds.items()},
            "changed_columns": self.changed_columns,
        }


def question_columns(answers: Answers, scorers: Sequence[Scorer]) -> list[str]:
    """The columns that say what was asked, where the user named none."""
    if answers.jobs:
        results = (*answers.jobs, "eval_", "score_")
        names = [
            field.name
            for field in answers.table.schema
            if not (
                field.name.startswith(results) or pa.types.is_floating(field.type) or pa.types.is_boolean(field.type)
            )
        ]
    else:
        names = [path[0] for name in _QUESTION_NAMES if (path := answers.find(name))]
    roles = [answers.columns.id, answers.columns.response, answers.columns.sample]
    roles += [each.column for each in scorers if isinstance(each, Column)]
    taken = [path[0] for name in roles if name and (path := answers.find(name))]
    # One value for the whole table, such as a date, says nothing of a row.
    return [name for name in names if name not in taken and len(set(map(as_text, answers.column(name)))) > 1]


def pair(tonight: Answers, baseline: Answers, columns: Sequence[str]) -> Pairing:
    """Match questions by id. One that differs in its expected answer or in one of ``columns`` has changed."""
    shared = [key for key in tonight.questions if key in baseline.questions]
    names: dict[str | None, str | None] = {name: name for name in columns}
    names[tonight.columns.expected] = baseline.columns.expected
    changed: dict[str, list[str]] = {}
    for ours, theirs in names.items():
        if ours and theirs and baseline.find(theirs):
            now, then = tonight.column(ours, "input_columns"), baseline.column(theirs)
            for key in shared:
                if as_text(now[tonight.questions[key][0]]).split() != as_text(then[baseline.questions[key][0]]).split():
                    changed.setdefault(key, []).append(ours)
    return Pairing(
        paired=[key for key in shared if key not in changed],
        changed=changed,
        missing=[key for key in baseline.questions if key not in tonight.questions],
        new=[key for key in tonight.questions if key not in baseline.questions],
    )
