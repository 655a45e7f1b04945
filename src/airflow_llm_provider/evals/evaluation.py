"""A whole eval, top to bottom: read, score, find the baseline, compare, write, and only then fail."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import EvalGateFailed, InvalidJob
from airflow_llm_provider.evals import folder, results, wording
from airflow_llm_provider.evals.answers import Answers, some
from airflow_llm_provider.evals.measure import Scored
from airflow_llm_provider.evals.night import Baseline, Night
from airflow_llm_provider.evals.pairing import pair, question_columns
from airflow_llm_provider.evals.report.page import render
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.pipeline.results.destination import PLAN
from airflow_llm_provider.storage import Storage, join, normalise
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)


def run(spec: Eval, logins: Mapping[str, Login]) -> dict[str, Any]:
    source, storage = (Storage(logins[x] if x else None) for x in (spec.results_conn_id, spec.destination_conn_id))
    destination, notes = normalise(spec.destination), list[str]()
    _check_destination(storage, spec, destination)
    as_of, earlier = _history(storage, spec, destination, notes)
    saved = _fixed_baseline(storage, spec.baseline) if spec.baseline else folder.last_standard(earlier)

    answers = results.read(source, spec)
    scored = {scorer.label: Scored.of(scorer, answers) for scorer in spec.scorer}
    asked = question_columns(answers, spec.scorer) if spec.input_columns is None else spec.input_columns
    asked = list(dict.fromkeys([*asked, *(name for scorer in spec.scorer for name in scorer.columns())]))
    baseline = _baseline(storage, saved, spec, answers, asked, notes) if saved else None
    night = Night(spec, answers, scored, baseline)

    summary = {
        "format_version": folder.FORMAT_VERSION,
        **night.summary(),
        "as_of": as_of.isoformat(),
        "results": list(map(normalise, spec.results)),
        "destination": destination,
        "report": join(destination, folder.REPORT),
        "baseline": saved and {"destination": saved.url, "as_of": saved.as_of.isoformat()},
        "columns": asdict(answers.columns),
        "notes": notes,
    }
    page = render(night, summary, [each.summary for each in earlier], asked)
    folder.save(storage, destination, _scored_rows(night), page, summary)

    _log(night, summary)
    if summary["verdict"] == "passed" or summary["accepted"] or spec.on_regression == "warn":
        return summary
    raise EvalGateFailed(f"{summary['message']} Report: {summary['report']}", summary, summary["report"])


def _check_destination(storage: Storage, spec: Eval, destination: str) -> None:
    for option, url in {"baseline": spec.baseline, "history": spec.history}.items():
        if url and normalise(url) == destination:
            raise InvalidJob(
                f"{destination} is both the destination and the {option}, so each run would replace what it is to be "
                "compared with. Give each run a destination of its own, such as one that ends in the date."
            )
    if storage.stat(join(destination, PLAN)):
        raise InvalidJob(f"{destination} holds a batch job's results. Give the eval a destination of its own.")


def _history(storage: Storage, spec: Eval, destination: str, notes: list[str]) -> tuple[datetime, list[folder.Saved]]:
    """Tonight's date, and the evals before it. A rerun with no ``as_of`` keeps its place."""
    url = spec.history and normalise(spec.history)
    nights = folder.history(storage, url) if url else []
    as_of = spec.as_of or next((each.as_of for each in nights if each.url == destination), datetime.now(UTC))
    earlier = [each for each in nights if each.as_of < as_of and each.url != destination]
    if url and not folder.is_below(destination, url):
        notes.append(f"This eval's destination isn't inside {url}, so it won't become a baseline there.")
    if url and not spec.baseline and not folder.last_standard(earlier):
        notes.append(f"No eval in {url} passed before {wording.day(as_of.isoformat())}.")
    return as_of, earlier


def _fixed_baseline(storage: Storage, url: str) -> folder.Saved:
    saved = folder.load(storage, normalise(url))
    if saved.summary["verdict"] == "inconclusive":
        raise InvalidJob(f"The eval at {saved.url} was inconclusive, so it can't be a baseline. Name another.")
    return saved


def _baseline(
    storage: Storage, saved: folder.Saved, spec: Eval, tonight: Answers, asked: Sequence[str], notes: list[str]
) -> Baseline:
    """The baseline's answers under tonight's scorers, so that a change of scorer never looks like a change of model."""
    answers = saved.answers(storage)
    if answers.columns.id is None or answers.find(spec.id_column):
        answers = replace(answers, columns=replace(answers.columns, id=spec.id_column))
    if answers.columns.expected is None:
        answers = replace(answers, columns=replace(answers.columns, expected=spec.expected))

    scored = {}
    for scorer in spec.scorer:
        name = scorer.label
        before = saved.summary["scores"].get(name, {}).get("scorer", {})
        if scorer.can_reuse(before):
            scored[name] = Scored.of(scorer, answers, answers.column(f"score_{name}"))
            continue
        try:
            scored[name] = Scored.of(scorer, answers)
        except InvalidJob as error:
            notes.append(f"{name} is not compared, since the baseline can't be scored with it. {error}")
        if name in scored and before != scorer.definition():
            notes.append(f"{name} is new or has changed, so the baseline was scored again with it.")
    return Baseline(answers, scored, pair(tonight, answers, asked))


def _scored_rows(night: Night) -> Any:
    """The results as they came, with each row's scores, and how its question compares."""
    answers = night.answers
    added = {"eval_status": pa.array(answers.statuses, pa.string())}
    for name, scored in night.scored.items():
        added[f"score_{name}"] = pa.array(scored.rows, from_pandas=True)
        pairs = night.pairs(name)
        changes = dict(zip(pairs.ids, pairs.changes()[0], strict=True)) if pairs else {}
        added[f"eval_change_{name}"] = pa.array(map(changes.get, answers.ids), pa.float64(), from_pandas=True)
    kinds = {}
    if night.baseline:
        pairing = night.baseline.pairing
        kinds = {key: kind for kind in ("paired", "changed", "new") for key in getattr(pairing, kind)}
    added["eval_pairing"] = pa.array(map(kinds.get, answers.ids), pa.string())
    table = answers.table.drop_columns([name for name in added if name in answers.table.column_names])
    for name, column in added.items():
        table = table.append_column(name, column)
    return table


def _log(night: Night, summary: Mapping[str, Any]) -> None:
    counts = "{rows:,} rows: {failed:,} failed, {invalid:,} invalid, {empty:,} empty, {cut_off:,} cut off"
    log.info("Scored %s.", counts.format_map(summary))
    for name, score in summary["scores"].items():
        figures = (wording.score(score[key], night.scored[name].is_share) for key in ("score", "low", "high"))
        log.info("%s: %s (95%% interval: %s to %s)", name, *figures)
    if night.baseline:
        log.info("Baseline: %s", summary["baseline"]["destination"])
        for kind in ("changed", "missing", "new"):
            if ids := getattr(night.baseline.pairing, kind):
                log.warning("Not compared, as %s since the baseline: %s", kind, some(ids, 20))
    for note in summary["notes"]:
        log.warning("%s", note)
    accepted = " Accepted as the new baseline." if summary["accepted"] else ""
    log.log(logging.INFO if summary["verdict"] == "passed" else logging.WARNING, "%s%s", summary["message"], accepted)
    log.info("Report: %s", summary["report"])
