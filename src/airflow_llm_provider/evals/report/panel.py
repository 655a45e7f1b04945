"""A ``Panel`` is the part of a report that shows one eval, or one of a suite's benchmarks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_llm_provider.checkpoint.plan import short_hash
from airflow_llm_provider.evals import formatting
from airflow_llm_provider.evals.result import EvalResult
from airflow_llm_provider.pages import plots

MAX_TREND_RUNS = 60


@dataclass(frozen=True)
class Panel:
    summary: Mapping[str, Any]
    #: The summaries of the runs before it, oldest first.
    earlier: Sequence[Mapping[str, Any]]
    #: This is None for a benchmark that didn't run.
    result: EvalResult | None
    #: The columns that say what each row asked.
    inputs: Sequence[str] = ()
    name: str = ""

    @property
    def against(self) -> Mapping[str, Any] | None:
        """Describe the baseline that gave the verdict, with its ``name``, and its ``scores`` and ``pairing``."""
        summary, name = self.summary, self.summary["against"]
        if name is not None:
            return {**summary["baselines"][name], "name": name}
        own = {"name": None, "scores": summary["scores"], "pairing": summary["pairing"]}
        return summary["baseline"] | own if summary["baseline"] else None

    def group_key(self, column: str, value: str) -> str:
        """Name a group in one word, by which the page picks its rows out."""
        return short_hash([self.name, column, value])[:10]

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
