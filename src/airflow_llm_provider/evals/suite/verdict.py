"""A suite's last step scores every benchmark that ran, judges them together, writes, and only then fails."""

import functools
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.evals import formatting, history
from airflow_llm_provider.evals.evaluation import conclude, log_scores
from airflow_llm_provider.evals.gate import severity
from airflow_llm_provider.evals.history import History
from airflow_llm_provider.evals.judging import judge
from airflow_llm_provider.evals.report.page import suite_page
from airflow_llm_provider.evals.report.panel import Panel
from airflow_llm_provider.evals.spec import Places
from airflow_llm_provider.evals.suite.benchmark import Benchmark, earlier, score_benchmark
from airflow_llm_provider.evals.suite.preparing import TaskLoader
from airflow_llm_provider.evals.suite.spec import Planned, Suite
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)

Summary = dict[str, Any]

#: A message gives the reasons of this many benchmarks, and names this many more of each kind.
_EXPLAINED, _NAMED = 3, 8


def run(
    suite: Suite,
    plan: Sequence[Planned],
    failures: Mapping[str, str],
    logins: Mapping[str, Login],
    task: Mapping[str, str] | None,
) -> Summary:
    storage = Storage(logins.get(suite.place.destination_conn_id or ""))
    past = History.read(storage, suite.place, suite=True)
    ran, reasons = _score_all(suite, plan, failures, storage, past)
    judged = dict(zip(ran, judge([each.scored for each in ran.values()]), strict=True))

    benchmarks, panels, fails = dict[str, Summary](), [], False
    shared = {"as_of": past.as_of.isoformat(), "model": str(suite.engine.model)}
    for planned in plan:
        name, spec = planned["name"], suite.eval(suite.entries[planned["entry"]], planned["name"])
        own: Summary = {**shared, "destination": spec.destination, "results": spec.results}
        before = [each.summary for each in earlier(past, name)]
        if benchmark := ran.get(name):
            own |= {"definition": benchmark.definition, "truncated": benchmark.truncated}
            benchmarks[name] = judged[name].summary | own | {"notes": _notes(name, benchmark, past)}
            panels.append(Panel(benchmarks[name], before, judged[name].result, benchmark.shown, name))
            log.info("Benchmark %s:", name)
            log_scores(judged[name], benchmarks[name])
        else:
            benchmarks[name] = _without_scores(reasons[name], spec.alpha) | own
            panels.append(Panel(benchmarks[name], before, None, name=name))
        log.info("%s: %s", name, benchmarks[name]["message"])
        fails |= judged[name].fails if benchmark else spec.on_regression != "warn"

    troubled = [each for each in benchmarks.values() if each["verdict"] != "passed"]
    summary = {
        "format_version": history.FORMAT_VERSION,
        "verdict": min((each["verdict"] for each in benchmarks.values()), key=severity),
        "message": _message(benchmarks, suite.place),
        "accepted": bool(troubled) and all(each["accepted"] for each in troubled),
        **shared,
        "task": task,
        "alpha": suite.gate.alpha,
        "destination": suite.destination,
        "report": join(suite.destination, history.REPORT),
        "baselines": {
            name: each.description() | {"gate": suite.place.baselines[name].gate} for name, each in past.others.items()
        },
        "benchmarks": benchmarks,
        "notes": [*past.notes, *_left_out(benchmarks, past)],
    }
    summary["notes"] += [f"{name}: {note}" for name, each in benchmarks.items() for note in each["notes"]]
    tables = {benchmarks[name]["destination"]: each.result.scored_rows() for name, each in judged.items()}
    history.save(storage, suite.destination, tables, suite_page(summary, panels), summary)
    return conclude(summary, fails=fails)


