"""Works out what a section's plots show: the answers' lengths, where the time went, and the throughput."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate, pairwise

from airflow_llm_provider.checkpoint.tries import RunStats, Try
from airflow_llm_provider.pages.plots import Bar
from airflow_llm_provider.reporting.progress import duration
from airflow_llm_provider.reporting.report.section import Section, summed
from airflow_llm_provider.reporting.report.survey import Survey
from airflow_llm_provider.types import RunInfo

_MOST_RANGES, _MOST_LINES = 8, 16


def length_bars(survey: Survey, max_tokens: int) -> list[Bar]:
    """Count the answers in ranges that halve from ``max_tokens`` down. A sample's counts are scaled to the whole."""
    lengths, about = survey.lengths, "about " if survey.measured < 1 else ""
    edges = [max_tokens]
    while len(edges) < _MOST_RANGES and edges[0] // 2 >= max(1, min(lengths, default=max_tokens)):
        edges.insert(0, edges[0] // 2)
    if (longest := max(lengths, default=0)) > max_tokens:
        edges.append(longest)
    bars = []
    for above, most in pairwise([-1, *edges]):
        rows = round(sum(count for tokens, count in lengths.items() if above < tokens <= most) / survey.measured)
        label = f"up to {most:,}" if above < 0 else f"{most:,}" if most == above + 1 else f"{above + 1:,} to {most:,}"
        bars.append(Bar(label, rows, f"{about * bool(rows)}{rows:,}"))
    if again := round(survey.asked_again / survey.measured):
        bars.append(Bar("asked again", again, f"{about}{again:,}"))
    return [*bars, Bar("cut off", survey.counts.cut_off, f"{survey.counts.cut_off:,}", "trouble")]


def median(lengths: Counter[int]) -> int:
    ordered = sorted(lengths)
    return ordered[bisect_left(list(accumulate(lengths[one] for one in ordered)), lengths.total() / 2)]


def time_bars(section: Section) -> list[Bar]:
    """Divide the time of this run's tries. That of workers which ran side by side is added up."""
    tries, stats = section.own_tries, summed(section.own_tries)
    working = sum((one.saved_at - one.started_at).total_seconds() for one in tries)
    waited = [(one.started_at - section.began).total_seconds() for one in tries if one.started_at >= section.began]
    times = {"Planning and waiting": min(waited)} if waited else {}
    if not tries or not all(one.through_batch for one in tries):
        times |= {"Engine's start-up": stats.startup_seconds, "Inference": stats.run_seconds}
    if rounds := [one for one in tries if one.through_batch]:
        times["Waiting for batches"] = sum(
            max(0, (after.started_at - before.saved_at).total_seconds())
            for before, after in pairwise(rounds)
            if before.try_number == after.try_number
        )
    times["Reading and saving"] = max(0, working - stats.startup_seconds - stats.run_seconds)
    return [Bar(label, seconds, duration(seconds)) for label, seconds in times.items()]


def throughput(section: Section) -> tuple[str, list[tuple[str, list[tuple[float, float]]]]]:
    """Return the unit, and a line with its label for each of this run's latest tries."""
    tries = section.own_tries[-_MOST_LINES:]
    unit = "tokens" if any(one.stats.new_tokens for one in tries) else "rows"
    return unit, [(try_name(one), line) for one in tries if (line := _steps(one.stats, unit))]


def try_name(one: Try) -> str:
    name = f"Try {one.try_number}" if one.try_number else "Run"
    name += f", a round of batches at {one.started_at:%H:%M:%S}" if one.through_batch else ""
    return f"Worker {one.worker + 1} of {one.workers}, {name.lower()}" if one.workers > 1 else name


def other_name(one: Try, run: RunInfo) -> str:
    """Name a try that isn't one of this run's, so that no two lines of the table look like the same try."""
    if not (run.dag_id and (one.dag_id, one.dag_run_id) == (run.dag_id, run.dag_run_id)):
        return "Another run"
    return "Another task" if one.run_id == run.id else "Before the clear"


def _steps(stats: RunStats, unit: str) -> list[tuple[float, float]]:
    """Return the corners of a step line, as seconds and the rate between two readings."""
    column, line = 2 if unit == "tokens" else 1, []
    for before, after in pairwise([*stats.timeline, (stats.run_seconds, stats.new_rows, stats.new_tokens)]):
        if after[0] - before[0] > 0.2:
            rate = (after[column] - before[column]) / (after[0] - before[0])
            line += [(before[0], rate), (after[0], rate)]
    return line
