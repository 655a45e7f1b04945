"""The report of an eval or a suite is one HTML file that needs nothing else."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_llm_provider.evals import formatting
from airflow_llm_provider.evals.gate import severity
from airflow_llm_provider.evals.report.cards import Deck, deal
from airflow_llm_provider.evals.result import EvalResult
from airflow_llm_provider.pages import plots
from airflow_llm_provider.pages.rendering import render

MAX_TREND_RUNS = 60


@dataclass(frozen=True)
class Panel:
    """A section shows one eval, or one of a suite's benchmarks."""

    summary: Mapping[str, Any]
    #: The summaries of the runs before it, oldest first.
    earlier: Sequence[Mapping[str, Any]]
    #: This is None for a benchmark that didn't run.
    result: EvalResult | None
    #: The columns that say what each row asked.
    inputs: Sequence[str] = ()
    name: str = ""

    def points(self, score: str) -> list[plots.Point]:
        """Return the runs that have this score, up to this one."""
        now, points = self.summary["scores"][score], []
        for summary in [*self.earlier, self.summary][-MAX_TREND_RUNS:]:
            then = summary["scores"].get(score, {})
            if then.get("score") is not None and then.get("aggregate") == now.get("aggregate"):
                day, verdict = formatting.day(summary["as_of"]), then["verdict"] or "passed"
                value = formatting.score(then["score"], now["is_share"])
                title = f"{day}: {value}, {formatting.VERDICTS[verdict].lower()}"
                points.append(plots.Point(day[:10], then["score"], then["low"], then["high"], verdict, title))
        return points


def eval_page(section: Panel) -> str:
    return _render("eval.html", section.summary, [section])


def suite_page(summary: Mapping[str, Any], sections: Sequence[Panel]) -> str:
    return _render("suite.html", summary, sorted(sections, key=lambda each: severity(each.summary["verdict"])))


def _render(template: str, summary: Mapping[str, Any], sections: Sequence[Panel]) -> str:
    deck: Deck = deal([(each.name, each.result, each.inputs) for each in sections if each.result])
    return render(__package__ or "", template, {"say": formatting}, summary=summary, sections=sections, deck=deck)
