"""The gate gives each score a verdict, and explains the worst of them in a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, get_args

from airflow_llm_provider.evals import formatting
from airflow_llm_provider.evals.answers import quoted
from airflow_llm_provider.evals.pairing import Pairing
from airflow_llm_provider.evals.scorers import Scorer
from airflow_llm_provider.evals.scores import Comparison
from airflow_llm_provider.evals.spec import GateOptions
from airflow_llm_provider.evals.statistics import Interval, holm

#: The worst comes first.
Verdict = Literal["regressed", "below_minimum", "inconclusive", "passed"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Metric:
    """A metric holds what was measured with one scorer, and the limits that apply to it."""

    scorer: Scorer
    is_share: bool
    estimate: Interval | None
    comparison: Comparison | None
    #: These two leave out the rows that the engine failed, in either run.
    answered_estimate: Interval | None
    answered_comparison: Comparison | None
    #: This share of the rows failed in the engine, or has no score.
    unmeasured: float
    tolerance: float
    min_score: float | None


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    #: This completes a sentence that begins with the verdict.
    reason: str
    #: Each gated score has a verdict of its own and, if it was compared, a p-value after Holm's adjustment.
    verdicts: dict[str, Verdict]
    p_values: dict[str, float]
    #: A run that failed can become the baseline on request, unless it says too little of the model.
    can_be_accepted: bool


def severity(verdict: Verdict) -> int:
    """Sort the worst verdict first."""
    return get_args(Verdict).index(verdict)


def decide(
    metrics: Sequence[Metric],
    pairing: Pairing | None,
    options: GateOptions,
    family: Sequence[Metric],
    *,
    changed: str | None = None,
    limits: bool = True,
) -> Decision:
    """Judge each gated score, and take the worst verdict. ``pairing`` is None if there is no baseline.

    :param family: All the metrics that share ``alpha``, these among them.
    :param changed: How the benchmark has changed since the baseline, if it has.
    :param limits: Whether to hold the scores to their minimum and maximum too.
    """
    gated = {each.scorer.label: each for each in metrics if each.scorer.gate}
    overall = holm({x: x.comparison.p_value for x in family if x.scorer.gate and x.comparison})
    answered = holm({x: x.answered_comparison.p_value for x in family if x.scorer.gate and x.answered_comparison})
    p_values = {name: overall[each] for name, each in gated.items() if each in overall}
    doubt = changed
    if pairing and not doubt and (few := too_few_pairs(pairing, options.min_paired)):
        doubt = f"{few} For a new set of questions, start a new history or baseline."
    if pairing and gated and not p_values and not doubt:
        doubt = "no gated score can be compared with the baseline. Start a new history, or name another baseline."

    def judge(metric: Metric) -> tuple[Verdict, str]:
        if metric.unmeasured > 0.5:
            return "inconclusive", f"{metric.unmeasured:.0%} of the rows failed, or have no score."
        change = _against_baseline(metric, overall.get(metric, 1), answered.get(metric, 1), options.alpha)
        return _worst(("inconclusive", doubt) if doubt else change, _against_limits(metric) if limits else None)

    outcomes = {name: judge(metric) for name, metric in gated.items()}
    counted = list(outcomes.values()) or [("inconclusive", changed) if changed else ("passed", "no score is gated.")]
    verdict, _ = _worst(*counted)
    reason = " ".join(dict.fromkeys(reason for each, reason in counted if each == verdict))
    can_be_accepted = verdict in ("regressed", "below_minimum") or reason == changed
    if pairing and not doubt and (pairing.changed or pairing.missing):
        reason += f" Not compared: {len(pairing.changed):,} changed and {len(pairing.missing):,} missing."
    return Decision(verdict, reason, {name: each for name, (each, _) in outcomes.items()}, p_values, can_be_accepted)


def too_few_pairs(pairing: Pairing, min_paired: float) -> str | None:
    questions = len(pairing.ours) + len(pairing.changed) + len(pairing.missing)
    if len(pairing.ours) / questions >= min_paired:
        return None
    reason = f"only {len(pairing.ours):,} of the baseline's {questions:,} rows pair with tonight's."
    if pairing.missing:
        reason += f" Missing: {quoted(pairing.missing, 3)}."
    if pairing.changed:
        reason += (
            f" Changed in {quoted(pairing.changed_columns)}: {quoted(pairing.changed, 3)}."
            " If a column isn't part of the question, set input_columns to those that are."
        )
    return reason


def _worst(*outcomes: tuple[Verdict, str] | None) -> tuple[Verdict, str]:
    return min(filter(None, outcomes), key=lambda outcome: severity(outcome[0]))


def _against_baseline(metric: Metric, p_value: float, answered_p_value: float, alpha: float) -> tuple[Verdict, str]:
    name, sign, overall, answered = (
        metric.scorer.label,
        metric.scorer.sign,
        metric.comparison,
        metric.answered_comparison,
    )
    if overall is None:
        return (
            "passed",
            f"{name} is {formatting.score(metric.estimate.score if metric.estimate else None, metric.is_share)}.",
        )

    def dropped(comparison: Comparison) -> bool:
        return -sign * comparison.difference > metric.tolerance + 1e-12

    # Only rows answered in both runs say anything of the model. An outage in the baseline must not hide a regression.
    if answered and dropped(answered) and answered_p_value <= alpha:
        scope = "" if answered.rows == overall.rows else ", among rows answered both times"
        return "regressed", f"{name} {_movement(answered, answered_p_value, metric.is_share)}{scope}."
    moved = f"{name} {_movement(overall, p_value, metric.is_share)}"
    if answered is None or (dropped(overall) and p_value <= alpha):
        return "inconclusive", f"{moved}, but that comes from rows the engine failed to answer."
    if answered.detectable_drop is None:
        verdict: Verdict = "inconclusive" if dropped(overall) else "passed"
        return verdict, f"{moved}, but these are too few rows or clusters to detect any drop."
    if overall.difference and (p_value > alpha or sign * overall.difference < 0):
        moved += ", which is within the tolerance" if p_value <= alpha else ", which may be noise"
    if answered.detectable_drop:
        size = formatting.distance(max(answered.detectable_drop, metric.tolerance), metric.is_share)
        moved += f"; {answered.rows:,} rows can detect a {'drop' if sign > 0 else 'rise'} of {size}"
    return "passed", f"{moved}."


def _movement(comparison: Comparison, adjusted: float, is_share: bool) -> str:
    """Return a phrase such as "fell 4.3 points, from 39.0% to 34.7% (209 rows worse, 152 better, p = 0.00315)"."""
    before, difference = comparison.baseline_score, comparison.difference
    rows = f"{comparison.worse:,} {'row' if comparison.worse == 1 else 'rows'} worse, {comparison.better:,} better"
    if not difference:
        return f"stayed at {formatting.score(before, is_share)} ({rows})"
    return (
        f"{'rose' if difference > 0 else 'fell'} {formatting.distance(difference, is_share)}, "
        f"from {formatting.score(before, is_share)} to {formatting.score(before + difference, is_share)} "
        f"({rows}, {'adjusted ' * (adjusted != comparison.p_value)}{formatting.p_value(adjusted)})"
    )


def _against_limits(metric: Metric) -> tuple[Verdict, str] | None:
    def breach(estimate: Interval | None) -> str | None:
        if estimate and metric.min_score is not None and estimate.score < metric.min_score - 1e-12:
            return f"under the minimum of {formatting.score(metric.min_score, metric.is_share)}"
        if estimate and metric.scorer.max_score is not None and estimate.score > metric.scorer.max_score + 1e-12:
            return f"over the maximum of {formatting.score(metric.scorer.max_score, metric.is_share)}"
        return None

    if not (metric.estimate and (how := breach(metric.estimate))):
        return None
    reason = f"{metric.scorer.label} is {formatting.score(metric.estimate.score, metric.is_share)}, {how}"
    if breach(metric.answered_estimate):
        return "below_minimum", f"{reason}."
    return "inconclusive", f"{reason}, but that comes from rows the engine failed to answer."
