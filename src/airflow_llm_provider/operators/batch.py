"""The main operator."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from airflow_llm_provider.errors import InvalidJob, Paused
from airflow_llm_provider.operators import publishing
from airflow_llm_provider.operators.base import AirflowSkipException, ProviderOperator, failing_without_needless_retries
from airflow_llm_provider.operators.deferring import DeferringOperator
from airflow_llm_provider.operators.report_link import ReportLink, linking_report
from airflow_llm_provider.threads import Stop, run_until_stopped

if TYPE_CHECKING:
    from datetime import datetime

    from airflow.sdk import Context
    from jinja2 import Environment

    from airflow_llm_provider.engines import Engine
    from airflow_llm_provider.job import Job

T = TypeVar("T")

#: Text for the model, which never passes through Jinja.
VERBATIM = ("prompt", "system", "query", "response_schema", "steps", "output_schema")

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class _WithFunctions:
    def serialize(self) -> str:
        """Airflow 3.1 would store a function's address, and so make a new version of the Dag at every parse."""
        return _ADDRESS.sub("", repr(self))


class _JobsWithFunctions(_WithFunctions, list[Any]):
    pass


class _NamedJobsWithFunctions(_WithFunctions, dict[str, Any]):
    pass


def without_addresses(jobs: Any) -> Any:
    """Keep the addresses of any functions in a list or a mapping out of the stored Dag."""
    if not (isinstance(jobs, list | tuple | dict) and _ADDRESS.search(repr(jobs))):
        return jobs
    return _NamedJobsWithFunctions(jobs) if isinstance(jobs, dict) else _JobsWithFunctions(jobs)


