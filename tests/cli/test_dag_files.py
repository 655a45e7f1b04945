"""A quick look at a task in a Dag file, with no database."""

import os
import sys
from datetime import datetime

import pytest

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.hooks.dag_files import task_arguments
from tests.support.fake_engine import answer_to

DAGS = """
from airflow.sdk import DAG, Param, dag, task
from airflow_llm_provider.operators import BatchInferenceGroup, BatchInferenceOperator

print("Parsing.")
ENGINE = %r
JOB = {"engine": ENGINE, "destination": "out/{{ ds }}"}

@dag(schedule="@daily", params={"tone": "kind", "samples": Param(1, type="integer")})
def night():
    label = BatchInferenceOperator(
        task_id="label", source="in", prompt="${tone} {{ x }} ${prompt}", samples="{{ params.samples }}",
        prompt_vars={"tone": "{{ params.tone }} {{ macros.ds_add(ds, -1) }}"}, **JOB,
    )
    BatchInferenceGroup(group_id="many", workers=2, source=label.output, **JOB)
    BatchInferenceOperator.partial(task_id="each", **JOB).expand(source=["in/{{ var.value.first }}", "b"])
    BatchInferenceOperator(task_id="odd", source="{{ outlet_events }}", **JOB)
    BatchInferenceOperator(task_id="twice", source="night", **JOB)

night()
with DAG("day"):
    BatchInferenceOperator(task_id="twice", source="{{ data_interval_end | ts_nodash }}", **JOB)
"""


@pytest.fixture
def dags(bench, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("AIRFLOW_VAR_FIRST", "a")
    (path := bench.folder / "dags.py").write_text(DAGS % bench.fake.engine())
    return path


def arguments(dags, task_id, params=(), **given):
    return task_arguments(str(dags), task_id, datetime.fromisoformat("2026-03-02"), dict(params), given)


def test_a_preview_answers_the_first_rows_of_a_task_and_makes_no_database(bench, dags, monkeypatch):
    monkeypatch.setenv("AIRFLOW_HOME", str(home := bench.folder / "airflow"))
    bench.write(["one", "two", "three"])
    ended = bench.cli("preview", "dags.py:label", "--date", "2026-03-02", "--param", "tone=curt", "--rows", 2)
    assert ended.returncode == 0, ended.stderr
    prompts = [f"curt 2026-03-01 {{{{ x }}}} {word}" for word in ("one", "two")]
    assert [answer_to(prompt) in ended.stdout for prompt in prompts] == [True, True]
    assert (sorted(bench.fake.prompts), os.listdir(bench.folder / "out/2026-03-02")) == (prompts, ["_preview"])
    assert ("Parsing" in ended.stdout, list(home.glob("*.db"))) == (False, [])


def test_groups_mapped_tasks_and_tasks_of_several_dags_are_found(dags):
    assert arguments(dags, "many", source="files/{{ ds }}")["source"] == "files/2026-03-02"
    assert arguments(dags, "each")["source"] == "in/a"
    assert arguments(dags, "day.twice")["source"] == "20260302T000000"
    assert arguments(dags, "label", {"samples": "3", "tone": "1.50"})["prompt_vars"] == {"tone": "1.50 2026-03-01"}


@pytest.mark.parametrize(
    ("task_id", "params", "words"),
    [
        ("lable", {}, "has no BatchInferenceOperator or BatchInferenceGroup 'lable'. Did you mean 'label'"),
        ("twice", {}, "Name it as day.twice or night.twice"),
        ("many", {}, "comes from another task.*--source"),
        ("odd", {}, "The source of odd can't be rendered: 'outlet_events' is undefined"),
        ("label", {"ton": "x"}, "has no param 'ton'"),
        ("label", {"samples": "few"}, "'few' is not of type 'integer'"),
    ],
)
def test_what_cannot_be_known_here_is_refused(dags, task_id, params, words):
    with pytest.raises(InvalidJob, match=words):
        arguments(dags, task_id, params)


def test_a_dag_file_that_fails_is_named_with_its_line(dags):
    dags.write_text("\n1 / 0\n")
    with pytest.raises(InvalidJob, match=r"dags\.py, line 2: ZeroDivisionError"):
        arguments(dags, "label")
