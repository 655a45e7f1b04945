"""The gate gives each score a verdict, and explains the worst of them in a sentence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, get_args

from airflow_llm_provider.evals import formatting
from airflow_llm_provider.evals.answers import Answers, quoted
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
    #: If rows failed, this is what the score would be if they had all been wrong, and if they had all been right.
    extremes: Sequence[float]
    comparison: Comparison | None
    #: If failed rows may have biased the comparison, this is another in which they count against its change.
    cautious: Comparison | None
    #: This share of the rows failed in the engine, or has no score.
    unmeasured: float
    #: The rows in which the scorer could read no answer, and how many of those belong to a question that got worse.
    unread: int
    unread_and_worse: int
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


class _Outcome(NamedTuple):
    verdict: Verdict
    reason: str
    can_be_accepted: bool = False


def severity(verdict: Verdict) -> int:
    """Sort the worst verdict first."""
    return get_args(Verdict).index(verdict)


def decide(
    metrics: Sequence[Metric],
    answers: Answers,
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
    p_values = {name: overall[each] for name, each in gated.items() if each in overall}
    doubt = _Outcome("inconclusive", changed, True) if changed else None
    if pairing and not doubt and (few := too_few_pairs(pairing, options.min_paired)):
        doubt = _Outcome("inconclusive", f"{few} For a new set of questions, start a new history or baseline.")
    outage = _outage(answers, pairing, options.max_failed)

    def judge(metric: Metric) -> _Outcome:
        if metric.unmeasured > 0.5:
            return _Outcome("inconclusive", f"{metric.unmeasured:.0%} of the rows failed, or have no score.")
        if pairing and not (p_values or doubt):
            reason = "no gated score can be compared with the baseline. Start a new history, or name another baseline."
            change = _Outcome("inconclusive", reason)
        else:
            change = doubt or _against_baseline(metric, overall.get(metric, 1), options.alpha)
        outcome = _worst(outage, change, _against_limits(metric) if limits else None)
        return outcome if outcome in (doubt, outage) else outcome._replace(reason=outcome.reason + _unread(metric))

    outcomes = {name: judge(metric) for name, metric in gated.items()}
    counted = list(outcomes.values()) or [doubt if doubt and changed else _Outcome("passed", "no score is gated.")]
    verdict = _worst(*counted).verdict
    deciding = [each for each in counted if each.verdict == verdict]
    reason = " ".join(dict.fromkeys(each.reason for each in deciding))
    if not (doubt or outage in deciding):
        reason += _left_out(answers, pairing)
    verdicts = {name: each.verdict for name, each in outcomes.items()}
    return Decision(verdict, reason, verdicts, p_values, all(each.can_be_accepted for each in deciding))


def is_outage(answers: Answers, pairing: Pairing, max_failed: float) -> bool:
    """Rows that failed could hide a drop, so a run can't pass if it fails many that its baseline answered."""
    return len(pairing.their_unmatched) > max_failed * len(answers)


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


def _worst(*outcomes: _Outcome | None) -> _Outcome:
    return min(filter(None, outcomes), key=lambda outcome: severity(outcome.verdict))


def _holds_despite_failures(comparison: Comparison, cautious: Comparison | None, alpha: float) -> bool:
    return not cautious or (cautious.difference * comparison.difference > 0 and cautious.p_value <= alpha)


def _outage(answers: Answers, pairing: Pairing | None, max_failed: float) -> _Outcome | None:
    if not (pairing and is_outage(answers, pairing, max_failed)):
        return None
    failed, newly = len(answers.failed_rows), len(pairing.their_unmatched)
    reason = (
        f"the engine failed to answer {failed:,} of {len(answers):,} rows"
        f"{f', {newly:,} of which the baseline answered' * (newly < failed)}. That is more than max_failed allows, "
        f"{max_failed * 100:g}%. Mend the cause and answer them again, or raise max_failed."
    )
    return _Outcome("inconclusive", reason)


def _left_out(answers: Answers, pairing: Pairing | None) -> str:
    counts = {"this run": len(answers.failed_rows), "the baseline": pairing.their_failed if pairing else 0}
    failed = " and ".join(f"{count:,} in {run}" for run, count in counts.items() if count)
    said = f" Failed rows are left out{' on both sides' * bool(pairing)}: {failed}." if failed else ""
    if pairing and (pairing.changed or pairing.missing):
        said += f" Not compared: {len(pairing.changed):,} changed and {len(pairing.missing):,} missing."
    return said


