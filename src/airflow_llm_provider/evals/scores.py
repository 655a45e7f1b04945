"""A score for each row becomes a mean with an interval, and a comparison with the baseline's scores."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.evals import aggregates, statistics
from airflow_llm_provider.evals.answers import Answers
from airflow_llm_provider.evals.scorers import Scorer
from airflow_llm_provider.evals.statistics import Floats, Indices, Interval, Sample

#: This is the level of a score's interval. A difference's is the gate's own, so that it shows what the gate saw.
CONFIDENCE = 0.95
_ROWS_AT_ONCE = 20_000
_FAILED_VOTE = object()


@dataclass(frozen=True)
class Comparison:
    """A comparison subtracts the baseline from this run, over the questions that pair. A summary stores its fields."""

    rows: int
    #: Both scores are over those questions, without the samples that failed in either run.
    score: float
    baseline_score: float
    difference: float
    low: float | None
    high: float | None
    test: str
    p_value: float
    better: int
    worse: int
    #: The gate would catch a true drop of this size four times in five. It is None if no drop could be significant.
    detectable_drop: float | None


@dataclass(frozen=True)
class Scores:
    """One scorer gave these numbers to a table's rows. A row without a score has NaN, and so has a failed one."""

    scorer: Scorer
    answers: Answers
    rows: Floats
    #: The scores are shares if they lie between 0 and 1, and higher is better.
    is_share: bool
    #: For a majority, this is the answer that each row gave.
    votes: Sequence[Hashable] = ()

    @classmethod
    def of(cls, scorer: Scorer, answers: Answers, known: Iterable[float | None] | None = None) -> Scores:
        rows = np.array(scorer.score(answers) if known is None else list(known), dtype=np.float64)
        rows[answers.failed_rows] = np.nan
        if scorer.pass_at:
            scorer.check(int(answers.questions.sizes.min()), has_expected=True)
            if not np.isin(rows[~np.isnan(rows)], (0, 1)).all():
                raise InvalidJob(
                    f"{scorer.aggregate} needs rows that are right or wrong, but {scorer.label!r} gives more."
                )
        votes = scorer.votes(answers) if scorer.aggregate == "majority" else ()
        return cls(scorer, answers, rows, scorer.sign > 0 and not np.any((rows < 0) | (rows > 1)), votes)

    def without(self, rows: Sequence[int]) -> Scores:
        return self._with(rows, math.nan)

    def with_failed_as(self, score: float) -> Scores:
        """Return the scores as they would be if each failed row had earned this one."""
        filled, failed = self._with(self.answers.failed_rows, score), set(self.answers.failed_rows)
        if not (self.votes and failed):
            return filled
        # The failed samples of a question all vote for one answer.
        return replace(filled, votes=[_FAILED_VOTE if row in failed else vote for row, vote in enumerate(self.votes)])

    @cached_property
    def failed_shares(self) -> Floats:
        """Return the share of each question's samples that failed."""
        questions = self.answers.questions
        shares: Floats = (
            np.bincount(questions.of_rows[self.answers.failed_rows], None, len(questions)) / questions.sizes
        )
        return shares

    @cached_property
    def unread(self) -> list[int]:
        """Find the rows that are wrong because the scorer can't be sure of any answer in their text."""
        if not (self.scorer.needs_response and self.answers.roles.response):
            return []
        statuses, found = self.answers.statuses, []
        wrong = [row for row in np.flatnonzero(self.rows == 0).tolist() if statuses[row] == "answered"]
        for rows in (wrong[start : start + _ROWS_AT_ONCE] for start in range(0, len(wrong), _ROWS_AT_ONCE)):
            votes = [self.votes[row] for row in rows] if self.votes else self.scorer.votes(self.answers.only(rows))
            found += [row for row, vote in zip(rows, votes, strict=True) if vote is None]
        return found

    @cached_property
    def by_question(self) -> tuple[Floats, Floats]:
        """Return each question's score, which is the aggregate of its samples' scores, and its weight."""
        questions, known = self.answers.questions, ~np.isnan(self.rows)
        if self.scorer.aggregate != "mean":
            samples = ([row for row in questions.rows(number) if known[row]] for number in range(len(questions)))
            return np.fromiter(map(self._aggregate, samples), np.float64, len(questions)), np.ones(len(questions))
        weights = np.array(self.scorer.weights(self.answers))[known]
        sums = (self.rows[known] * weights, weights, None)
        total, weight, count = (np.bincount(questions.of_rows[known], each, len(questions)) for each in sums)
        with np.errstate(invalid="ignore"):
            return total / weight, weight / count

    def estimate(self, questions: Indices, clusters: Indices) -> Interval | None:
        scores, weights = self.by_question
        if not (sample := _sample(scores[questions], weights[questions], clusters[questions])):
            return None
        found = statistics.interval(sample, CONFIDENCE)
        return Interval(self.shown(found.score), *(x if x is None else self.shown(x) for x in (found.low, found.high)))

    def changes(self, baseline: Scores, ours: Indices, theirs: Indices) -> Floats:
        """Return how far each question's score has moved, or NaN where either run has none."""
        now, weights = (each[ours] for each in self.by_question)
        then, baseline_weights = (each[theirs] for each in baseline.by_question)
        # Both are taken over the baseline's count of tokens, so that a new tokenizer alone moves no perplexity.
        change = now * (weights / baseline_weights if self.scorer.exponential else 1) - then
        return np.where(np.abs(change) < 1e-12, 0.0, change)

    def compare(
        self, baseline: Scores, ours: Indices, theirs: Indices, clusters: Indices, alpha: float, gated: int = 1
    ) -> Comparison | None:
        """Test the changes of these questions. ``gated`` scores share the false-alarm rate ``alpha``."""
        changes, (then, weights) = self.changes(baseline, ours, theirs), (x[theirs] for x in baseline.by_question)
        if not (sample := _sample(changes, weights, clusters[ours])):
            return None
        base = float(np.average(then[~np.isnan(changes)], weights=sample.weights))

        def shown(difference: float) -> float:
            return self.shown(base + difference) - self.shown(base) if self.scorer.exponential else difference

        estimate, (test, p_value) = statistics.paired_interval(sample, 1 - alpha), statistics.paired_test(sample)
        drop = statistics.detectable_drop(sample, alpha / gated, bounded=self.is_share)
        better, worse = statistics.flips(sample)[:: self.scorer.sign]
        return Comparison(
            rows=len(sample.values),
            score=self.shown(base + estimate.score),
            baseline_score=self.shown(base),
            difference=shown(estimate.score),
            low=None if estimate.low is None else shown(estimate.low),
            high=None if estimate.high is None else shown(estimate.high),
            test=test,
            p_value=p_value,
            better=better,
            worse=worse,
            detectable_drop=None if drop is None else abs(shown(-self.scorer.sign * drop)),
        )

    def shown(self, mean: float) -> float:
        return math.exp(min(mean, 300)) if self.scorer.exponential else mean

    def _with(self, rows: Sequence[int], score: float) -> Scores:
        if not rows:
            return self
        changed = self.rows.copy()
        changed[rows] = score
        return replace(self, rows=changed)

    def _aggregate(self, rows: list[int]) -> float:
        scores = self.rows[rows].tolist()
        if k := self.scorer.pass_at:
            return aggregates.pass_at(k, scores)
        return aggregates.majority(scores, [self.votes[row] for row in rows])


def _sample(values: Floats, weights: Floats, clusters: Indices) -> Sample | None:
    known = ~np.isnan(values)
    return Sample(values[known], weights[known], clusters[known]) if known.any() else None
