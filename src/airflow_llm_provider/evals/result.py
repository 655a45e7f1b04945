"""An ``EvalResult`` works out an eval's scores, and their comparison with one baseline's."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.evals.answers import Answers, trimmed
from airflow_llm_provider.evals.gate import Decision, Metric
from airflow_llm_provider.evals.pairing import Pairing
from airflow_llm_provider.evals.questions import Questions
from airflow_llm_provider.evals.scorers import code_hash
from airflow_llm_provider.evals.scores import Scores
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

    @property
    def cluster_count(self) -> int:
        return len(np.unique(self.clusters))

    def check_columns(self) -> None:
        """Refuse a ``cluster_by`` or a ``group_by`` that the table doesn't allow."""
        if self.spec.cluster_by:
            self.answers.texts(self.spec.cluster_by, "cluster_by")
        for column in self.spec.group_by:
            self.groups(column)

    def changes(self, name: str) -> Floats:
        """Return how far a score has moved on each question, or NaN for one that isn't compared."""
        changes, pairing = np.full(len(self.answers.questions), np.nan), self.pairing
        if pairing and (baseline := self.baseline_scores.get(name)):
            changes[pairing.ours] = self.scores[name].changes(baseline, pairing.ours, pairing.theirs)
        return changes

    def scored_rows(self) -> pa.Table:
        """Add to the results each row's status and scores, and how its question compares with the baseline's."""
        answers, questions = self.answers, self.answers.questions
        added = {"eval_status": pa.array(answers.statuses, pa.string())}
        for name, scores in self.scores.items():
            added[f"score_{name}"] = pa.array(scores.rows, from_pandas=True)
            added[f"eval_change_{name}"] = pa.array(self.changes(name)[questions.of_rows], from_pandas=True)
        kinds = self.pairing.kinds(questions) if self.pairing else pa.nulls(len(questions), pa.string())
        added["eval_pairing"] = kinds.take(questions.of_rows)
        table = answers.table.drop_columns([name for name in added if name in answers.table.column_names])
        for name, column in added.items():
            table = table.append_column(name, column)
        return table

    def _metric(self, name: str, scores: Scores) -> Metric:
        spec, scorer, every = self.spec, scores.scorer, np.arange(len(self.answers.questions))
        estimate = scores.estimate(every, self.clusters)
        comparison = answered_comparison = None
        if self.pairing and (baseline := self.baseline_scores.get(name)):
            test = (self.pairing.ours, self.pairing.theirs, self.clusters, spec.alpha, max(1, self.tests))
            comparison = answered_comparison = scores.compare(baseline, *test)
            if scores.answered is not scores or baseline.answered is not baseline:
                answered_comparison = scores.answered.compare(baseline.answered, *test)
        return Metric(
            scorer=scorer,
            is_share=scores.is_share,
            estimate=estimate,
            comparison=comparison,
            answered_estimate=estimate if scores.answered is scores else scores.answered.estimate(every, self.clusters),
            answered_comparison=answered_comparison,
            unmeasured=float(np.isnan(scores.answered.rows).mean()),
            tolerance=spec.tolerance if scorer.tolerance is None else scorer.tolerance,
            # The eval's own minimum is no limit for a score such as perplexity, where lower is better.
            min_score=spec.min_score if scorer.min_score is None and scorer.sign > 0 else scorer.min_score,
        )

    def describe(self, metric: Metric, decision: Decision | None) -> dict[str, Any]:
        """Give a score's entry in a summary."""
        name = metric.scorer.label
        unscored = np.flatnonzero(np.isnan(self.scores[name].rows))
        summary = {
            **_interval(metric.estimate),
            "verdict": decision and decision.verdicts.get(name),
            "unscored": len(unscored),
            "unscored_ids": [self.answers.ids[row][:200] for row in unscored[:20]],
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
            if metric.answered_comparison and metric.answered_comparison != metric.comparison:
                summary["comparison"]["answered"] = asdict(metric.answered_comparison)
        return summary

    def groups(self, column: str) -> dict[str, Any]:
        values = trimmed(self.answers.column(column, "group_by")).take(self.answers.questions.first_rows)
        groups = pc.if_else(pc.equal(values, ""), "(none)", values).combine_chunks().dictionary_encode()
        if (count := len(groups.dictionary)) > MAX_GROUPS:
            raise InvalidInput(f"{column!r} has {count:,} values, and group_by takes at most {MAX_GROUPS}.")
        numbers = {value: number for number, value in enumerate(groups.dictionary.to_pylist())}
        return {value: self._group(groups.indices.to_numpy() == numbers[value]) for value in sorted(numbers)}

    def _group(self, is_member: NDArray[np.bool_]) -> dict[str, Any]:
        members = np.flatnonzero(is_member)
        summaries = {name: _interval(scores.estimate(members, self.clusters)) for name, scores in self.scores.items()}
        if pairing := self.pairing:
            ours, theirs = (each[is_member[pairing.ours]] for each in (pairing.ours, pairing.theirs))
            for name, baseline in self.baseline_scores.items():
                if comparison := self.scores[name].compare(baseline, ours, theirs, self.clusters, self.spec.alpha):
                    summaries[name]["comparison"] = asdict(comparison)
        return {"rows": int(self.answers.questions.sizes[members].sum()), "scores": summaries}


def _interval(estimate: Interval | None) -> dict[str, Any]:
    return asdict(estimate) if estimate else {"score": None, "low": None, "high": None}
