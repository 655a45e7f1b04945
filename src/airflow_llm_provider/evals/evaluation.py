"""``run`` does a whole eval: it reads, scores, compares with the baselines, writes, and only then fails."""

import logging
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import EvalGateFailed
from airflow_llm_provider.evals import formatting, history
from airflow_llm_provider.evals.answers import quoted
from airflow_llm_provider.evals.baselines import read_baseline
from airflow_llm_provider.evals.history import History
from airflow_llm_provider.evals.judging import Judged, Scored, judge
from airflow_llm_provider.evals.pairing import input_columns
from airflow_llm_provider.evals.reading import model_of, read_answers
from airflow_llm_provider.evals.report.page import eval_page
from airflow_llm_provider.evals.report.panel import Panel
from airflow_llm_provider.evals.scores import Scores
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.job.job import PREVIEW_FOLDER, is_preview
from airflow_llm_provider.storage import Storage, join, normalise
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)


def run(spec: Eval, logins: Mapping[str, Login], task: Mapping[str, str] | None) -> dict[str, Any]:
    if preview := any(is_preview(normalise(url)) for url in spec.results):
        spec = _for_preview(spec)
    results, storage = (Storage(logins[x] if x else None) for x in (spec.results_conn_id, spec.destination_conn_id))
    destination, past = normalise(spec.destination), History.read(storage, spec)
    saved = past.baseline or history.last_passed(past.earlier)

    answers = read_answers(results, spec)
    scores = {scorer.label: Scores.of(scorer, answers) for scorer in spec.scorer}
    inputs = input_columns(answers, spec)
    baseline = read_baseline(storage, saved, spec, answers, scores, inputs) if saved else None
    others = {name: read_baseline(storage, each, spec, answers, scores, inputs) for name, each in past.others.items()}
    scored = Scored(spec, answers, scores, baseline, others)
    pa.default_memory_pool().release_unused()  # NumPy can't use what Arrow has freed but kept.
    [judged] = judge([scored])
    pa.default_memory_pool().release_unused()

    notes = [*past.notes, *scored.notes]
    if preview:
        notes.append("These answers are a preview. It is compared with nothing, fails no task and joins no history.")
    if spec.history and not saved:
        notes.append(f"No eval in {normalise(spec.history)} passed before {formatting.day(past.as_of.isoformat())}.")
    summary: dict[str, Any] = {
        "format_version": history.FORMAT_VERSION,
        **judged.summary,
        "as_of": past.as_of.isoformat(),
        "model": model_of(results, spec, answers),
        "task": task,
        "preview": preview,
        "results": list(map(normalise, spec.results)),
        "destination": destination,
        "report": join(destination, history.REPORT),
        "notes": notes,
    }
    page = eval_page(Panel(summary, [each.summary for each in past.earlier], judged.result, inputs))
    history.save(storage, destination, {destination: judged.result.scored_rows()}, page, summary)

    log_scores(judged, summary)
    return conclude(summary, fails=judged.fails)


def _for_preview(spec: Eval) -> Eval:
    """Score a preview in a folder of its own, so that it replaces no eval of whole results."""
    alone: dict[str, Any] = {"history": None, "baseline": None, "baselines": {}, "on_regression": "warn"}
    return spec.model_copy(update=alone | {"destination": join(normalise(spec.destination), PREVIEW_FOLDER)})


def log_scores(judged: Judged, summary: Mapping[str, Any]) -> None:
    counts = "{rows:,} rows: {failed:,} failed, {invalid:,} invalid, {empty:,} empty, {cut_off:,} cut off"
    log.info("Scored %s.", counts.format_map(summary))
    for name, score in summary["scores"].items():
        value, low, high = (formatting.score(score[key], score["is_share"]) for key in ("score", "low", "high"))
        log.info("%s: %s%s", name, value, "" if score["low"] is None else f" (95% interval: {low} to {high})")
    if pairing := judged.result.pairing:
        log.info("Baseline: %s", summary["baselines"].get(summary["against"], summary["baseline"])["destination"])
        for kind in ("changed", "missing", "new"):
            if ids := getattr(pairing, kind):
                log.warning("These rows are %s since the baseline, so they aren't compared: %s", kind, quoted(ids, 20))


def conclude(summary: dict[str, Any], *, fails: bool) -> dict[str, Any]:
    """Log the verdict of an eval or a suite, and raise it if it fails the run."""
    for note in summary["notes"]:
        log.warning("%s", note)
    accepted = " This run is accepted as the new baseline." if summary["accepted"] else ""
    log.log(logging.INFO if summary["verdict"] == "passed" else logging.WARNING, "%s%s", summary["message"], accepted)
    log.info("Report: %s", summary["report"])
    if fails:
        raise EvalGateFailed(f"{summary['message']} Report: {summary['report']}", summary, summary["report"])
    return summary
