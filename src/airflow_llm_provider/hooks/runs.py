"""What Airflow knows of the run that a task belongs to, as plain values."""

import hashlib
import sys
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import Any

from airflow.sdk import get_current_context

from airflow_llm_provider.errors import Paused, ProviderError
from airflow_llm_provider.types import RunInfo

try:
    from airflow.sdk.exceptions import AirflowFailException, AirflowSkipException
except ImportError:  # Airflow 3.1
    from airflow.exceptions import AirflowFailException, AirflowSkipException  # type: ignore[no-redef]

_DESTINATIONS = "_destinations"


def run_of(context: Mapping[str, Any]) -> RunInfo:
    """Describe a task's Dag run. Without one, as when a test calls ``execute({})``, the run is a new one."""
    if not ((dag_run := context.get("dag_run")) and (ti := context.get("ti"))):
        return RunInfo.new()
    # Airflow raises clear_number whenever a task of the run is cleared, and a retry changes none of these.
    clears = dag_run.clear_number or 0
    started_at = _command_began() if _is_test() else (dag_run.start_date or dag_run.run_after).astimezone(UTC)
    digest = hashlib.sha256(f"{dag_run.dag_id} {dag_run.run_id} {clears}".encode()).hexdigest()
    index = ti.map_index if isinstance(ti.map_index, int) and ti.map_index >= 0 else None
    return RunInfo(
        id=f"{started_at:%Y%m%dT%H%M%SZ}-{digest[:8]}",
        started_at=started_at,
        zone=context["dag"].timezone,
        dag_id=dag_run.dag_id,
        dag_run_id=dag_run.run_id,
        task_id=ti.task_id,
        try_number=ti.try_number,
        map_index=index,
        meet=None if index is None else _Instances(ti).meet,
        cleared=clears > 0,
    )


class _Instances:
    """A mapped task's instances find each other's destinations through an XCom."""

    def __init__(self, ti: Any) -> None:
        self._ti, self._told = ti, False

    def meet(self, own: list[dict[str, Any]]) -> list[dict[str, Any]]:
        index = self._ti.map_index
        try:
            if not self._told:  # A task that uses the hook may have run other jobs before these.
                earlier = [place for place in self._pull() if place["index"] == index]
                self._ti.xcom_push(_DESTINATIONS, [*earlier, *(place | {"index": index} for place in own)])
                self._told = True
            return self._pull()
        except Exception as error:
            raise ProviderError(f"Airflow can't say where the task's other instances write: {error}") from error

    def _pull(self) -> list[dict[str, Any]]:
        # With a list of tasks, the result is a list even if there is only one instance.
        by_instance = self._ti.xcom_pull(task_ids=[self._ti.task_id], key=_DESTINATIONS)
        return [place for places in by_instance or () for place in places or ()]


def _is_test() -> bool:
    """``airflow tasks test`` and ``dags test`` give a run its logical date as its start, or borrow an old run."""
    supervisor = getattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS", None)
    return type(supervisor).__name__.startswith("InProcess")


def _command_began() -> datetime:
    import psutil

    return datetime.fromtimestamp(psutil.Process().create_time(), UTC)


def current_run() -> RunInfo:
    """Describe the Dag run of the task that is running now. Outside a task, the run is a new one."""
    try:
        context = get_current_context()
    except RuntimeError:
        return RunInfo.new()
    return run_of(context)


class _PausedAndFailed(Paused, AirflowFailException):
    pass


class _PausedAndSkipped(Paused, AirflowSkipException):
    pass


def for_airflow(paused: Paused, on_pause: str, summary: Any) -> Paused:
    """Make an error at which Airflow fails the task without a retry, or skips it."""
    return (_PausedAndSkipped if on_pause == "skip" else _PausedAndFailed)(str(paused), summary)
