"""Renders a run's report, which is one HTML file that needs nothing else."""

from collections.abc import Sequence
from datetime import UTC, datetime

from airflow_llm_provider.checkpoint.paid import money, paid_by
from airflow_llm_provider.pages.rendering import render
from airflow_llm_provider.reporting.preview import shortened
from airflow_llm_provider.reporting.progress import duration
from airflow_llm_provider.reporting.report import figures
from airflow_llm_provider.reporting.report.section import Section, summed
from airflow_llm_provider.reporting.report.survey import CUT_OFF
from airflow_llm_provider.reporting.report.verdict import counted, severity, verdict_of

# The rows' texts share this many characters, so that a browser opens the file at once.
_CHARACTERS = 6_000_000
_LONGEST_LABEL = 120


def _label(text: str) -> str:
    """Shorten an id, and spell out the characters that would turn or break the line around it."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shortened(text, _LONGEST_LABEL))


def render_page(sections: Sequence[Section]) -> bytes:
    rows = [row for section in sections if section.survey for row in section.survey.rows]
    longest = max(100, _CHARACTERS // max(1, sum(2 + len(row.asked) for row in rows)))
    helpers = {
        "figures": figures,
        "summed": summed,
        "paid_by": paid_by,
        "money": money,
        "label": _label,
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
