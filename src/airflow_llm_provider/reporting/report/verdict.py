"""The sentence that opens a run's report and ends its log, which says whether all is well."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import get_args

from airflow_llm_provider.checkpoint.counts import total
from airflow_llm_provider.reporting.report.section import Section, State

TITLES: dict[State, str] = {
    "failed": "Failed",
    "paused": "Paused",
    "gaps": "Finished with gaps",
    "well": "All is well",
    "skipped": "Skipped",
}


@dataclass(frozen=True)
class Verdict:
    state: State
    title: str
    reason: str

    def __str__(self) -> str:
        return f"{self.title}: {self.reason}"


def severity(section: Section) -> int:
    return get_args(State).index(section.state)


def verdict_of(sections: Sequence[Section]) -> Verdict:
    state = min(sections, key=severity).state
    title = TITLES[state]
    if previews := sum(bool(section.opened.job.preview) for section in sections):
        title += " (a preview)" if previews == len(sections) else " (partly a preview)"
    return Verdict(state, title, _reason(sections, state))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _reason(sections: Sequence[Section], state: State) -> str:
    surveys = [section.survey for section in sections if section.survey]
    counts, planned = total(survey.counts for survey in surveys), sum(section.planned_rows for section in sections)
    planned -= counts.forgotten
    counts.rows, counts.forgotten = counts.rows - counts.forgotten, 0
    rows = counted(planned, "row") + (f" in {len(sections):,} jobs" if sections[1:] else "")
    if state == "skipped":
        return "the source has no rows."
    if state == "well":
        skipped = f", {counts.skipped:,} were skipped by the prompt function" if counts.skipped else ""
        return f"{counts.answered:,} of {rows} {_have(counts.answered)} an answer{skipped}, and none was cut off."
    cut_off = f"{counts.cut_off:,} {'was' if counts.cut_off == 1 else 'were'} cut off"
    gaps = " and ".join([f"{counts.failed:,} failed"] * bool(counts.failed) + [cut_off] * bool(counts.cut_off))
    if state == "gaps":
        return f"of {rows}, {gaps}."
    unfinished = sum(bool(section.error) for section in sections)
    said = [f"{unfinished:,} of the jobs didn't finish"] if sections[1:] else []
    if surveys:
        is_known = all(section.survey or not section.planned_rows for section in sections)
        done = f"{'' if is_known else 'at least '}{counts.rows:,} of {rows} {_have(counts.rows)} a saved result"
        said.append(done + (f", of which {gaps}" if gaps else ""))
    return f"{', and '.join(said) or 'the job did not run'}."


def _have(number: int) -> str:
    return "has" if number == 1 else "have"
