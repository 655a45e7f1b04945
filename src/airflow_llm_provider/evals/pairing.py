"""Questions pair with the baseline's by their ids, unless what they ask has changed."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from pyarrow import types

from airflow_llm_provider.evals.answers import Answers, as_text
from airflow_llm_provider.evals.cells import Cells
from airflow_llm_provider.evals.questions import Questions
from airflow_llm_provider.evals.scorers import ColumnScorer
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.evals.statistics import Indices

#: Any other column of a table that isn't ours may be a measurement or a verdict, which changes with the answer.
#: Leaving such rows out as "changed" would hide just the rows that got worse.
_QUESTION_NAMES = ("prompt", "messages", "question", "input", "instruction", "problem", "query", "context", "choices")
#: A summary names this many ids of each kind.
_MAX_IDS = 100

Hashes = NDArray[np.int64]


@dataclass(frozen=True)
class Pairing:
    #: These number the questions that pair, among this run's questions and among the baseline's.
    ours: Indices
    theirs: Indices
    #: The ids of the questions that don't pair.
    changed: Cells
    missing: Cells
    new: Cells
    #: The columns in which any question differs.
    changed_columns: list[str]
    #: The rows that were answered in one run, where the same sample of the same question failed in the other.
    our_unmatched: list[int]
    their_unmatched: list[int]
    #: The engine failed this many of the baseline's rows.
    their_failed: int

    def summary(self) -> dict[str, Any]:
        kinds = {"changed": self.changed, "missing": self.missing, "new": self.new}
        return {
            "paired": len(self.ours),
            **{kind: len(ids) for kind, ids in kinds.items()},
            **{f"{kind}_ids": [key[:200] for key in islice(ids, _MAX_IDS)] for kind, ids in kinds.items()},
            "changed_columns": self.changed_columns,
        }

    def kinds(self, questions: Questions) -> pa.Array:
        """Say of each of this run's questions whether it is paired, changed or new."""
        kinds = np.where(pc.is_in(questions.ids.values, self.changed.values), 1, 2)
        kinds[self.ours] = 0
        return pa.array(["paired", "changed", "new"]).take(kinds)


def input_columns(answers: Answers, spec: Eval) -> list[str]:
    """Return the columns that say what was asked, with those that the scorers read as part of the question."""
    names = _default_inputs(answers, spec) if spec.input_columns is None else spec.input_columns
    return list(dict.fromkeys([*names, *(name for scorer in spec.scorer for name in scorer.input_columns())]))


def _default_inputs(answers: Answers, spec: Eval) -> list[str]:
    if answers.job_prefixes:
        results = (*answers.job_prefixes, "eval_", "score_")
        carried = [field for field in answers.table.schema if not field.name.startswith(results)]
        names = [each.name for each in carried if not (types.is_floating(each.type) or types.is_boolean(each.type))]
    else:
        names = [path[0] for name in _QUESTION_NAMES if (path := answers.find(name))]
    roles = [answers.roles.id, answers.roles.response, answers.roles.sample]
    roles += [each.column for each in spec.scorer if isinstance(each, ColumnScorer)]
    taken = [path[0] for name in roles if name and (path := answers.find(name))]
    # One value for the whole table, such as a date, says nothing of a row.
    return [name for name in names if name not in taken and _varies(answers.column(name))]


def _varies(cells: Cells) -> bool:
    first = as_text(cells[0])
    return any(as_text(each) != first for each in cells)


def pair(
    current: Answers, baseline: Answers, columns: Sequence[str], hashed: Mapping[str, Hashes] | None = None
) -> Pairing:
    """Match questions by id. One that differs in its expected answer or in one of ``columns`` has changed.

    :param hashed: The hashes of those of the baseline's columns that its table doesn't hold.
    """
    now, then = current.questions, baseline.questions
    places = pc.index_in(now.ids.values, then.ids.values).fill_null(-1).to_numpy()
    shared = np.flatnonzero(places >= 0)
    our_rows, their_rows = now.first_rows[shared], then.first_rows[places[shared]]
    names: dict[str | None, str | None] = {name: name for name in columns}
    names[current.roles.expected] = baseline.roles.expected
    differing, hashed = {}, hashed or {}
    for ours, theirs in names.items():
        if ours and theirs and (theirs in hashed or baseline.find(theirs)):
            before = hashed[theirs] if theirs in hashed else hashes(baseline.column(theirs))
            differing[ours] = hashes(current.column(ours, "input_columns"))[our_rows] != before[their_rows]
    changed = np.any([np.zeros(len(shared), bool), *differing.values()], axis=0)
    paired, their_paired = shared[~changed], places[shared[~changed]]
    return Pairing(
        ours=paired,
        theirs=their_paired,
        changed=now.named(shared[changed]),
        missing=then.named(np.setdiff1d(np.arange(len(then)), places[shared], assume_unique=True)),
        new=now.named(np.flatnonzero(places < 0)),
        changed_columns=sorted(name for name, found in differing.items() if found.any()),
        our_unmatched=_unmatched(current, paired, baseline, their_paired),
        their_unmatched=_unmatched(baseline, their_paired, current, paired),
        their_failed=len(baseline.failed_rows),
    )


def _unmatched(answers: Answers, questions: Indices, other: Answers, other_questions: Indices) -> list[int]:
    """Find the rows that were answered, and whose counterparts in the other run failed."""
    failed, failed_there = set(answers.failed_rows), set(other.failed_rows)
    troubled = np.isin(other_questions, other.questions.of_rows[other.failed_rows])
    found = []
    for question, other_question in zip(questions[troubled], other_questions[troubled], strict=True):
        rows = zip(_samples(answers, question), _samples(other, other_question), strict=False)
        found += [row for row, counterpart in rows if counterpart in failed_there and row not in failed]
    return found


def _samples(answers: Answers, question: int) -> list[int]:
    """List a question's rows in the order of their samples' numbers or names."""
    rows = answers.questions.rows(question)
    if len(rows) == 1 or not answers.roles.sample:
        return rows
    names = answers.column(answers.roles.sample)
    return sorted(rows, key=lambda row: as_text(names[row]).zfill(20))


def hashes(cells: Cells) -> Hashes:
    """Hash each cell, apart from its spacing. The hashes hold only within this process."""
    return np.fromiter((hash(tuple(as_text(each).split())) for each in cells), np.int64, len(cells))
