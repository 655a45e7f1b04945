"""``score_benchmark`` scores one of a suite's benchmarks, and finds it in each run that it is compared with."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from airflow_llm_provider.evals.answers import Answers
from airflow_llm_provider.evals.baselines import Baseline, read_baseline
from airflow_llm_provider.evals.gate import too_few_pairs
from airflow_llm_provider.evals.history import SCORES, History, SavedEval, last_passed
from airflow_llm_provider.evals.judging import Scored
from airflow_llm_provider.evals.pairing import input_columns
from airflow_llm_provider.evals.reading import read_answers
from airflow_llm_provider.evals.result import MAX_GROUPS, check_columns
from airflow_llm_provider.evals.scores import Scores
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.evals.suite.definition import PROMPTS, definition, prompts_hash, settings_with_code
from airflow_llm_provider.evals.suite.spec import Planned, Suite
from airflow_llm_provider.job import Job
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage, join

if TYPE_CHECKING:
    from airflow_llm_provider.evals.harness.tasks import HarnessTask

_ACCEPT = 'To make this run its new baseline, run once with on_regression="accept".'
_RENAME = "Name a newer run in baselines, or give that one gate: false."


@dataclass(frozen=True)
class Benchmark:
    scored: Scored
    #: A hash for each setting that decides what the scores mean.
    definition: Mapping[str, str]
    #: Those of the settings that hold code.
    with_code: Collection[str]
    #: The columns that say what each row asked, and those of them that a reader wants to see.
    inputs: Sequence[str]
    shown: Sequence[str]
    #: How many rows were shortened to fit the model.
    truncated: int


def score_benchmark(
    suite: Suite, planned: Planned, task: HarnessTask | None, storage: Storage, past: History
) -> Benchmark:
    name, jobs = planned["name"], suite.jobs([planned])
    spec = suite.eval(suite.entries[planned["entry"]], name)
    alone = _of_harness(spec, task, jobs, planned, storage) if task else _of_source(spec, jobs[0], storage)

    def baseline(saved: SavedEval, advice: str) -> Baseline:
        before, now = saved.summary["definition"], dict(alone.definition)
        if now[PROMPTS] and before.get(PROMPTS) and now[PROMPTS] != before[PROMPTS]:
            now[PROMPTS] = prompts_hash(jobs[0], read_table(FileSource(storage, [join(saved.url, SCORES)])))
        unknown = set() if PROMPTS in before else {PROMPTS, *alone.with_code}
        if changed := sorted(x for x in {*before, *now} - unknown if before.get(x) != now.get(x)):
            return Baseline(saved, changed=f"its definition has changed, in {', '.join(changed)}. {advice}")
        found = read_baseline(
            storage, saved, alone.scored.spec, alone.scored.answers, alone.scored.scores, alone.inputs
        )
        few = found.pairing and too_few_pairs(found.pairing, spec.min_paired)
        return Baseline(saved, pairing=found.pairing, changed=f"{few} {advice}") if few else found

    first = _usable(past.baseline, name) if past.baseline else last_passed(earlier(past, name))
    others = {label: baseline(saved, _RENAME) for label, run in past.others.items() if (saved := _usable(run, name))}
    scored = replace(alone.scored, baseline=baseline(first, _ACCEPT) if first else None, others=others)
    return replace(alone, scored=scored)


def earlier(past: History, name: str) -> list[SavedEval]:
    """Return a benchmark's own history."""
    return [saved for run in past.earlier if (saved := run.benchmark(name))]


def _usable(run: SavedEval, name: str) -> SavedEval | None:
    return saved if (saved := run.benchmark(name)) and saved.is_conclusive else None


def _of_source(spec: Eval, job: Job, storage: Storage) -> Benchmark:
    answers = read_answers(storage, spec)
    inputs, truncated = input_columns(answers, spec), _count(answers, f"{job.column_prefix}input_truncated")
    settings = definition(job, answers.table)
    return Benchmark(_scored(spec, answers, {}), settings, settings_with_code(job), inputs, inputs, truncated)


def _of_harness(spec: Eval, task: HarnessTask, jobs: Sequence[Job], planned: Planned, storage: Storage) -> Benchmark:
    from airflow_llm_provider.evals.harness.definition import definition_of_task
    from airflow_llm_provider.evals.harness.scoring import INPUT_COLUMNS, score

    settings, with_code = definition_of_task(task)  # Scoring may alter a task's settings.
    found = score(
        task, [read_table(FileSource(storage, [job.destination])) for job in jobs], planned["documents"] or ""
    )
    by_subject = task.group and len(task.subtasks) <= MAX_GROUPS
    own: dict[str, Any] = {"scorer": found.metrics.scorers, "group_by": ["subtask"] if by_subject else []}
    scored = _scored(spec.model_copy(update=own), found.answers, found.metrics.totals)
    truncated = _count(found.answers, "truncated")
    return Benchmark(scored, settings | {PROMPTS: ""}, with_code, INPUT_COLUMNS, ("question", "choices"), truncated)


def _scored(spec: Eval, answers: Answers, totals: Mapping[str, float | None]) -> Scored:
    # A fault must show here, where it costs one benchmark, and not once all are judged together.
    check_columns(spec, answers)
    return Scored(spec, answers, {scorer.label: Scores.of(scorer, answers) for scorer in spec.scorer}, totals=totals)


def _count(answers: Answers, column: str) -> int:
    return sum(map(bool, answers.optional(column)))
