"""From a score for each row to a score with an interval, and to its difference from the baseline's."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from airflow_llm_provider.evals import statistics
from airflow_llm_provider.evals.answers import Answers
from airflow_llm_provider.evals.scorers import Scorer
from airflow_llm_provider.evals.statistics import Estimate, Floats, Sample

#: Of a score's interval. A difference's is the gate's own level, so that it shows what the gate saw.
CONFIDENCE = 0.95

Places = NDArray[np.intp]


@dataclass(frozen=True)
class Scored:
    """One scorer's numbers for one table. The unit is the question, whose score is the mean of its samples'."""

    scorer: Scorer
    answers: Answers
    #: For each row, and NaN where it has none.
    rows: Floats

    @classmethod
    def of(cls, scorer: Scorer, answers: Answers, rows: Sequence[float | None] | None = None) -> Scored:
        return cls(scorer, answers, np.array(scorer.score(answers) if rows is None else rows, dtype=np.float64))

    @cached_property
    def is_share(self) -> bool:
        return self.scorer.sign > 0 and not np.any((self.rows < 0) | (self.rows > 1))

    @cached_property
    def every(self) -> tuple[Floats, Floats]:
        """Each question's score and weight."""
        return self._by_question(~np.isnan(self.rows))

    @cached_property
    def answered(self) -> tuple[Floats, Floats]:
        """The same without the rows that the engine failed."""
        return self._by_question(self.measured) if self.has_failures else self.every

    @cached_property
    def has_failures(self) -> bool:
        return "failed" in self.answers.statuses

    @property
    def measured(self) -> NDArray[np.bool_]:
        """Whether each row has a score that the model earned."""
        not_failed = np.array([status != "failed" for status in self.answers.statuses], dtype=np.bool_)
        return ~np.isnan(self.rows) & not_failed

    def places(self, ids: Sequence[str]) -> Places:
        return np.fromiter(map(self.answers.places.__getitem__, ids), np.intp, len(ids))

    def estimate(self, clusters: Places, among: Places | None = None, *, answered: bool = False) -> Estimate | None:
        values, weights = self.answered if answered else self.every
        among = np.arange(len(values)) if among is None else among
        if not len(among := among[~np.isnan(values[among])]):
            return None
        found = statistics.interval(Sample(values[among], weights[among], clusters[among]), CONFIDENCE)
        return Estimate(self.shown(found.value), *(x if x is None else self.shown(x) for x in (found.low, found.high)))

    def shown(self, mean: float) -> float:
        return math.exp(min(mean, 300)) if self.scorer.exponential else mean

    def _by_question(self, counted: NDArray[np.bool_]) -> tuple[Floats, Floats]:
        places, size = self.places(self.answers.ids)[counted], len(self.answers.questions)
        weights = np.array(self.scorer.weights(self.answers))[counted]
        total, weight, samples = (np.bincount(places, x, size) for x in (self.rows[counted] * weights, weights, None))
        with np.errstate(invalid="ignore"):
            return total / weight, weight / samples


@dataclass(frozen=True)
class Comparison:
    """Tonight less the baseline, over the questions that pair."""

    rows: int
    baseline_score: float
    difference: float
    low: float | None
    high: float | None
    test: str
    p_value: float
    better: int
    worse: int
    #: The true drop that the gate would catch four times in five, or None if no drop could be significant.
    detectable_drop: float | None


@dataclass(frozen=True)
class Pairs:
    """One scorer's numbers for the questions that tonight and the baseline share."""

    tonight: Scored
    baseline: Scored
    ids: Sequence[str]

    def changes(self, *, answered: bool = False) -> tuple[Floats, Floats, Floats]:
        """For each pair: the change, the baseline's score, and its weight. The change is NaN where either has none."""
        ours, theirs = self.tonight.places(self.ids), self.baseline.places(self.ids)
        now, now_weights = (each[ours] for each in (self.tonight.answered if answered else self.tonight.every))
        then, weights = (each[theirs] for each in (self.baseline.answered if answered else self.baseline.every))
        # Over the baseline's count of tokens, so that a new tokenizer alone moves no perplexity.
        change = now * (now_weights / weights) - then
        return np.where(np.abs(change) < 1e-12, 0.0, change), then, weights

    def compare(self, clusters: Places, alpha: float, *, gated: int = 1, answered: bool = False) -> Comparison | None:
        """:param gated: How many scores share the false-alarm rate ``alpha``."""
        change, then, weights = self.changes(answered=answered)
        if not (known := ~np.isnan(change)).any():
            return None
        sample = Sample(change[known], weights[known], clusters[self.tonight.places(self.ids)][known])
        base, sign = float(np.average(then[known], weights=sample.weights)), self.tonight.scorer.sign

        def shown(difference: float) -> float:
            scale = self.tonight.shown
            return scale(base + difference) - scale(base) if self.tonight.scorer.exponential else difference

        estimate, test = statistics.paired_interval(sample, 1 - alpha), statistics.paired_test(sample)
        drop = statistics.detectable_drop(sample, alpha / gated, bounded=self.tonight.is_share)
        better, worse = statistics.flips(sample)[::sign]
        return Comparison(
            rows=len(sample.values),
            baseline_score=self.tonight.shown(base),
            difference=shown(estimate.value),
            low=None if estimate.low is None else shown(estimate.low),
            high=None if estimate.high is None else shown(estimate.high),
            test=test.name,
            p_value=test.p_value,
            better=better,
            worse=worse,
            detectable_drop=None if drop is None else abs(shown(-sign * drop)),
        )
