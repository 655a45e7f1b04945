"""The report of an eval or a suite is one HTML file that needs nothing else."""

from collections.abc import Mapping, Sequence
from typing import Any

from airflow_llm_provider.evals import formatting
from airflow_llm_provider.evals.gate import severity
from airflow_llm_provider.evals.report.cards import deal
from airflow_llm_provider.evals.report.panel import Panel
from airflow_llm_provider.pages.rendering import render


def eval_page(panel: Panel) -> str:
    return _render("eval.html", panel.summary, [panel])


def suite_page(summary: Mapping[str, Any], panels: Sequence[Panel]) -> str:
    return _render("suite.html", summary, sorted(panels, key=lambda each: severity(each.summary["verdict"])))


def _render(template: str, summary: Mapping[str, Any], panels: Sequence[Panel]) -> str:
    return render(__package__ or "", template, {"say": formatting}, summary=summary, panels=panels, deck=deal(panels))
