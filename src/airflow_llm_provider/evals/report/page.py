"""The report: one HTML file that needs nothing else."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jinja2
import numpy as np

from airflow_llm_provider.evals import wording
from airflow_llm_provider.evals.answers import Answers, as_text
from airflow_llm_provider.evals.measure import Scored
from airflow_llm_provider.evals.night import Night
from airflow_llm_provider.evals.report import plot
from airflow_llm_provider.evals.report.policy import POLICY, SCRIPT

#: Of each kind, worse and better. With the cap on a text, that keeps the file to a size that a browser opens at once.
MAX_CARDS = 500
MAX_CHARACTERS = 3000
TREND_NIGHTS = 60


@dataclass(frozen=True)
class Side:
    """One night's answer to a question."""

    text: str
    #: How the row ended, where that wasn't with an answer.
    trouble: str
    scores: dict[str, str]


@dataclass(frozen=True)
class Card:
    id: str
    kind: str
    asked: dict[str, str]
    expected: str
    baseline: Side | None
    tonight: Side


def render(night: Night, summary: Mapping[str, Any], earlier: Sequence[Mapping[str, Any]], asked: Sequence[str]) -> str:
    """:param asked: The columns that say what each row asked."""
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__ or ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    shares = {name: scored.is_share for name, scored in night.scored.items()}
    nights = [*earlier, summary][-TREND_NIGHTS:]
    notable = _flipped(night) if night.baseline else _wrong(night)
    return environment.get_template("report.html").render(
        summary=summary,
        shares=shares,
        signs={name: scored.scorer.sign for name, scored in night.scored.items()},
        plots={name: found for name, share in shares.items() if (found := plot.trend(nights, name, share))},
        cards=list(_cards(night, notable, asked)),
        counts={kind: len(ids) for kind, ids in notable.items()},
        frame=plot,
        say=wording,
        policy=POLICY,
        script=SCRIPT,
    )


def _flipped(night: Night) -> dict[str, dict[str, str]]:
    """The questions that got worse on any score, and those that only got better, each with a score that shows it."""
    worse, better = dict[str, str](), dict[str, str]()
    for name, scored in night.scored.items():
        if pairs := night.pairs(name):
            gains = pairs.changes()[0] * scored.scorer.sign
            for place in np.argsort(-np.abs(gains), kind="stable"):
                if abs(gains[place]) > 0:
                    (better if gains[place] > 0 else worse).setdefault(pairs.ids[place], name)
    return {"worse": worse, "better": {key: name for key, name in better.items() if key not in worse}}


def _wrong(night: Night) -> dict[str, dict[str, str]]:
    wrong: dict[str, str] = {}
    for name, scored in night.scored.items():
        for row in np.flatnonzero(scored.rows < 1) if scored.is_share else ():
            wrong.setdefault(night.answers.ids[row], name)
    return {"wrong": wrong}


def _cards(night: Night, notable: Mapping[str, Mapping[str, str]], asked: Sequence[str]) -> Iterator[Card]:
    answers, baseline = night.answers, night.baseline
    questions = {name: answers.column(name, "input_columns") for name in asked if name != answers.columns.expected}
    expected = answers.optional(answers.columns.expected or "")
    for kind, ids in notable.items():
        for key, name in list(ids.items())[:MAX_CARDS]:
            row, best = answers.questions[key][0], kind == "better"
            yield Card(
                id=_clipped(key),
                kind=kind,
                asked={column: _clipped(values[row]) for column, values in list(questions.items())[:6]},
                expected=_clipped(expected[row]),
                baseline=_side(baseline.answers, baseline.scored, key, name, best=not best) if baseline else None,
                tonight=_side(answers, night.scored, key, name, best=best),
            )


def _side(answers: Answers, scored: Mapping[str, Scored], key: str, name: str, *, best: bool) -> Side:
    """Of several samples, the one that shows the change."""
    rows = answers.questions[key]
    row = (max if best else min)(rows, key=lambda each: scored[name].rows[each] * scored[name].scorer.sign)
    status, error = answers.statuses[row], answers.errors[row]
    cause = f": {error.get('message') if isinstance(error, dict) else error}" if status in ("failed", "invalid") else ""
    trouble = "" if status == "answered" else _clipped(status.replace("_", " ") + cause)
    scores = {}
    for label, each in scored.items():
        value = float(each.every[0][each.places([key])[0]])
        if each.is_share and value in (0, 1):
            scores[label] = "right" if value else "wrong"
        else:
            scores[label] = wording.score(None if np.isnan(value) else each.shown(value), each.is_share)
    return Side(_clipped(answers.responses[row]), trouble, scores)


def _clipped(value: Any) -> str:
    """The start and the end, since the end is where an answer is."""
    text, half = as_text(value), MAX_CHARACTERS // 2
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out …]\n{text[-half:]}"
