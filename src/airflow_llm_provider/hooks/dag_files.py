"""Reads a task's arguments out of a Dag file, as a run would render them, with no scheduler and no database."""

import importlib.util
import json
import sys
import traceback
from collections.abc import Mapping
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import pendulum
from airflow.sdk import DAG, XComArg
from airflow.sdk.definitions._internal.contextmanager import DagContext
from airflow.sdk.execution_time.context import ConnectionAccessor, MacrosAccessor, VariableAccessor

from airflow_llm_provider.errors import InvalidJob, nearest

try:
    from airflow.serialization.encoders import coerce_to_core_timetable
except ImportError:  # Airflow 3.1 has only that kind.
    coerce_to_core_timetable = lambda timetable: timetable  # noqa: E731


def task_arguments(
    path: str, task_id: str, date: datetime | None, params: Mapping[str, str], given: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the rendered arguments of a batch task, of a group, or of a mapped task's first instance.

    :param given: Arguments that take the place of the task's own.
    """
    task = _find_task(_load(Path(path)), path, task_id)
    if task.is_mapped:
        own = task.partial_kwargs | _first_instance(task, given)
        names = task.operator_class.job_arguments
        task = task.operator_class(task_id="_first", dag=task.dag, **{name: own.get(name) for name in names})
    for name, value in given.items():
        setattr(task, name, value)
    context, environment = _context(task, date, params), task.dag.get_template_env()
    arguments = {name: getattr(task, name) for name in task.job_arguments}
    for name in arguments.keys() & task.template_fields:
        try:
            arguments[name] = task.render_template(arguments[name], context, environment)
        except _NeedsAnotherTask:
            instead = "Name its files with --source." if name == "source" else "Try the task with `airflow dags test`."
            raise InvalidJob(
                f"The {name} of {task_id} comes from another task, which doesn't run here. {instead}"
            ) from None
        except Exception as error:  # A template can call anything.
            hint = " Here it has the dates, params, macros, var and conn." * isinstance(error, jinja2.UndefinedError)
            raise InvalidJob(f"The {name} of {task_id} can't be rendered: {error}.{hint}") from None
    return arguments


class _NeedsAnotherTask(Exception):
    pass


class _NoTaskInstance:
    """Stands where a template or another task's ``.output`` would look for XComs."""

    def __init__(self, task: Any) -> None:
        self.dag_id, self.task_id, self.map_index, self.try_number = task.dag_id, task.task_id, -1, 1

    def xcom_pull(self, *arguments: object, **options: object) -> NoReturn:
        raise _NeedsAnotherTask

    get_relevant_upstream_map_indexes = xcom_pull


def _load(path: Path) -> list[DAG]:
    name = f"dag_file_{path.stem}"
    if not (path.is_file() and (spec := importlib.util.spec_from_file_location(name, path)) and spec.loader):
        raise InvalidJob(f"There is no Dag file {path}.")
    sys.path.append(str(path.resolve().parent))  # As in the Dags' folder, it may import the modules beside it.
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    DagContext.current_autoregister_module_name = name
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == spec.origin]
        raise InvalidJob(f"{path}{f', line {lines[-1]}' if lines else ''}: {type(error).__name__}: {error}") from None
    finally:
        DagContext.current_autoregister_module_name = None
    registered = [dag for dag, origin in DagContext.autoregistered_dags if origin is module]
    return list({dag.dag_id: dag for dag in [*registered, *vars(module).values()] if isinstance(dag, DAG)}.values())


def _find_task(dags: list[DAG], path: str, task_id: str) -> Any:
    """Find a task by its id or a group by its own, after its Dag's id and a dot if the file has several such."""
    tasks = {}
    for task in (task for dag in dags for task in dag.tasks if hasattr(task.operator_class, "job_arguments")):
        group, _, step = task.task_id.rpartition(".")
        is_step = task.operator_class.__module__ == "airflow_llm_provider.operators.group"
        if not is_step or step == "plan":
            tasks[task.dag_id, group if is_step else task.task_id] = task
    found = [(dag_id, name) for dag_id, name in tasks if task_id in (name, f"{dag_id}.{name}")]
    if len(found) == 1:
        return tasks[found[0]]
    if found:
        choices = " or ".join(sorted(f"{dag_id}.{name}" for dag_id, name in found))
        raise InvalidJob(f"Several Dags in {path} have the task {task_id!r}. Name it as {choices}.")
    others = nearest(task_id, sorted({name for _, name in tasks})) if tasks else "It has none at all."
    raise InvalidJob(f"{path} has no BatchInferenceOperator or BatchInferenceGroup {task_id!r}. {others}")


def _first_instance(task: Any, given: Mapping[str, Any]) -> dict[str, Any]:
    def first(values: Any) -> Any:
        if isinstance(values, XComArg) or not values:
            raise InvalidJob(
                f"{task.task_id} is mapped over what another task returns, or over nothing, so no instance of it is "
                "known here. If it is mapped over its source alone, name one with --source."
            )
        return next(iter(values))

    mapped = task.expand_input.value
    if isinstance(mapped, Mapping):
        return {name: first(values) for name, values in mapped.items() if name not in given}
    return dict(first(mapped))


def _context(task: Any, date: datetime | None, given: Mapping[str, str]) -> dict[str, Any]:
    """Make the context of a run that is triggered by hand for that date."""
    dag, date = task.dag, date or datetime.now(UTC).replace(microsecond=0)
    moment = pendulum.instance(date, tz=dag.timezone).in_timezone("UTC")
    interval = coerce_to_core_timetable(dag.timetable).infer_manual_data_interval(run_after=moment)
    return {
        "dag": dag,
        "task": task,
        **dict.fromkeys(("ti", "task_instance"), _NoTaskInstance(task)),
        "run_id": f"manual__{moment.isoformat()}",
        "logical_date": moment,
        "ds": f"{moment:%Y-%m-%d}",
        "ds_nodash": f"{moment:%Y%m%d}",
        "ts": moment.isoformat(),
        "ts_nodash": f"{moment:%Y%m%dT%H%M%S}",
        "data_interval_start": interval.start,
        "data_interval_end": interval.end,
        "params": _params(task, given),
        "macros": MacrosAccessor(),
        "var": {"value": VariableAccessor(deserialize_json=False), "json": VariableAccessor(deserialize_json=True)},
        "conn": ConnectionAccessor(),
    }


def _params(task: Any, given: Mapping[str, str]) -> dict[str, Any]:
    """Read a value as JSON, unless it is none or its param is a text."""
    params = task.dag.params
    params.update(task.params)
    try:
        for name, text in given.items():
            if name not in params:
                raise InvalidJob(f"The Dag has no param {name!r}. {nearest(name, list(params))}")
            param = params.get_param(name)
            is_text = isinstance(param.value, str) or param.schema.get("type") in (
                "string",
                ["null", "string"],
                ["string", "null"],
            )
            params[name] = text if is_text else _json_or_text(text)
        return dict(params.validate())
    except ValueError as error:
        raise InvalidJob(f"{str(error).splitlines()[0]}. Give it with --param KEY=VALUE.") from None


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text
