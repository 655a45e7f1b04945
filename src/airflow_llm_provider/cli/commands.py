"""What each command does. Results go to standard output, and the log to standard error."""

import contextlib
import itertools
import json
import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Iterable
from typing import Any

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.status import describe_status
from airflow_llm_provider.cli.files import read_file
from airflow_llm_provider.doctor import doctor
from airflow_llm_provider.erasure import Where, forget
from airflow_llm_provider.errors import EngineError, InvalidJob, Paused, ProviderError, Stopped, failures_of
from airflow_llm_provider.estimate import estimate
from airflow_llm_provider.job import Job, parse_jobs, shaped
from airflow_llm_provider.planning import deployment_for, open_jobs, plan_jobs
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.foresight import foresee
from airflow_llm_provider.reporting import preview
from airflow_llm_provider.reporting.cost import add_up, describe_cost, tries_below
from airflow_llm_provider.reporting.preview import show_answer, show_start
from airflow_llm_provider.reporting.progress import rows_of
from airflow_llm_provider.run import run
from airflow_llm_provider.storage import Storage, normalise
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Answer, Login, RunInfo

log = logging.getLogger(__name__)


def run_jobs(arguments: Namespace, stop: Stop) -> None:
    info, given = RunInfo.new(), read_file(arguments.file)
    jobs = parse_jobs(given)
    try:
        summaries = run_until_stopped(run(jobs, _logins_of(jobs), info=info), stop)
    except Paused as paused:
        print(json.dumps(shaped(given.get("jobs"), paused.summary), indent=2))
        raise
    print(json.dumps(shaped(given.get("jobs"), summaries), indent=2))


def check_jobs(arguments: Namespace, stop: Stop) -> None:
    jobs = parse_jobs(_job_arguments(arguments))
    opened = open_jobs(jobs, _logins_of(jobs), writes=False)
    model, plans = run_until_stopped(plan_jobs(opened, is_check=True), stop)
    caches = Caches(model, writable=False)
    for one, planned in zip(opened, plans, strict=True):
        job = one.job
        later = f"planned once {one.upstream[0].job.label} has succeeded." if one.upstream else None
        print(f"{job.folder}: {planned or later or 'skipped, since the source has no rows.'}")
        if planned and (job.answer_cache or planned.replaces_answers):
            reused = sum(found.reused for _, found in foresee(planned, planned.pending, caches.open(job)))
            print(f"{reused:,} of the rows that are left have an answer already, which will be reused.")
        for first in planned.render(list(planned.plan.parts.values())[:1]) if planned else ():
            for number, row in enumerate(itertools.islice(first.rows, 0, arguments.rows * job.samples, job.samples), 1):
                print(f"\nRow {number}:")
                print(show_answer(row) if isinstance(row, Answer) else show_start(row))
        print(f"\nSampling: {json.dumps(job.make_mode().request_sampling())}")
    deployment = deployment_for(opened, model)
    print(f"Engine: {deployment.engine.runtime.describe(deployment)}")


def estimate_jobs(arguments: Namespace, stop: Stop) -> None:
    jobs = parse_jobs(_job_arguments(arguments))
    print(run_until_stopped(estimate(jobs, _logins_of(jobs), arguments.rows, arguments.within), stop))


def preview_jobs(arguments: Namespace, stop: Stop) -> None:
    jobs = [job.model_copy(update={"preview": arguments.rows}) for job in parse_jobs(_job_arguments(arguments))]
    # The answers are this command's result, and no part of its log.
    preview.log.handlers, preview.log.propagate = [logging.StreamHandler(sys.stdout)], False
    run_until_stopped(run(jobs, _logins_of(jobs)), stop)


def run_doctor(arguments: Namespace, stop: Stop) -> None:
    jobs = parse_jobs(_job_arguments(arguments))
    logins = _logins(jobs[0].engine.conn_ids())
    print(report := run_until_stopped(doctor(jobs, logins, arguments.within), stop))
    if report.failures:
        raise EngineError(f"{report.failures} check(s) failed. The report above is fit to be sent with a bug report.")


def evaluate_answers(arguments: Namespace, stop: Stop) -> None:
    from airflow_llm_provider.evals import Eval, evaluate

    spec = Eval.parse(read_file(arguments.file))
    print(json.dumps(evaluate(spec, _logins(spec.conn_ids())), indent=2))