def _score_all(
    suite: Suite, plan: Sequence[Planned], failures: Mapping[str, str], storage: Storage, past: History
) -> tuple[dict[str, Benchmark], dict[str, str]]:
    """Return the benchmarks that have scores, and for each of the others, why it has none."""
    ran, reasons, loader = {}, {}, TaskLoader()
    tasks_of = functools.lru_cache(1)(lambda number: loader.load(suite.entries[number]))
    for planned in plan:
        name, number = planned["name"], planned["entry"]
        if failed := [failures[job.folder] for job in suite.jobs([planned]) if job.folder in failures]:
            reasons[name] = f"it failed to run. {failed[0]}"
            continue
        try:
            task = tasks_of(number).get(name) if planned["modes"] else None
            if planned["modes"] and not task:
                raise InvalidJob(f"{name} is no longer part of {suite.entries[number].name}. Run it all again.")
            ran[name] = score_benchmark(suite, planned, task, storage, past)
        except InvalidJob as error:
            if error.retryable:
                raise
            reasons[name] = f"it can't be scored. {error}"
    return ran, reasons


def _without_scores(reason: str, alpha: float) -> Summary:
    counts = ("rows", "questions", "clusters", "failed", "invalid", "cut_off", "empty", "truncated")
    return {
        "verdict": "inconclusive",
        "message": f"{formatting.VERDICTS['inconclusive']}: {reason[:2000]}",
        "accepted": False,
        "alpha": alpha,
        **dict.fromkeys(counts, 0),
        **{name: {} for name in ("scores", "groups", "baselines", "columns", "definition")},
        **dict.fromkeys(("pairing", "baseline", "against")),
        "notes": [],
    }


def _notes(name: str, benchmark: Benchmark, past: History) -> list[str]:
    notes = benchmark.scored.notes
    if benchmark.truncated:
        notes.append(f"{benchmark.truncated:,} of its rows had their prompt shortened to fit the model.")
    lacking = [label for label in past.others if label not in benchmark.scored.others]
    return [*notes, *(f"It isn't compared with {label}, which has no result for {name}." for label in lacking)]


def _left_out(benchmarks: Mapping[str, Summary], past: History) -> list[str]:
    before = past.earlier[-1].summary["benchmarks"] if past.earlier else {}
    gone = [name for name in before if name not in benchmarks]
    return [f"The last run had {_listed(gone)}, which this one doesn't have."] if gone else []


def _message(benchmarks: Mapping[str, Summary], place: Places) -> str:
    """Give the worst verdict with its reasons, and then name every other benchmark that needs a look."""
    by_verdict: dict[str, list[str]] = {}
    for name, each in sorted(benchmarks.items(), key=lambda item: severity(item[1]["verdict"])):
        by_verdict.setdefault(each["verdict"], []).append(name)
    (worst, names), *milder = by_verdict.items()
    total = f"{len(benchmarks)} benchmark{'s' * (len(benchmarks) > 1)}"
    parts = [f"{formatting.VERDICTS[worst]}: {len(names)} of {total}."]
    if worst != "passed":
        parts += [f"In {name},{benchmarks[name]['message'].partition(':')[2]}" for name in names[:_EXPLAINED]]
        parts += [f"Likewise: {_listed(names[_EXPLAINED:])}."] * (len(names) > _EXPLAINED)
    parts += [f"{formatting.VERDICTS[verdict]}: {_listed(names)}." for verdict, names in milder if verdict != "passed"]
    passed = {name: benchmarks[name] for name in by_verdict.get("passed", ())}
    if partly := [
        x for x, each in passed.items() if (pairs := each["pairing"]) and pairs["changed"] + pairs["missing"]
    ]:
        parts.append(f"Some rows have changed or are missing, and weren't compared, in {_listed(partly)}.")
    if failed := [x for x, each in passed.items() if each["failed"] or (each["baseline"] or {}).get("failed")]:
        parts.append(f"Rows that failed in this run or in the baseline are left out, in {_listed(failed)}.")
    new = [name for name, each in passed.items() if not each["baseline"]]
    if new and place.baseline:
        parts.append(f"The baseline has no result for {_listed(new)}, so there is nothing to compare with there.")
    elif new and place.history:
        parts.append(f"There is no baseline yet for {_listed(new)}, so this run starts it.")
    elif not any(each["baseline"] or each["baselines"] for each in benchmarks.values()) and worst == "passed":
        parts.append("There is no baseline to compare with.")
    return " ".join(parts)


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:_NAMED]) + (f" and {len(names) - _NAMED} more" if len(names) > _NAMED else "")
