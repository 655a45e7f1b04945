"""``judge`` compares scored tables with all their baselines at once, so that one ``alpha`` holds for them together."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, get_args

from airflow_llm_provider.evals import formatting
from airflow_llm_provider.evals.answers import Answers, Status
from airflow_llm_provider.evals.baselines import Baseline
from airflow_llm_provider.evals.gate import Decision, Metric, decide, severity
from airflow_llm_provider.evals.result import EvalResult
from airflow_llm_provider.evals.scores import CONFIDENCE, Scores
from airflow_llm_provider.evals.spec import Eval


@dataclass(frozen=True)
class Scored:
    """This is one table of answers with its scores, and the runs that it is to be compared with."""

    spec: Eval
    answers: Answers
    scores: Mapping[str, Scores]
    baseline: Baseline | None = None
    #: These are the further runs that ``baselines`` names.
    others: Mapping[str, Baseline] = field(default_factory=dict)
    #: These metrics, such as BLEU, have no score for each row, so they can't be tested.
    totals: Mapping[str, float | None] = field(default_factory=dict)

    @property
    def gating(self) -> dict[str | None, Baseline | None]:
        """Return the baselines that can fail the run, by name. The first has no name, and may be absent."""
        return {None: self.baseline, **{name: x for name, x in self.others.items() if self.spec.baselines[name].gate}}

    @property
    def notes(self) -> list[str]:
        named = [f"Against {name}: {note}" for name, baseline in self.others.items() for note in baseline.notes]
        return [*(self.baseline.notes if self.baseline else ()), *named]


@dataclass(frozen=True)
class Judged:
    #: This compares the table with the baseline that gave the verdict.
    result: EvalResult
    summary: dict[str, Any]

    @property
    def fails(self) -> bool:
        summary = self.summary
        return not (summary["verdict"] == "passed" or summary["accepted"] or self.result.spec.on_regression == "warn")


def judge(tables: Sequence[Scored]) -> list[Judged]:
    baselines = [baseline for table in tables for baseline in table.gating.values() if baseline]
    tests = sum(scores.scorer.gate for baseline in baselines for scores in baseline.scores.values())
    results = [
        {name: _compare(table, baseline, tests) for name, baseline in [(None, table.baseline), *table.others.items()]}
        for table in tables
    ]
    family = [x for table, of in zip(tables, results, strict=True) for name in table.gating for x in of[name].metrics]
    return [_judged(table, of, family) for table, of in zip(tables, results, strict=True)]


def _compare(table: Scored, baseline: Baseline | None, tests: int) -> EvalResult:
    scores, pairing = (baseline.scores, baseline.pairing) if baseline else ({}, None)
    return EvalResult(table.spec, table.answers, table.scores, scores, pairing, tests)


def _judged(table: Scored, results: Mapping[str | None, EvalResult], family: Sequence[Metric]) -> Judged:
    spec, answers, first = table.spec, table.answers, results[None]
    decisions = {
        name: decide(
            results[name].metrics,
            answers,
            results[name].pairing,
            spec,
            family,
            changed=baseline.changed if baseline else None,
            limits=name is None,
        )
        for name, baseline in table.gating.items()
    }
    worst = min(decisions, key=lambda name: severity(decisions[name].verdict))
    verdict, reason = decisions[worst].verdict, decisions[worst].reason
    if worst is not None:
        reason = f"against {worst}, {reason}"
    elif verdict == "passed" and not table.baseline:
        passed = [f" Against {name}, {each.reason}" for name, each in decisions.items() if name is not None]
        reason += "".join(passed) or " There is no baseline to compare with."
    # A run that has passed, and has only named baselines, is shown beside the first of those.
    against = worst if table.baseline or verdict != "passed" else next(iter(table.others), None)

    scores = _scores(table, first, table.baseline, decisions[None])
    for name in table.scores:
        verdicts = (each.verdicts[name] for each in decisions.values() if name in each.verdicts)
        scores[name]["verdict"] = min(verdicts, key=severity, default=None)
    counts = Counter(answers.statuses)
    summary = {
        "verdict": verdict,
        "message": f"{formatting.VERDICTS[verdict]}: {reason}",
        "accepted": spec.on_regression == "accept" and decisions[worst].can_be_accepted and verdict != "passed",
        "against": against,
        "rows": len(answers),
        "questions": len(answers.questions),
        "clusters": first.cluster_count,
        **{status: counts[status] for status in get_args(Status) if status != "answered"},
        "alpha": spec.alpha,
        "confidence": CONFIDENCE,
        "scores": scores,
        "pairing": first.pairing and first.pairing.summary(),
        "groups": {column: results[against].groups(column) for column in spec.group_by},
        "baseline": table.baseline and table.baseline.description(),
        "baselines": {name: _other(table, results[name], x, decisions.get(name)) for name, x in table.others.items()},
        "columns": asdict(answers.roles),
    }
    return Judged(results[against], summary)


def _other(table: Scored, result: EvalResult, baseline: Baseline, decision: Decision | None) -> dict[str, Any]:
    """Describe the comparison with one of ``baselines``. One that is not gated has no verdict."""
    return {
        **baseline.description(),
        "gate": decision is not None,
        "verdict": decision and decision.verdict,
        "message": decision and f"{formatting.VERDICTS[decision.verdict]}: {decision.reason}",
        "scores": _scores(table, result, baseline, decision),
        "pairing": result.pairing and result.pairing.summary(),
    }


def _scores(table: Scored, result: EvalResult, baseline: Baseline | None, decision: Decision | None) -> dict[str, Any]:
    scores = {metric.scorer.label: result.describe(metric, decision) for metric in result.metrics}
    before = baseline.saved.summary["scores"] if baseline and not baseline.changed else {}
    for name, value in table.totals.items():
        scores[name] = {"score": value, "low": None, "high": None, "verdict": None, "unscored": 0, "is_share": False}
        scores[name]["baseline_score"] = before.get(name, {}).get("score")
    return scores
