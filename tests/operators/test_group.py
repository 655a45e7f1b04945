"""The tasks that a group is made of. They run in tests/real/test_celery.py."""

import pytest
from airflow.sdk import DAG, Asset, TaskGroup

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceGroup, BatchInferenceOperator

JOB = {"engine": VLLM(model="a/b"), "source": "in", "destination": "out"}
GPU = {"queue": "gpu", "pool": "gpus", "pool_slots": 2, "executor_config": {"gpus": 1}}
ORDINARY = {"queue": "default", "pool": "default_pool", "pool_slots": 1, "executor_config": {}}


def build(of_dag=None, **arguments):
    with DAG("night", default_args=of_dag or {}) as dag:
        BatchInferenceGroup(group_id="all", workers=3, **JOB, **arguments)
    return [dag.get_task(f"all.{name}") for name in ("plan", "work", "finish")]


def placement(task):
    return {name: getattr(task, name) for name in GPU}


@pytest.mark.parametrize("arguments", [GPU, {"default_args": GPU}, {"of_dag": GPU}], ids=["own", "group", "dag"])
def test_only_the_workers_get_the_accelerator(arguments):
    assert list(map(placement, build(**arguments))) == [ORDINARY, GPU, ORDINARY]


def test_with_a_queue_for_the_workers_the_others_stay_on_the_dags():
    assert [task.queue for task in build({"queue": "team"}, queue="gpu")] == ["team", "gpu", "team"]


def test_all_are_retried_and_only_the_finish_task_announces_the_results():
    tasks = build(retries=4, outlets=[Asset("results")])
    assert [(task.retries, len(task.outlets)) for task in tasks] == [(4, 0), (4, 0), (4, 1)]


def test_a_group_takes_an_operators_place_in_a_chain():
    with DAG("night") as dag, TaskGroup("outer"):
        first = BatchInferenceOperator(task_id="first", **JOB)
        group = BatchInferenceGroup(task_id="all", workers=2, **JOB | {"source": first.output})
        last = BatchInferenceOperator(task_id="last", **JOB | {"source": group.output})
    assert dag.get_task("outer.all.plan").upstream_task_ids == {"outer.first"}
    assert last.upstream_task_ids == {"outer.all.finish"}


@pytest.mark.parametrize("workers", [0, "{{ params.workers }}"])
def test_workers_must_be_a_number_above_zero(workers):
    with DAG("night"), pytest.raises(ValueError, match="whole number"):
        BatchInferenceGroup(group_id="all", workers=workers, **JOB)