def _unread(metric: Metric) -> str:
    if not metric.unread:
        return ""
    worse = f", {metric.unread_and_worse:,} of which got worse" * bool(metric.unread_and_worse)
    return f" It can read no answer in {formatting.rows(metric.unread)}{worse}. Such rows count as wrong."


def _against_baseline(metric: Metric, p_value: float, alpha: float) -> _Outcome:
    name, sign, comparison = metric.scorer.label, metric.scorer.sign, metric.comparison
    if comparison is None:
        score = formatting.score(metric.estimate.score if metric.estimate else None, metric.is_share)
        return _Outcome("passed", f"{name} is {score}.")

    def dropped(found: Comparison) -> bool:
        return -sign * found.difference > metric.tolerance + 1e-12

    moved = f"{name} {_movement(comparison, p_value, metric.is_share)}"
    own_alpha = alpha * comparison.p_value / p_value if p_value else alpha  # This is its share by Holm's method.
    holds = _holds_despite_failures(comparison, metric.cautious, own_alpha)
    if p_value <= alpha and holds and dropped(comparison) and dropped(metric.cautious or comparison):
        return _Outcome("regressed", f"{moved}.", True)
    if p_value <= alpha and (not holds or dropped(comparison)):
        reason = (
            f"{name} differs by {formatting.distance(comparison.difference, metric.is_share)} on the rows that were "
            "answered both times, but the rows that failed are unlike the rest, and could account for that."
        )
        return _Outcome("inconclusive" if dropped(comparison) else "passed", reason, True)
    if comparison.detectable_drop is None:
        verdict: Verdict = "inconclusive" if dropped(comparison) else "passed"
        return _Outcome(verdict, f"{moved}, but these are too few rows or clusters to detect any drop.")
    if comparison.difference and (p_value > alpha or sign * comparison.difference < 0):
        moved += ", which is within the tolerance" if p_value <= alpha else ", which may be noise"
    if comparison.detectable_drop and p_value > alpha:
        size = formatting.distance(comparison.detectable_drop, metric.is_share)
        moved += f"; {comparison.rows:,} rows can detect a {'drop' if sign > 0 else 'rise'} of {size}"
    return _Outcome("passed", f"{moved}.")


def _movement(comparison: Comparison, adjusted: float, is_share: bool) -> str:
    """Return a phrase such as "fell 4.3 points, from 39.0% to 34.7% (209 rows worse, 152 better, p = 0.00315)"."""
    before, difference = comparison.baseline_score, comparison.difference
    rows = f"{formatting.rows(comparison.worse)} worse, {comparison.better:,} better"
    if not difference:
        return f"stayed at {formatting.score(before, is_share)} ({rows})"
    return (
        f"{'rose' if difference > 0 else 'fell'} {formatting.distance(difference, is_share)}, "
        f"from {formatting.score(before, is_share)} to {formatting.score(comparison.score, is_share)} "
        f"({rows}, {'adjusted ' * (adjusted != comparison.p_value)}{formatting.p_value(adjusted)})"
    )


def _against_limits(metric: Metric) -> _Outcome | None:
    def breach(score: float) -> str | None:
        if metric.min_score is not None and score < metric.min_score - 1e-12:
            return f"under the minimum of {formatting.score(metric.min_score, metric.is_share)}"
        if metric.scorer.max_score is not None and score > metric.scorer.max_score + 1e-12:
            return f"over the maximum of {formatting.score(metric.scorer.max_score, metric.is_share)}"
        return None

    if not metric.estimate:
        return None
    breaches = [breach(score) for score in (metric.estimate.score, *metric.extremes)]
    if not (how := next(filter(None, breaches), None)):
        return None
    reason = f"{metric.scorer.label} is {formatting.score(metric.estimate.score, metric.is_share)}"
    if len(set(breaches)) == 1:
        return _Outcome("below_minimum", f"{reason}, {how}.", True)
    return _Outcome("inconclusive", f"{reason}, and whether it is {how} depends on the rows that failed.")
