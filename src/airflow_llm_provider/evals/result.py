"""An ``EvalResult`` works out an eval's scores, and their comparison with one baseline's."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.evals import failures
from airflow_llm_provider.evals.answers import Answers, trimmed
from airflow_llm_provider.evals.gate import Decision, Metric, is_outage
from airflow_llm_provider.evals.pairing import Pairing
from airflow_llm_provider.evals.questions import Questions
from airflow_llm_provider.evals.scorers import code_hash
from airflow_llm_provider.evals.scores import Comparison, Scores
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.evals.statistics import Floats, Indices, Interval

MAX_GROUPS = 500


@dataclass(frozen=True)
class EvalResult:
    spec: Eval
    answers: Answers
    scores: Mapping[str, Scores]
    #: This lacks a scorer with which the baseline can't be scored, and is empty if there is no baseline.
    baseline_scores: Mapping[str, Scores]
    #: This is None if there is no baseline.
    pairing: Pairing | None
    #: This many comparisons share ``alpha``.
    tests: int = 1

    @cached_property
    def clusters(self) -> Indices:
        """Number each question's cluster."""
        if self.spec.cluster_by is None:
            return np.arange(len(self.answers.questions))
        names = self.answers.texts(self.spec.cluster_by, "cluster_by")
        return Questions.of(names).of_rows[self.answers.questions.first_rows]

    @cached_property
    def metrics(self) -> list[Metric]:
        return [self._metric(name, scores) for name, scores in self.scores.items()]

    @cached_property
    def compared(self) -> dict[str, tuple[Scores, Scores]]:
        """Return this run's and the baseline's scores as they are compared, by the scorer's name."""
        if not self.pairing:
            return {}
        return {name: failures.left_out(self.scores[name], x, self.pairing) for name, x in self.baseline_scores.items()}

    @property
    def cluster_count(self) -> int:
        return len(np.unique(self.clusters))

    def changes(self, name: str) -> Floats:
        """Return how far a score has moved on each question, or NaN for one that isn't compared."""
        changes, pairing = np.full(len(self.answers.questions), np.nan), self.pairing
        if pairing and name in self.compared:
            now, then = self.compared[name]
            changes[pairing.ours] = now.changes(then, pairing.ours, pairing.theirs)
        return changes

    def scored_rows(self) -> pa.Table:
        """Add to the results each row's status and scores, and how its question compares with the baseline's."""
        answers, questions = self.answers, self.answers.questions
        added = {"eval_status": pa.array(answers.statuses, pa.string())}
        for name, scores in self.scores.items():
            added[f"score_{name}"] = pa.array(scores.rows, from_pandas=True)
            added[f"eval_unread_{name}"] = pa.array(np.isin(np.arange(len(answers)), scores.unread))
            added[f"eval_change_{name}"] = pa.array(self.changes(name)[questions.of_rows], from_pandas=True)
        kinds = self.pairing.kinds(questions) if self.pairing else pa.nulls(len(questions), pa.string())
        added["eval_pairing"] = kinds.take(questions.of_rows)
        table = answers.table.drop_columns([name for name in added if name in answers.table.column_names])
        for name, column in added.items():
            table = table.append_column(name, column)
        return table

    def _metric(self, name: str, scores: Scores) -> Metric:
        spec, scorer, every = self.spec, scores.scorer, np.arange(len(self.answers.questions))
        tolerance = spec.tolerance if scorer.tolerance is None else scorer.tolerance
        comparison, cautious = self._compare(*self.compared[name]) if name in self.compared else None, None
        if self.pairing and comparison and comparison.difference:
            baseline, direction = self.baseline_scores[name], np.sign(comparison.difference)
            outage = is_outage(self.answers, self.pairing, spec.max_failed)
            if worst := failures.at_their_worst(scores, baseline, self.pairing, direction, outage=outage):
                cautious = self._compare(*worst)
        if comparison and comparison.detectable_drop:
            comparison = replace(comparison, detectable_drop=max(comparison.detectable_drop, tolerance))
        extremes = (0, 1) if scores.is_share and self.answers.failed_rows else ()
        return Metric(
            scorer=scorer,
            is_share=scores.is_share,
            estimate=scores.estimate(every, self.clusters),
            extremes=[
                found.score for x in extremes if (found := scores.with_failed_as(x).estimate(every, self.clusters))
            ],
            comparison=comparison,
            cautious=cautious,
            unmeasured=float(np.isnan(scores.rows).mean()),
            unread=len(scores.unread),
            unread_and_worse=int(np.sum(self.changes(name)[self.answers.questions.of_rows[scores.unread]] < 0)),
            tolerance=tolerance,
            # The eval's own minimum is no limit for a score such as perplexity, where lower is better.
            min_score=spec.min_score if scorer.min_score is None and scorer.sign > 0 else scorer.min_score,
        )

    def _compare(self, now: Scores, then: Scores) -> Comparison | None:
        assert self.pairing
        ours, theirs = self.pairing.ours, self.pairing.theirs
        return now.compare(then, ours, theirs, self.clusters, self.spec.alpha, max(1, self.tests))

    def describe(self, metric: Metric, decision: Decision | None) -> dict[str, Any]:
        """Give a score's entry in a summary."""
        name = metric.scorer.label
        unscored = np.setdiff1d(np.flatnonzero(np.isnan(self.scores[name].rows)), self.answers.failed_rows)
        summary = {
            **_interval(metric.estimate),
            "verdict": decision and decision.verdicts.get(name),
            "unscored": len(unscored),
            "unscored_ids": [self.answers.ids[row][:200] for row in unscored[:20]],
            "unread": metric.unread,
            "is_share": metric.is_share,
            "higher_is_better": metric.scorer.sign > 0,
            "scorer": metric.scorer.definition(),
            "code": code_hash(),
        }
        if metric.scorer.aggregate != "mean":
            summary["aggregate"] = metric.scorer.aggregate
        if metric.comparison:
            adjusted = decision and decision.p_values.get(name)
            summary["comparison"] = asdict(metric.comparison) | {"adjusted_p_value": adjusted}
        return summary

    def groups(self, column: str) -> dict[str, Any]:
        groups = groups_of(self.answers, column)
        numbers = {value: number for number, value in enumerate(groups.dictionary.to_pylist())}
        return {value: self._group(groups.indices.to_numpy() == numbers[value]) for value in sorted(numbers)}

    def _group(self, is_member: NDArray[np.bool_]) -> dict[str, Any]:
        members = np.flatnonzero(is_member)
        summaries = {name: _interval(scores.estimate(members, self.clusters)) for name, scores in self.scores.items()}
        if pairing := self.pairing:
            ours, theirs = (each[is_member[pairing.ours]] for each in (pairing.ours, pairing.theirs))
            for name, (now, then) in self.compared.items():
                if comparison := now.compare(then, ours, theirs, self.clusters, self.spec.alpha):
                    summaries[name]["comparison"] = asdict(comparison)
        questions = self.answers.questions
        failed = int(is_member[questions.of_rows[self.answers.failed_rows]].sum())
        return {"rows": int(questions.sizes[members].sum()), "failed": failed, "scores": summaries}


def check_columns(spec: Eval, answers: Answers) -> None:
    """Refuse a ``cluster_by`` or a ``group_by`` that the table doesn't allow."""
    if spec.cluster_by:
        answers.texts(spec.cluster_by, "cluster_by")
    for column in spec.group_by:
        groups_of(answers, column)


def groups_of(answers: Answers, column: str) -> pa.DictionaryArray:
    """Name each question's group."""
    values = trimmed(answers.column(column, "group_by")).take(answers.questions.first_rows)
    groups = pc.if_else(pc.equal(values, ""), "(none)", values).combine_chunks().dictionary_encode()
    if (count := len(groups.dictionary)) > MAX_GROUPS:
        raise InvalidInput(f"{column!r} has {count:,} values, and group_by takes at most {MAX_GROUPS}.")
    return groups


def _interval(estimate: Interval | None) -> dict[str, Any]:
    return asdict(estimate) if estimate else {"score": None, "low": None, "high": None}
