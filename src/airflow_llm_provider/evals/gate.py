"""The verdict, and the sentence that explains it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from airflow_llm_provider.evals import wording
from airflow_llm_provider.evals.answers import some
from airflow_llm_provider.evals.measure import Comparison
from airflow_llm_provider.evals.pairing import Pairing
from airflow_llm_provider.evals.statistics import Estimate, holm

Verdict = Literal["passed", "regressed", "below_minimum", "inconclusive"]

_WORST_FIRST: tuple[Verdict, ...] = ("regressed", "below_minimum", "inconclusive", "passed")


@dataclass(frozen=True, kw_only=True)
class Finding:
    """What was measured of one score, and the limits on it."""

    name: str
    estimate: Estimate | None
    comparison: Comparison | None = None
    #: The same two without the rows that the engine failed, on either night.
    answered_estimate: Estimate | None
    answered_comparison: Comparison | None = None
    #: The share of the rows that the engine failed, or that have no score.
    unmeasured: float = 0
    sign: int = 1
    is_share: bool = True
    gated: bool = True
    tolerance: float = 0
    min_score: float | None = None
    max_score: float | None = None


@dataclass(frozen=True)
class Ruling:
    verdict: Verdict
    reason: str


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    sentence: str
    #: For each gated score: its own verdict, and where it was compared, its p-value as the gate held it against alpha.
    verdicts: dict[str, Verdict]
    adjusted: dict[str, float]


def decide(findings: Sequence[Finding], pairing: Pairing | None, *, alpha: float, min_paired: float) -> Decision:
    """Rule on each gated score, and let the worst ruling stand. ``pairing`` is None without a baseline."""
    gated = [each for each in findings if each.gated]
    adjusted = _adjusted({each.name: each.comparison for each in gated})
    answered = _adjusted({each.name: each.answered_comparison for each in gated})
    doubt = _too_few(pairing, min_paired) if pairing else None
    if pairing and gated and not adjusted:
        doubt = (
            doubt or "no gated score can be compared with the baseline. Start a new history, or name another baseline."
        )

    rulings: dict[str, Ruling] = {}
    for each in gated:
        change = _against_baseline(each, adjusted.get(each.name, 1), answered.get(each.name, 1), alpha)
        found = [Ruling("inconclusive", doubt) if doubt else change, _against_limits(each)]
        if each.unmeasured > 0.5:
            found = [Ruling("inconclusive", f"{each.unmeasured:.0%} of the rows failed, or have no score.")]
        rulings[each.name] = min(filter(None, found), key=_rank)

    standing = list(rulings.values()) or [Ruling("passed", "no score is gated.")]
    verdict = min(standing, key=_rank).verdict
    reasons = dict.fromkeys(each.reason for each in standing if each.verdict == verdict)
    sentence = f"{wording.VERDICTS[verdict]}: {' '.join(reasons)}"
    if verdict == "passed" and pairing is None:
        sentence += " There is no baseline to compare with."
    elif pairing and not doubt and (pairing.changed or pairing.missing):
        sentence += f" Not compared: {len(pairing.changed):,} changed and {len(pairing.missing):,} missing."
    return Decision(verdict, sentence, {name: each.verdict for name, each in rulings.items()}, adjusted)


def _rank(ruling: Ruling) -> int:
    return _WORST_FIRST.index(ruling.verdict)


def _adjusted(comparisons: dict[str, Comparison | None]) -> dict[str, float]:
    p_values = {name: each.p_value for name, each in comparisons.items() if each}
    return dict(zip(p_values, holm(list(p_values.values())), strict=True))


def _too_few(pairing: Pairing, min_paired: float) -> str | None:
    if len(pairing.paired) / pairing.baseline_questions >= min_paired:
        return None
    reason = f"only {len(pairing.paired):,} of the baseline's {pairing.baseline_questions:,} rows pair with tonight's."
    if pairing.missing:
        reason += f" Missing: {some(pairing.missing, 3)}."
    if pairing.changed:
        reason += (
            f" Changed in {some(pairing.changed_columns)}: {some(pairing.changed, 3)}."
            " If a column isn't part of the question, set input_columns to those that are."
        )
    return f"{reason} For a new set of questions, start a new history or baseline."


def _against_baseline(finding: Finding, p_value: float, answered_p_value: float, alpha: float) -> Ruling:
    name, every, answered = finding.name, finding.comparison, finding.answered_comparison
    if every is None:
        score = wording.score(finding.estimate.value if finding.estimate else None, finding.is_share)
        return Ruling("passed", f"{name} is {score}.")

    def dropped(comparison: Comparison) -> bool:
        return -finding.sign * comparison.difference > finding.tolerance + 1e-12

    def moved(comparison: Comparison, p: float) -> str:
        return f"{name} {wording.movement(comparison, p, finding.is_share)}"

    # Only rows answered on both nights speak of the model. Last night's outage must not hide tonight's regression.
    if answered and dropped(answered) and answered_p_value <= alpha:
        scope = "" if answered.rows == every.rows else ", among rows answered both times"
        return Ruling("regressed", f"{moved(answered, answered_p_value)}{scope}.")
    if answered is None or (dropped(every) and p_value <= alpha):
        return Ruling("inconclusive", f"{moved(every, p_value)}, but that comes from rows the engine failed to answer.")
    if answered.detectable_drop is None:
        verdict: Verdict = "inconclusive" if dropped(every) else "passed"
        return Ruling(verdict, f"{moved(every, p_value)}, but these are too few rows or clusters to detect any drop.")
    if not every.difference or (p_value <= alpha and finding.sign * every.difference > 0):
        why = ""
    else:
        why = ", which is within the tolerance" if p_value <= alpha else ", which may be noise"
    reach = wording.distance(max(answered.detectable_drop, finding.tolerance), finding.is_share)
    kind = "drop" if finding.sign > 0 else "rise"
    power = f"; {answered.rows:,} rows can detect a {kind} of {reach}" if answered.detectable_drop else ""
    return Ruling("passed", f"{moved(every, p_value)}{why}{power}.")


def _against_limits(finding: Finding) -> Ruling | None:
    def breach(estimate: Estimate | None) -> str | None:
        if estimate and finding.min_score is not None and estimate.value < finding.min_score - 1e-12:
            return f"under the minimum of {wording.score(finding.min_score, finding.is_share)}"
        if estimate and finding.max_score is not None and estimate.value > finding.max_score + 1e-12:
            return f"over the maximum of {wording.score(finding.max_score, finding.is_share)}"
        return None

    if not (finding.estimate and (how := breach(finding.estimate))):
        return None
    reason = f"{finding.name} is {wording.score(finding.estimate.value, finding.is_share)}, {how}"
    if breach(finding.answered_estimate):
        return Ruling("below_minimum", f"{reason}.")
    return Ruling("inconclusive", f"{reason}, but that comes from rows the engine failed to answer.")