class BatchInferenceOperator(DeferringOperator):
    """Starts an engine, runs every row of ``source`` through it, writes Parquet to ``destination``, and stops it.

    A retry resumes. The XCom is a small summary. None stands for an argument's default.

    :param engine: Such as ``VLLM(model=...)``.
    :param source: A file, folder, glob, another task's ``.output``, or a list of them. Or a ``Delta`` or ``Iceberg``
        table.
    :param destination: A folder, local or in object storage.
    :param source_conn_id: A Connection to the source's store. By default the SDK's own credentials.
    :param destination_conn_id: The same for the destination.
    :param csv: How to read CSV files: their ``delimiter``, ``skip_rows``, ``quote`` and ``escape``.
    :param prompt: A template with ``${column}``, or a function from a row to text, messages, or None to skip the row.
        By default the column ``prompt`` or ``messages``.
    :param system: A system message, which is a template too.
    :param prompt_vars: Further values for the templates. These do pass through Jinja.
    :param mode: ``chat`` (the default), ``completion``, ``embedding``, ``loglikelihood``, ``classify`` or ``rerank``.
    :param sampling: Options under OpenAI's names, over a temperature of 0 and 1,024 ``max_tokens``.
    :param samples: Answers for each row (1).
    :param sampling_column: A column with each row's own sampling, and its LoRA ``adapter``.
    :param response_schema: A pydantic model or a JSON Schema that the answers must follow.
    :param query: In ``rerank`` mode, a second template, against which the prompt is scored.
    :param choices_column: In ``loglikelihood`` mode, the column with the texts to score.
    :param truncate_column: The column that may be shortened until prompt and answer fit the model.
    :param image_columns: Columns with images for the prompt, as bytes or URLs.
    :param steps: An async function of ``(row, llm)`` that answers a row with as many calls as it needs.
    :param output_schema: A pydantic model or a JSON Schema for what ``steps`` returns.
    :param max_calls: The most calls that ``steps`` may make for one row (100).
    :param allowed_addresses: Prefixes of the private URLs, and the folders on the worker, whose files rows may name.
    :param ask_again: Which answers to ask for again (``when``), with which ``sampling``, and how many ``times``.
    :param max_concurrency: A hard cap on requests in flight. By default it is found from the engine.
    :param max_error_rate: The share of rows that may fail (0.01).
    :param max_attempts: Tries for a row with a transient failure (5).
    :param max_restarts: Restarts of an engine that dies or stalls (8).
    :param stall_timeout: Seconds without any progress before a restart (600).
    :param row_timeout: Seconds for one row, once it is the oldest in flight (1,800).
    :param overwrite: ``"inputs"`` redoes results whose input changed, and True also those of a changed job.
    :param preview: Try the first N rows, print their answers, and leave the real results alone.
    :param if_empty: With no rows: ``fail`` (the default), ``skip`` or ``succeed``.
    :param keep_columns: The input columns to carry over. By default all.
    :param column_prefix: The prefix of the result columns (``llm_``).
    :param answer_cache: A folder of answers that any runs may share. A request that it holds isn't sent.
    :param answer_cache_days: The cache may remove an answer that no run has used for this long (30).
    :param pause_at: An ISO time, or a time of day such as ``"06:00"``, at which a run with rows left pauses.
    :param token_budget: The most tokens that all tries and workers of a Dag run may pay for before it pauses.
    :param cost_budget: The same in money, by the engine's ``price``.
    :param on_pause: What becomes of a task that pauses: ``fail`` (the default), with no retry, or ``skip``.
    :param jobs: Several jobs on one load of the model, each a mapping of these arguments over the task's own.
        It is a list of them, or a mapping from their names, and the XCom has the same shape.
    :param deferrable: With ``BatchAPI``, whether to give the worker's slot back while the service works.
    """

    operator_extra_links = (ReportLink(),)
    ui_color = "#dbeafe"

    def __init__(
        self,
        *,
        engine: Engine | Mapping[str, Any],
        source: Any = None,
        destination: Any = None,
        source_conn_id: str | None = None,
        destination_conn_id: str | None = None,
        csv: Mapping[str, Any] | None = None,
        prompt: str | Callable[[dict[str, Any]], Any] | None = None,
        system: str | None = None,
        prompt_vars: Mapping[str, Any] | None = None,
        mode: str | None = None,
        sampling: Mapping[str, Any] | None = None,
        samples: int | str | None = None,
        sampling_column: str | None = None,
        response_schema: type | Mapping[str, Any] | None = None,
        query: str | None = None,
        choices_column: str | None = None,
        truncate_column: str | None = None,
        image_columns: Sequence[str] | None = None,
        steps: str | Callable[..., Awaitable[Any]] | None = None,
        output_schema: type | Mapping[str, Any] | None = None,
        max_calls: int | str | None = None,
        allowed_addresses: Sequence[str] | str | None = None,
        ask_again: Mapping[str, Any] | None = None,
        max_concurrency: int | str | None = None,
        max_error_rate: float | str | None = None,
        max_attempts: int | str | None = None,
        max_restarts: int | str | None = None,
        stall_timeout: float | str | None = None,
        row_timeout: float | str | None = None,
        overwrite: bool | Literal["inputs"] | str | None = None,
        preview: int | str | None = None,
        if_empty: str | None = None,
        keep_columns: Sequence[str] | None = None,
        column_prefix: str | None = None,
        answer_cache: Any = None,
        answer_cache_days: int | str | None = None,
        pause_at: str | datetime | None = None,
        token_budget: int | str | None = None,
        cost_budget: float | str | None = None,
        on_pause: str | None = None,
        jobs: Sequence[Mapping[str, Any]] | Mapping[str, Mapping[str, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        arguments = dict(locals())
        super().__init__(**kwargs)
        for name in self.job_arguments:
            setattr(self, name, arguments[name])
        self.jobs = without_addresses(jobs)
        self._stop = Stop()

    #: A test holds these to the job's own declarations.
    job_arguments = tuple(inspect.getfullargspec(__init__).kwonlyargs)
    template_fields: Sequence[str] = tuple(name for name in job_arguments if name not in VERBATIM)

    def execute(self, context: Context) -> Any:
        from airflow_llm_provider.run import run

        return self._conclude(context, self._perform(context, partial(run, wait=self._wait)))

    def on_kill(self) -> None:
        self._stop.request()

    def render_template(
        self, content: Any, context: Context, jinja_env: Environment | None = None, seen_oids: set[int] | None = None
    ) -> Any:
        jobs = vars(self)["jobs"]
        jobs = list(jobs.values()) if isinstance(jobs, dict) else jobs
        if isinstance(content, dict) and isinstance(jobs, list | tuple) and any(content is job for job in jobs):
            rest = {name: value for name, value in content.items() if name not in VERBATIM}
            return content | ProviderOperator.render_template(self, rest, context, jinja_env, seen_oids)
        return super().render_template(content, context, jinja_env, seen_oids)

    def get_openlineage_facets_on_start(self) -> Any:
        return publishing.lineage(self._jobs())

    def _jobs(self) -> list[Job]:
        from airflow_llm_provider.job import parse_jobs

        arguments = {name: getattr(self, name) for name in self.job_arguments}
        if arguments["source"] is None and not arguments["jobs"] and self.upstream_task_ids:
            raise InvalidJob(
                "The source is None. If it is another task's .output, that task returned nothing or hasn't run. "
                "`airflow tasks test` runs no upstream task: use `airflow dags test`."
            )
        return parse_jobs(arguments)

    def _perform(self, context: Context, step: Callable[..., Coroutine[Any, Any, T]]) -> T:
        from airflow_llm_provider.hooks.connections import logins

        with failing_without_needless_retries(), linking_report(self, context) as info:
            self._stop.check()
            self._parsed = self._jobs()
            found = logins(conn_id for job in self._parsed for conn_id in job.conn_ids())
            try:
                with self._deferring(context, found):
                    return run_until_stopped(step(self._parsed, found, info=info), self._stop)
            except Paused as paused:
                raise self._paused(context, paused) from None

    def _paused(self, context: Context, paused: Paused) -> Exception:
        """Push the summary, which Airflow does only for a task that returns, and say how the task is to end."""
        from airflow_llm_provider.hooks.runs import for_airflow
        from airflow_llm_provider.job import shaped

        xcom, on_pause = shaped(vars(self)["jobs"], paused.summary), self._parsed[0].on_pause
        if self.do_xcom_push and "ti" in context:
            context["ti"].xcom_push("return_value", xcom)
        self._push_named(context, paused.summary)
        publishing.metrics(self, paused.summary)
        return for_airflow(paused, on_pause, xcom)

    def _push_named(self, context: Context, summaries: list[dict[str, Any]]) -> None:
        for job, summary in zip(self._parsed, summaries, strict=True):
            if job.name and self.do_xcom_push and "ti" in context:
                context["ti"].xcom_push(job.name, summary)

    def _conclude(self, context: Context, summaries: list[dict[str, Any]]) -> Any:
        from airflow_llm_provider.job import shaped

        ran = [
            (job, summary) for job, summary in zip(self._parsed, summaries, strict=True) if "job_skipped" not in summary
        ]
        if not ran:
            raise AirflowSkipException("The source has no rows.")
        xcom = shaped(vars(self)["jobs"], summaries)
        self._push_named(context, summaries)
        if any(job.preview for job, _ in ran):
            self.outlets = []  # Airflow records an event for each outlet of a task that succeeds.
        else:
            publishing.asset_events(context, self.outlets, {"jobs": xcom} if vars(self)["jobs"] else summaries[0])
            publishing.metrics(self, [summary for _, summary in ran])
        self._stop.check()
        return xcom
