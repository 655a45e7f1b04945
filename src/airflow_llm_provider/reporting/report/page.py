"""Renders a run's report, which is one HTML file that needs nothing else."""

from collections.abc import Sequence
from datetime import UTC, datetime

from airflow_llm_provider.pages.rendering import render
from airflow_llm_provider.reporting.preview import shortened
from airflow_llm_provider.reporting.progress import duration
from airflow_llm_provider.reporting.report import figures
from airflow_llm_provider.reporting.report.section import Section, summed
from airflow_llm_provider.reporting.report.survey import CUT_OFF
from airflow_llm_provider.reporting.report.verdict import counted, severity, verdict_of

# The rows' texts share this many characters, so that a browser opens the file at once.
_CHARACTERS = 6_000_000


def render_page(sections: Sequence[Section]) -> bytes:
    rows = [row for section in sections if section.survey for row in section.survey.rows]
    longest = max(100, _CHARACTERS // max(1, sum(2 + len(row.asked) for row in rows)))
    helpers = {
        "figures": figures,
        "summed": summed,
        "verdict_of": verdict_of,
        "duration": duration,
        "counted": counted,
        "count": lambda number: f"{number:,.0f}",
        "moment": lambda time: f"{time.astimezone(UTC):%Y-%m-%d %H:%M} UTC",
        "clipped": lambda text: shortened(text, longest),
        "kind_name": lambda kind: "cut off" if kind == CUT_OFF else kind,
    }
    first, worst_first = sections[0].opened, sorted(sections, key=severity)
    values = {"sections": worst_first, "run": first.run, "engine": first.job.engine, "now": datetime.now(UTC)}
    return render(__package__ or "", "run.html", helpers, **values).encode(errors="replace")
