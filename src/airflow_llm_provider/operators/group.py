"""One job on many workers: a plan task, mapped workers, and a finish task."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.configuration import conf
from airflow.sdk import TaskGroup, XComArg

from airflow_llm_provider.operators import publishing
from airflow_llm_provider.operators.base import AirflowSkipException
from airflow_llm_provider.operators.batch import BatchInferenceOperator

if TYPE_CHECKING:
    from airflow.sdk import Context

_PLANS = "plans"


class BatchInferenceGroup(TaskGroup):
    """Takes ``BatchInferenceOperator``'s arguments, and gives the same result sooner.

    Only the workers get ``queue``, ``pool``, ``pool_slots``, ``executor``, ``executor_config`` and ``resources``.

    :param workers: How many tasks share the work, each with an engine of its own. A rerun may use another number.
    :param group_id: The group's name. ``task_id`` does as well.
    """

    def __init__(self, *, workers: int, group_id: str | None = None, **arguments: Any) -> None:
        if not isinstance(workers, int) or workers < 1:
            raise ValueError(f"workers must be a whole number above 0, not {workers!r}.")
        task_id = arguments.pop("task_id", None)
        if not (group_id := group_id or task_id):
            raise TypeError("BatchInferenceGroup needs a group_id.")

        def take(*names: str) -> dict[str, Any]:
            return {name: arguments.pop(name) for name in names if name in arguments}

        super().__init__(group_id=group_id, **take("dag", "parent_group", "default_args"))
        ordinary = ordinary_placement()
        for_workers = take(*ordinary)
        # Where the workers inherit a place from default_args, that is the accelerator's, and the others must not.
        elsewhere = {name: value for name, value in ordinary.items() if name not in for_workers}
        for_plan, for_finish = take("inlets", "trigger_rule") | elsewhere, take("outlets", "do_xcom_push") | elsewhere
        arguments |= {"dag": self.dag, "task_group": self}
        inner: dict[str, Any] = {"outlets": [], "do_xcom_push": True}
        plan = PlanOperator(task_id="plan", workers=workers, **arguments, **inner, **for_plan)
        work = WorkOperator.partial(task_id="work", **arguments, **inner, **for_workers).expand(share=plan.output)
        # With nothing left to do there are no workers, which Airflow counts as skipped.
        for_finish |= {"trigger_rule": "none_failed", "plan_task_id": plan.task_id, "by_worker": work.output}
        finish = FinishOperator(task_id="finish", **arguments, **for_finish)
        plan.set_downstream(finish)
        #: The summary, for another task's ``source`` or ``results``.
        self.output: XComArg = finish.output


def ordinary_placement() -> dict[str, Any]:
    """Airflow's defaults for where a task runs."""
    queue = conf.get("operators", "default_queue")
    return {"queue": queue, "pool_slots": 1, **dict.fromkeys(("pool", "executor", "executor_config", "resources"))}


class _Step(BatchInferenceOperator):
    def get_openlineage_facets_on_start(self) -> Any:
        """The finish task speaks for the group."""
        return publishing.lineage([])


class PlanOperator(_Step):
    operator_extra_links = ()  # type: ignore[assignment]

    def __init__(self, *, workers: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.workers = workers

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from airflow_llm_provider.run import plan_shares

        plan_ids, busy = self._perform(context, partial(plan_shares, workers=self.workers))
        if not any(plan_ids):
            raise AirflowSkipException("The source has no rows.")
        context["ti"].xcom_push(_PLANS, plan_ids)
        return [{"plan_ids": plan_ids, "index": index, "workers": self.workers} for index in busy]


class WorkOperator(_Step):
    def __init__(self, *, share: dict[str, Any], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.share = share

    def execute(self, context: Context) -> list[dict[str, Any]]:
        from airflow_llm_provider.run import work_share

        return self._perform(context, partial(work_share, **self.share))


class FinishOperator(BatchInferenceOperator):
    template_fields = (*BatchInferenceOperator.template_fields, "by_worker")

    def __init__(self, *, plan_task_id: str, by_worker: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.plan_task_id = plan_task_id
        self.by_worker = by_worker

    def execute(self, context: Context) -> Any:
        from airflow_llm_provider.run import finish_shares

        if not (plan_ids := context["ti"].xcom_pull(task_ids=self.plan_task_id, key=_PLANS)):
            raise AirflowSkipException("The plan task was skipped.")
        by_worker = list(self.by_worker or ())
        step = partial(finish_shares, plan_ids=plan_ids, by_worker=by_worker, wait=self._wait)
        return self._conclude(context, self._perform(context, step))
