"""One eval worked out in memory: its scores, their comparison with the baseline's, and its verdict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, get_args

import numpy as np

from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.evals.answers import Answers, Status, as_text
from airflow_llm_provider.evals.gate import Decision, Finding, decide
from airflow_llm_provider.evals.measure import CONFIDENCE, Pairs, Places, Scored
from airflow_llm_provider.evals.pairing import Pairing
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.evals.statistics import Estimate

MAX_GROUPS = 500


@dataclass(frozen=True)
class Baseline:
    answers: Answers
    #: By the names of tonight's scorers. One that is new tonight is absent.
    scored: Mapping[str, Scored]
    pairing: Pairing


@dataclass(frozen=True)
class Night:
    spec: Eval
    answers: Answers
    scored: Mapping[str, Scored]
    baseline: Baseline | None

    @cached_property
    def clusters(self) -> Places:
        """A number for each question's cluster."""
        if self.spec.cluster_by is None:
            return np.arange(len(self.answers.questions))
        names = self.answers.texts(self.spec.cluster_by, "cluster_by")
        return np.unique([names[rows[0]] for rows in self.answers.questions.values()], return_inverse=True)[1]

    def pairs(self, name: str, among: Sequence[str] | None = None) -> Pairs | None:
        if self.baseline is None or name not in self.baseline.scored:
            return None
        ids = self.baseline.pairing.paired if among is None else [key for key in among if key in self._paired]
        return Pairs(self.scored[name], self.baseline.scored[name], ids)

    @cached_property
    def findings(self) -> list[Finding]:
        return [self._finding(name, scored) for name, scored in self.scored.items()]

    @cached_property
    def decision(self) -> Decision:
        pairing = self.baseline.pairing if self.baseline else None
        return decide(self.findings, pairing, alpha=self.spec.alpha, min_paired=self.spec.min_paired)

    def summary(self) -> dict[str, Any]:
        counts, verdict = Counter(self.answers.statuses), self.decision.verdict
        return {
            "verdict": verdict,
            "message": self.decision.sentence,
            "accepted": self.spec.on_regression == "accept" and verdict in ("regressed", "below_minimum"),
            "rows": len(self.answers),
            "questions": len(self.answers.questions),
            "clusters": len(set(self.clusters)),
            **{status: counts[status] for status in get_args(Status) if status != "answered"},
            "alpha": self.spec.alpha,
            "confidence": CONFIDENCE,
            "scores": {each.name: self._score(each) for each in self.findings},
            "pairing": self.baseline.pairing.summary() if self.baseline else None,
            "groups": {column: self._groups(column) for column in self.spec.group_by},
        }

    @cached_property
    def _paired(self) -> set[str]:
        return set(self.baseline.pairing.paired if self.baseline else ())

    def _finding(self, name: str, scored: Scored) -> Finding:
        spec, scorer, pairs = self.spec, scored.scorer, self.pairs(name)
        gated = max(1, sum(each.gate and self.pairs(each.label) is not None for each in spec.scorer))
        # The eval's own minimum is no limit for a score such as perplexity, where lower is better.
        min_score = spec.min_score if scorer.min_score is None and scorer.sign > 0 else scorer.min_score
        estimate = answered_estimate = scored.estimate(self.clusters)
        comparison = answered_comparison = pairs.compare(self.clusters, spec.alpha, gated=gated) if pairs else None
        if scored.has_failures:
            answered_estimate = scored.estimate(self.clusters, answered=True)
        if pairs and (scored.has_failures or pairs.baseline.has_failures):
            answered_comparison = pairs.compare(self.clusters, spec.alpha, gated=gated, answered=True)
        return Finding(
            name=name,
            estimate=estimate,
            comparison=comparison,
            answered_estimate=answered_estimate,
            answered_comparison=answered_comparison,
            unmeasured=float(np.mean(~scored.measured)),
            sign=scorer.sign,
            is_share=scored.is_share,
            gated=scorer.gate,
            tolerance=spec.tolerance if scorer.tolerance is None else scorer.tolerance,
            min_score=min_score,
            max_score=scorer.max_score,
        )

    def _score(self, finding: Finding) -> dict[str, Any]:
        scored = self.scored[finding.name]
        score = {
            **_bounds(finding.estimate),
            "verdict": self.decision.verdicts.get(finding.name),
            "unscored": int(np.isnan(scored.rows).sum()),
            "scorer": scored.scorer.definition(),
        }
        if every := finding.comparison:
            score["comparison"] = asdict(every) | {"adjusted_p_value": self.decision.adjusted.get(finding.name)}
            if (answered := finding.answered_comparison) and answered != every:
                score["comparison"]["answered"] = asdict(answered)
        return score

    def _groups(self, column: str) -> dict[str, Any]:
        values, members = self.answers.column(column, "group_by"), dict[str, list[str]]()
        for key, rows in self.answers.questions.items():
            members.setdefault(as_text(values[rows[0]]).strip() or "(none)", []).append(key)
        if len(members) > MAX_GROUPS:
            raise InvalidInput(f"{column!r} has {len(members):,} values, and group_by takes at most {MAX_GROUPS}.")
        return {
            value: {
                "rows": sum(len(self.answers.questions[key]) for key in ids),
                "scores": {name: self._group_score(name, ids) for name in self.scored},
            }
            for value, ids in sorted(members.items())
        }

    def _group_score(self, name: str, ids: list[str]) -> dict[str, Any]:
        score = _bounds(self.scored[name].estimate(self.clusters, self.scored[name].places(ids)))
        if (pairs := self.pairs(name, ids)) and (comparison := pairs.compare(self.clusters, self.spec.alpha)):
            score["comparison"] = asdict(comparison)
        return score


def _bounds(estimate: Estimate | None) -> dict[str, Any]:
    bounds = (estimate.value, estimate.low, estimate.high) if estimate else (None, None, None)
    return dict(zip(("score", "low", "high"), bounds, strict=True))
