"""A suite's first step refuses all that can be refused without the model, and writes the harness's requests."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from airflow_llm_provider.errors import InvalidJob, needs_extra
from airflow_llm_provider.evals.answers import Answers, ColumnRoles
from airflow_llm_provider.evals.history import History
from airflow_llm_provider.evals.reading import MAX_ROWS
from airflow_llm_provider.evals.result import check_columns
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.evals.suite.spec import Entry, Planned, Suite, check_names, naming
from airflow_llm_provider.job import Job
from airflow_llm_provider.planning import check_jobs
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.sources.base import Source
from airflow_llm_provider.sources.columns import find_column, require_column
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login

if TYPE_CHECKING:
    import pyarrow as pa

    from airflow_llm_provider.evals.harness.tasks import HarnessTask

log = logging.getLogger(__name__)


def prepare(suite: Suite, logins: Mapping[str, Login]) -> list[Planned]:
    storage = Storage(logins.get(suite.place.destination_conn_id or ""))
    History.read(storage, suite.place, suite=True)
    loader = TaskLoader()
    loaded = [loader.load(entry) if entry.harness else {entry.name: None} for entry in suite.entries]
    check_names([name for tasks in loaded for name in tasks])
    if any(entry.harness for entry in suite.entries):
        from airflow_llm_provider.evals.harness.model import Model
        from airflow_llm_provider.evals.harness.requests import write_requests

        model = Model(Deployment(suite.engine, logins))

    plan = []
    for number, tasks in enumerate(loaded):
        for name, task in tasks.items():
            planned = Planned(name=name, entry=number, modes=[], documents=None)
            if task:
                with naming(name):
                    url_of = functools.partial(suite.requests_url, name)
                    planned["modes"] = write_requests(task, model, suite.engine, storage, url_of)
                planned["documents"] = task.documents_hash()
            plan.append(planned)
    _check_jobs(suite, plan, logins)
    return plan


class TaskLoader:
    """A loader serves one step of one suite, and reads each folder of task files only once."""

    def __init__(self) -> None:
        self._managers: dict[tuple[str, ...], Any] = {}

    def load(self, entry: Entry) -> Mapping[str, HarnessTask | None]:
        """Load an entry that names a task of the harness, and return the benchmarks that it stands for, by name."""
        assert entry.harness
        with needs_extra("harness", f"The benchmark {entry.name}"):
            from airflow_llm_provider.evals.harness.tasks import load

        tasks = load(entry.harness, self._managers)
        if [task.name for task in tasks] == [entry.harness.task]:
            return {entry.name: tasks[0]}
        prefix = f"{entry.name}." if entry.name != entry.harness.task else ""
        return {prefix + task.name.replace("::", "."): task for task in tasks}


def _check_jobs(suite: Suite, plan: list[Planned], logins: Mapping[str, Login]) -> None:
    jobs = [(planned, job) for planned in plan for job in suite.jobs([planned])]
    drafts = check_jobs([job for _, job in jobs], logins)
    for (planned, job), draft in zip(jobs, drafts, strict=True):
        if draft is None:  # It reads another benchmark's answers, which aren't there yet.
            continue
        name, entry = planned["name"], suite.entries[planned["entry"]]
        log.info("%s: %s", name, draft)
        if not entry.harness:
            with naming(name):
                _check_scoring(suite.eval(entry, name), job, draft.plan.schema, draft.plan.rows)
                _check_rows(suite.eval(entry, name), job, draft.source, draft.plan.schema)


def _check_scoring(spec: Eval, job: Job, source: pa.Schema, rows: int) -> None:
    """Find the mistakes that would otherwise show only after the answers are paid for."""
    columns = [spec.expected, spec.id_column, spec.cluster_by, *spec.group_by, *(spec.input_columns or ())]
    for name in filter(None, [*columns, *(name for scorer in spec.scorer for name in scorer.input_columns())]):
        if not name.startswith(job.column_prefix) and not find_column(name, source):
            require_column(name.partition(".")[0], source, "the benchmark")
    for scorer in spec.scorer:
        scorer.check(job.samples, has_expected=bool(spec.expected))
    if rows * job.samples > MAX_ROWS:
        raise InvalidJob(f"It has {rows * job.samples:,} rows, and an eval takes at most {MAX_ROWS:,}. Use a sample.")


def _check_rows(spec: Eval, job: Job, source: Source, schema: pa.Schema) -> None:
    """Read the columns of ids, groups and clusters, and refuse what the eval would refuse."""
    own = {
        name
        for name in (spec.id_column, spec.cluster_by, *spec.group_by)
        if name and not name.startswith(job.column_prefix)
    }
    if not own:
        return
    table = read_table(source, [find_column(name, schema) or name.partition(".")[0] for name in own])
    roles = ColumnRoles(id=spec.id_column if spec.id_column in own else None)
    answers = Answers(table, roles, str(source))
    if not spec.sample_column:
        answers.check_ids(repeats_allowed=spec.cluster_by == spec.id_column)
    in_source = {"cluster_by": spec.cluster_by if spec.cluster_by in own else None}
    check_columns(spec.model_copy(update={**in_source, "group_by": list(own.intersection(spec.group_by))}), answers)