def run_suite(arguments: Namespace, stop: Stop) -> None:
    from airflow_llm_provider.evals.suite import Suite, answer, judge, prepare

    suite = Suite.parse(read_file(arguments.file))
    logins, failures = _logins(suite.conn_ids()), {}
    plan = prepare(suite, logins)
    try:
        run_until_stopped(answer(suite, plan, logins), stop)
    except (Stopped, InvalidJob):
        raise
    except ProviderError as error:
        log.error("%s", error)
        failures = failures_of(error, [job.folder for job in suite.jobs(plan)])
    print(json.dumps(judge(suite, plan, failures, logins), indent=2))


def show_status(arguments: Namespace, stop: Stop) -> None:
    storage = _storage(arguments)
    destinations = [Destination(storage, url) for url in dict.fromkeys(map(normalise, arguments.destination))]
    # A job that reads another's results has no plan until that one has finished.
    planned = [destination for destination in destinations if destination.read_plan()] or destinations
    found = {destination: describe_status(destination) for destination in planned}
    for destination in destinations:
        status = found[destination].text if destination in found else "No job has begun there, or the path is wrong."
        print(f"{destination.url}\n{status}\n" if destinations[1:] else status)
    if destinations[1:]:
        done, rows = sum(one.done for one in found.values()), sum(one.rows for one in found.values())
        later = f", without {count} not yet begun" if (count := len(destinations) - len(found)) else ""
        print(f"All {len(destinations)} jobs together: {rows_of(done, rows)}{later}")


def show_cost(arguments: Namespace, stop: Stop) -> None:
    if arguments.since and arguments.until and arguments.since > arguments.until:
        raise InvalidJob(f"--since is {arguments.since}, which is after --until. Swap them.")
    tries = tries_below(_storage(arguments), normalise(arguments.folder))
    figures = add_up(tries, arguments.by, arguments.since, arguments.until)
    print(json.dumps(figures, indent=2) if arguments.json else describe_cost(figures, arguments.by))


def forget_rows(arguments: Namespace, stop: Stop) -> None:
    where = Where.parse(
        {name: [value for other, value in arguments.where if other == name] for name, _ in arguments.where}
    )
    forgotten = forget(_storage(arguments), arguments.folder, where, arguments.cache, dry_run=not arguments.yes)
    print(forgotten.describe(dry_run=not arguments.yes))
    if arguments.yes:
        forgotten.check()
    else:
        print("Nothing was changed. To erase, add --yes.")


def _job_arguments(arguments: Namespace) -> dict[str, Any]:
    """Read a job file, or a task that is named as ``DAG_FILE:TASK_ID``."""
    stem, in_dag, task_id = arguments.file.rpartition(".py:")
    given = {"source": arguments.source} if arguments.source else {}
    if in_dag:
        with contextlib.redirect_stdout(sys.stderr):
            from airflow_llm_provider.hooks.dag_files import task_arguments

            return task_arguments(f"{stem}.py", task_id, arguments.date, dict(arguments.param), given)
    if arguments.file.endswith(".py"):
        raise InvalidJob(f"Name one of the Dag's tasks after its file, as in {arguments.file}:TASK_ID.")
    if arguments.date or arguments.param:
        raise InvalidJob("--date and --param are for DAG_FILE:TASK_ID, since a job file has no templates.")
    return read_file(arguments.file) | given


def _storage(arguments: Namespace) -> Storage:
    return Storage(_logins([arguments.conn_id])[arguments.conn_id] if arguments.conn_id else None)


def _logins_of(jobs: Iterable[Job]) -> dict[str, Login]:
    return _logins([conn_id for job in jobs for conn_id in job.conn_ids()])


def _logins(conn_ids: list[str]) -> dict[str, Login]:
    if not conn_ids:  # Importing Airflow takes seconds.
        return {}
    with contextlib.redirect_stdout(sys.stderr):
        from airflow_llm_provider.hooks.connections import logins

        return logins(conn_ids)


COMMANDS: dict[str, Callable[[Namespace, Stop], None]] = {
    "run": run_jobs,
    "check": check_jobs,
    "estimate": estimate_jobs,
    "doctor": run_doctor,
    "eval": evaluate_answers,
    "suite": run_suite,
    "preview": preview_jobs,
    "status": show_status,
    "cost": show_cost,
    "forget": forget_rows,
}
