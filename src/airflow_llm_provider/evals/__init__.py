"""Score a table of answers, compare it with a baseline, and tell a real regression from noise."""

from collections.abc import Mapping
from typing import Any

from airflow_llm_provider.errors import needs_extra
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.types import Login

__all__ = ["Eval", "evaluate"]


def evaluate(
    spec: Eval, logins: Mapping[str, Login] | None = None, *, task: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Write the scored rows, the report and the summary, and return the summary.

    :param logins: The Connections that ``spec.conn_ids()`` names.
    :param task: The ``dag_id``, ``task_id``, ``run_id``, ``url`` and any ``map_index`` of the Airflow task.
    :raises EvalGateFailed: After everything is written, if the gate fails the run.
    """
    with needs_extra("evals", "An eval"):
        from airflow_llm_provider.evals.evaluation import run

    return run(spec, logins or {}, task)
