"""Finds the questions that a report shows, with those behind the verdict first."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from airflow_llm_provider.evals.gate import severity
from airflow_llm_provider.evals.result import EvalResult
from airflow_llm_provider.evals.statistics import Floats

#: For each kind, its questions in order, each with the name of a score that shows why it is of that kind.
Notable = dict[str, dict[int, str]]


def notable(result: EvalResult, summary: Mapping[str, Any]) -> Notable:
    """A question may be of several kinds. The kind that explains the verdict is the first."""
    verdicts = {name: summary["scores"][name]["verdict"] for name in result.scores}
    names = sorted(verdicts, key=lambda name: (not verdicts[name], severity(verdicts[name] or "passed")))
    gains = {name: result.changes(name) * result.scores[name].scorer.sign for name in names if name in result.compared}
    low = [name for name in names if verdicts[name] == "below_minimum"] if gains else names
    shortfalls = {name: 1 - result.scores[name].by_question[0] for name in low if result.scores[name].is_share}
    questions = result.answers.questions.of_rows
    found = {
        "worse": _largest_first({name: -gain for name, gain in gains.items()}),
        "wrong": _largest_first(shortfalls),
        "failed": dict.fromkeys(questions[result.answers.failed_rows].tolist(), names[0]) if names else {},
        "unread": {x: name for name in reversed(names) for x in questions[result.scores[name].unread].tolist()},
    }
    found["better"] = {x: name for x, name in _largest_first(gains).items() if x not in found["worse"]}
    first = {"below_minimum": "wrong", "inconclusive": "failed"}.get(summary["verdict"], "worse")
    return {kind: found[kind] for kind in sorted(found, key=lambda kind: kind != first) if found[kind]}


def _largest_first(amounts: Mapping[str, Floats]) -> dict[int, str]:
    """List the questions whose amount is above 0, for one score after another."""
    found: dict[int, str] = {}
    for name, amount in amounts.items():
        questions = np.flatnonzero(amount > 1e-12)
        for question in questions[np.argsort(-amount[questions], kind="stable")].tolist():
            found.setdefault(question, name)
    return found
