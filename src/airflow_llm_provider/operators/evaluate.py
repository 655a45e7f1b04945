"""The operator that scores answers and gates a Dag on them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from typing import TYPE_CHECKING, Any

from airflow_llm_provider import errors
from airflow_llm_provider.operators.base import AirflowFailException, ProviderOperator, failing_without_needless_retries
from airflow_llm_provider.operators.report_link import ReportLink, push_report, task_url
from airflow_llm_provider.threads import Stop

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_llm_provider.evals import Eval
    from airflow_llm_provider.types import Login

    Scorer = str | Mapping[str, Any] | Callable[..., Any]

log = logging.getLogger(__name__)

ARGUMENTS = (
    *("results", "destination", "results_conn_id", "destination_conn_id", "scorer", "expected", "id_column"),
    *("response_column", "sample_column", "input_columns", "group_by", "cluster_by", "baseline", "history", "as_of"),
    *("alpha", "tolerance", "min_score", "min_paired", "max_failed", "on_regression", "csv", "baselines"),
)


class EvalGateFailed(errors.EvalGateFailed, AirflowFailException):
    """The gate's failure, which Airflow never retries. ``link`` is the report's page in Airflow's UI."""

    link: str | None = None


class EvaluateOperator(ProviderOperator):
    """Scores a table of answers, compares it with a baseline, and fails for a drop that is more than noise.

    The report and the XCom, a summary, are there whether or not it fails. None stands for an argument's default.

    :param results: A file, folder, glob, another task's ``.output``, or a list of them.
    :param destination: A folder for this run's scored rows, report and summary.
    :param scorer: A name such as ``final_number``, a mapping with a ``kind``, a function, or a list of them.
    :param results_conn_id: A Connection to the results' store. By default the SDK's own credentials.
    :param destination_conn_id: The same for the destination, the baseline and the history.
    :param csv: How to read CSV files: their ``delimiter``, ``skip_rows``, ``quote`` and ``escape``.
    :param expected: The column of right answers.
    :param id_column: The column that pairs a row with the baseline's (``llm_row_id``).
    :param response_column: The column of answers (``llm_response``).
    :param sample_column: The column that tells apart several answers to one id (``llm_sample``).
    :param input_columns: The columns that say what was asked. A row that differs in one is not compared.
    :param group_by: One or more columns to break the scores down by.
    :param cluster_by: The column of rows that go right or wrong together.
    :param baseline: An earlier eval's destination.
    :param baselines: Further evals to compare with, by name. Each is an address, or has ``destination`` and ``gate``.
    :param history: A folder of earlier evals, of which the last that passed is the baseline.
    :param as_of: The run's place in the history. By default the Dag run's date.
    :param alpha: The most often that an unchanged model may fail the gate (0.01).
    :param tolerance: A drop that is allowed, in the score's units (0).
    :param min_score: A floor for the gated scores.
    :param min_paired: The share of the baseline's questions that must pair (0.8).
    :param max_failed: The share of the rows that may fail in the engine, of those that the baseline answered (0.05).
    :param on_regression: ``fail`` (the default), ``warn``, or ``accept``, which makes this run the new baseline.
    """

    # A pattern's braces aren't Jinja, and a function's address would make each parse a new version of the Dag.
    template_fields: Sequence[str] = tuple(name for name in ARGUMENTS if name != "scorer")
    operator_extra_links = (ReportLink(),)
    ui_color = "#dcfce7"

    def __init__(
        self,
        *,
        results: Any,
        destination: Any,
        scorer: Scorer | Sequence[Scorer],
        results_conn_id: str | None = None,
        destination_conn_id: str | None = None,
        csv: Mapping[str, Any] | None = None,
        expected: str | None = None,
        id_column: str | None = None,
        response_column: str | None = None,
        sample_column: str | None = None,
        input_columns: Sequence[str] | None = None,
        group_by: str | Sequence[str] | None = None,
        cluster_by: str | None = None,
        baseline: Any = None,
        baselines: Mapping[str, Any] | None = None,
        history: Any = None,
        as_of: date | str | None = None,
        alpha: float | str | None = None,
        tolerance: float | str | None = None,
        min_score: float | str | None = None,
        min_paired: float | str | None = None,
        max_failed: float | str | None = None,
        on_regression: str | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = dict(locals())
        super().__init__(**kwargs)
        for name in ARGUMENTS:
            setattr(self, name, arguments[name])

    def execute(self, context: Context) -> dict[str, Any]:
        from airflow_llm_provider.evals import evaluate
        from airflow_llm_provider.hooks.connections import logins

        with failing_without_needless_retries(), Stop().on_signals():
            spec = self._spec(context)
            found = logins(spec.conn_ids())
            login = found.get(spec.destination_conn_id or "")
            return publish_verdict(self, context, login, lambda task: evaluate(spec, found, task=task))

    def _spec(self, context: Context) -> Eval:
        from airflow_llm_provider.evals import Eval

        arguments = {name: value for name in ARGUMENTS if (value := getattr(self, name)) is not None}
        if "results" not in arguments:
            raise errors.InvalidJob(
                "`results` is None. If it is another task's .output, that task returned nothing or hasn't run."
            )
        return Eval.parse({"as_of": date_of(context), **arguments})


def date_of(context: Context) -> datetime | None:
    run = context.get("dag_run")
    return (run.logical_date or run.run_after) if run else None


def publish_verdict(
    operator: ProviderOperator,
    context: Context,
    login: Login | None,
    judge: Callable[[dict[str, str] | None], dict[str, Any]],
) -> dict[str, Any]:
    """Run an eval or a suite, and give Airflow its report and its summary, even where the gate fails the task."""
    ti, failure = context.get("ti"), None  # A test that calls ``execute({})`` has none.
    task = {"dag_id": ti.dag_id, "task_id": ti.task_id, "run_id": ti.run_id, "url": task_url(ti)} if ti else None
    if task and ti and ti.map_index not in (None, -1):
        task["map_index"] = str(ti.map_index)
    try:
        summary = judge(task)
    except errors.EvalGateFailed as error:
        summary, failure = dict(error.summary), EvalGateFailed(str(error), error.summary, error.report)
    xcom = _without_details(summary)
    if summary.get("preview"):
        operator.outlets = []  # Airflow records an event for each outlet of a task that succeeds.
    if ti:
        link = push_report(operator, context, summary["report"], login)
        log.info("The report in Airflow: %s", link)
        if failure:
            ti.xcom_push("return_value", xcom)
            failure.link = link
    if failure:
        raise failure
    return xcom


def _without_details(summary: Mapping[str, Any]) -> dict[str, Any]:
    kept = {key: value for key, value in summary.items() if key not in ("groups", "definition")}
    if "benchmarks" in kept:
        kept["benchmarks"] = {name: _without_details(each) for name, each in kept["benchmarks"].items()}
    return kept
