"""Many benchmarks on one load of a model: a prepare task, an answer task, and a score task."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from airflow.sdk import TaskGroup, XComArg

from airflow_llm_provider.errors import InvalidJob, ProviderError, failures_of
from airflow_llm_provider.operators import publishing
from airflow_llm_provider.operators.base import ProviderOperator, failing_without_needless_retries
from airflow_llm_provider.operators.batch import VERBATIM, BatchInferenceOperator, without_addresses
from airflow_llm_provider.operators.evaluate import ARGUMENTS, date_of, publish_verdict
from airflow_llm_provider.operators.group import ordinary_placement
from airflow_llm_provider.operators.report_link import ReportLink, linking_report
from airflow_llm_provider.threads import Stop, run_until_stopped

if TYPE_CHECKING:
    from airflow.sdk import Context
    from jinja2 import Environment

    from airflow_llm_provider.evals.suite import Suite
    from airflow_llm_provider.types import Login

#: A test holds these to the declarations of ``HarnessOptions``.
HARNESS_ARGUMENTS = (
    *("include_path", "num_fewshot", "limit", "apply_chat_template", "fewshot_as_multiturn", "system_instruction"),
    *("chat_template_args", "think_end_token", "gen_kwargs", "max_length", "confirm_run_unsafe_code"),
)
_SUITE_ARGUMENTS = {"benchmarks", *ARGUMENTS, *BatchInferenceOperator.job_arguments, *HARNESS_ARGUMENTS}
_NOT_RENDERED = {*VERBATIM, "scorer", "system_instruction"}
_OUTCOME = "outcome"


class EvalSuite(TaskGroup):
    """Runs many benchmarks on one load of a model, and gives one verdict and one report.

    It takes the arguments of ``EvaluateOperator`` and ``BatchInferenceOperator``, as defaults for its benchmarks.
    Only the task ``answer`` gets ``queue``, ``pool``, ``pool_slots``, ``executor``, ``executor_config`` and
    ``resources``.

    :param engine: Such as ``VLLM(model=...)``.
    :param benchmarks: Each is the name of one of lm-evaluation-harness's tasks, a mapping with such a ``task``, or a
        mapping with a ``name``, a ``source`` and a ``scorer``.
    :param destination: A folder for this run's answers, scores, report and summary.
    :param group_id: The group's name. ``task_id`` does as well.
    """

    def __init__(
        self, *, engine: Any, benchmarks: Any, destination: Any, group_id: str | None = None, **arguments: Any
    ) -> None:
        task_id = arguments.pop("task_id", None)
        if not (group_id := group_id or task_id):
            raise TypeError("EvalSuite needs a group_id.")

        def take(*names: str) -> dict[str, Any]:
            return {name: arguments.pop(name) for name in names if name in arguments}

        super().__init__(group_id=group_id, **take("dag", "parent_group", "default_args"))
        ordinary = ordinary_placement()
        for_answer = take(*ordinary)
        # Where that task inherits a place from default_args, it is the accelerator's, and the others must not.
        elsewhere = {name: value for name, value in ordinary.items() if name not in for_answer}
        for_prepare, for_score = take("inlets", "trigger_rule"), take("outlets", "do_xcom_push")
        defaults = {**(self.dag.default_args if self.dag else {}), **self.default_args}
        suite = {name: value for name, value in defaults.items() if name in ("source_conn_id", "destination_conn_id")}
        suite |= {"destination": destination, **take(*sorted(_SUITE_ARGUMENTS))}
        arguments |= {"engine": engine, "benchmarks": benchmarks, "suite": suite, "dag": self.dag, "task_group": self}
        inner: dict[str, Any] = {"outlets": [], "do_xcom_push": True}
        prepare = PrepareSuiteOperator(task_id="prepare", **arguments, **inner, **for_prepare, **elsewhere)
        answer = AnswerSuiteOperator(task_id="answer", **arguments, **inner, **for_answer, trigger_rule="all_success")
        # The benchmarks that did run are scored even if the task that answers them has failed.
        score = ScoreSuiteOperator(task_id="score", **arguments, **for_score, **elsewhere, trigger_rule="none_skipped")
        prepare >> answer >> score
        #: The summary, which is there even if the gate fails.
        self.output: XComArg = score.output


class _Step(ProviderOperator):
    template_fields: Sequence[str] = ("engine", "benchmarks", "suite")
    ui_color = "#dcfce7"

    def __init__(self, *, engine: Any, benchmarks: Any, suite: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.engine = engine
        self.benchmarks = without_addresses(benchmarks)
        #: The other arguments are in a list of one, since that is the form in which Airflow can store a function.
        self.suite = without_addresses([suite])
        self._stop = Stop()

    def on_kill(self) -> None:
        self._stop.request()

    def render_template(
        self, content: Any, context: Context, jinja_env: Environment | None = None, seen_oids: set[int] | None = None
    ) -> Any:
        benchmarks = self.benchmarks if isinstance(self.benchmarks, list | tuple) else ()
        if isinstance(content, dict) and any(content is each for each in (*self.suite, *benchmarks)):
            rest = {name: value for name, value in content.items() if name not in _NOT_RENDERED}
            return content | ProviderOperator.render_template(self, rest, context, jinja_env, seen_oids)
        return super().render_template(content, context, jinja_env, seen_oids)

    def parse(self, context: Context) -> tuple[Suite, Mapping[str, Login]]:
        from airflow_llm_provider.evals.suite import Suite
        from airflow_llm_provider.hooks.connections import logins

        arguments = {"engine": self.engine, "benchmarks": self.benchmarks, **self.suite[0]}
        suite = Suite.parse(arguments | {"as_of": arguments.get("as_of") or date_of(context)})
        return suite, logins(suite.conn_ids())

    def _pull(self, context: Context, step: str, key: str = "return_value") -> Any:
        return context["ti"].xcom_pull(task_ids=f"{self.task_id.rpartition('.')[0]}.{step}", key=key)

    def _plan(self, context: Context) -> Any:
        if not (plan := self._pull(context, "prepare")):
            raise InvalidJob("The suite's task `prepare` hasn't succeeded, so nothing was asked. See that task's log.")
        return plan


class PrepareSuiteOperator(_Step):
    def execute(self, context: Context) -> Any:
        from airflow_llm_provider.evals.suite import prepare

        with failing_without_needless_retries(), self._stop.on_signals():
            return prepare(*self.parse(context))


class AnswerSuiteOperator(_Step):
    operator_extra_links = (ReportLink(),)
    ui_color = BatchInferenceOperator.ui_color

    def execute(self, context: Context) -> Any:
        from airflow_llm_provider.evals.suite import answer

        with failing_without_needless_retries(), linking_report(self, context) as info:
            (suite, logins), plan = self.parse(context), self._plan(context)
            try:
                summaries = run_until_stopped(answer(suite, plan, logins, info), self._stop)
            except ProviderError as error:
                failures = failures_of(error, [job.folder for job in suite.jobs(plan)])
                context["ti"].xcom_push(_OUTCOME, {"plan": plan, "failures": failures})
                raise
        context["ti"].xcom_push(_OUTCOME, {"plan": plan, "failures": {}})
        publishing.metrics(self, summaries)
        return summaries


class ScoreSuiteOperator(_Step):
    operator_extra_links = (ReportLink(),)

    def execute(self, context: Context) -> Any:
        from airflow_llm_provider.evals.suite import judge

        with failing_without_needless_retries(), self._stop.on_signals():
            plan, (suite, logins) = self._plan(context), self.parse(context)
            # What lies in the destination may be an earlier run's, so only that task's own word counts.
            died = "The task `answer` ended without saying how far it got. See its log, and clear it to resume."
            lost = {"plan": plan, "failures": {job.folder: died for job in suite.jobs(plan)}}
            outcome = self._pull(context, "answer", _OUTCOME) or lost
            login = logins.get(suite.place.destination_conn_id or "")
            return publish_verdict(self, context, login, lambda task: judge(suite, **outcome, logins=logins, task=task))
