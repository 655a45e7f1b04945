"""Jobs whose source is a Delta Lake or Iceberg table."""

import json
import runpy
import sys
from pathlib import Path

import pyarrow as pa
import pytest
from airflow.sdk import DAG
from deltalake import DeltaTable, write_deltalake

from airflow_llm_provider.errors import InvalidJob, WouldMixResults
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.run import finish_shares, plan_shares, work_share
from airflow_llm_provider.sources import Delta, Iceberg
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.support import fake_engine, lakes
from tests.support.fake_engine import answer_to


def prompts(*texts):
    return pa.table({"prompt": texts})


def answered(bench):
    assert bench.succeeded
    assert all(row["llm_response"] == answer_to(row["prompt"]) for row in bench.rows)
    return sorted(row["prompt"] for row in bench.rows)


@pytest.fixture(params=["delta", "iceberg"])
def growing(request, tmp_path):
    """A table's folder, and a function that appends to it."""
    if request.param == "delta":
        return str(tmp_path / "table"), lambda rows: write_deltalake(tmp_path / "table", rows, mode="append")
    table = lakes.sql_catalog(tmp_path).create_table("shop.reviews", prompts("").schema)
    return table.location(), table.append


def test_a_destination_stays_at_its_snapshot_until_it_is_finished(bench, growing):
    folder, append = growing
    jobs = parse_jobs(bench.job(source=folder))
    append(prompts("a", "b"))
    run_until_stopped(plan_shares(jobs, {}, 1), Stop())
    append(prompts("c"))
    plans, _ = run_until_stopped(plan_shares(jobs, {}, 1), Stop())
    done = run_until_stopped(work_share(jobs, {}, plans, 0, 1), Stop())
    run_until_stopped(finish_shares(jobs, {}, plans, [done]), Stop())
    assert answered(bench) == ["a", "b"]
    assert bench.run(source=folder)["new_rows"] == 1
    assert answered(bench) == sorted(bench.fake.prompts) == ["a", "b", "c"]


def test_rows_that_are_deleted_later_leave_the_results_once_that_is_allowed(bench):
    write_deltalake(bench.source, prompts("a", "b", "c"), configuration={"delta.enableDeletionVectors": "true"})
    bench.run()
    lakes.delete_by_vector(bench.source, [1])
    with pytest.raises(WouldMixResults, match="have changed"):
        bench.run()
    bench.run(overwrite="inputs")
    assert answered(bench) == ["a", "c"]


@pytest.mark.filterwarnings("error:Pydantic serializer")
def test_the_operator_renders_a_table_and_a_job_file_names_one(bench):
    write_deltalake(bench.source, pa.table({"prompt": ["a", "b"], "day": ["1", "2"]}), partition_by="day")
    DeltaTable(bench.source).delete()
    source = Delta(bench.folder / "{{ 'in' }}", version="{{ 1 - 1 }}", partitions={"day": ["{{ ds }}"]})
    with DAG("night"):
        task = BatchInferenceOperator(task_id="answer", **bench.job(source=source))
    task.render_template_fields({"ds": "2"})
    task.execute({})
    assert answered(bench) == ["b"]
    assert bench.run(source=bench.manifest["job"]["source"])["new_rows"] == 0
    assert json.loads((bench.destination / "_plan.json").read_text())["pin"]["snapshot"] == 0


@pytest.mark.parametrize(
    ("source", "said"),
    [
        (Delta("table", version="latest"), "version is a number"),
        ({"kind": "delta", "url": "table", "snapshot": 1}, "no option 'snapshot'"),
        ({"kind": "icebreg", "table": "table"}, "Did you mean 'iceberg'"),
        ({"kind": "iceberg"}, "table is required"),
        (Iceberg("table", partitions=["day"]), "partitions"),
        ([Delta("table"), "files"], "a job of its own"),
    ],
)
def test_a_table_that_is_named_wrongly_is_refused(bench, source, said):
    with pytest.raises(InvalidJob, match=said):
        bench.run(source=source)


def test_the_example_dag_asks_only_for_what_is_new_and_merges_by_id(bench, monkeypatch):
    (bench.folder / "vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {fake_engine.__file__} "$@"\n')
    (bench.folder / "vllm").chmod(0o755)
    monkeypatch.setenv("PATH", str(bench.folder), prepend=":")
    monkeypatch.setenv("FAKE_ENGINE", bench.fake.env()["FAKE_ENGINE"])
    example = Path(__file__).parents[2] / "dags/nightly_delta.py"

    def night(day):
        bench.fake.forget()
        names = runpy.run_path(str(example))
        names["summarise"].engine.revision = "a" * 40  # The cache needs a commit, and no Hub can be asked for one.
        names["summarise"].render_template_fields({"ds": day, "params": {"lake": str(bench.folder)}})
        names["merge"].results = names["summarise"].execute({})
        names["merge"].render_template_fields({"params": {"lake": str(bench.folder)}})
        names["merge"].execute({})
        return {
            row["id"]: row["llm_response"]
            for row in pa.table(DeltaTable(bench.folder / "summaries").scan()).to_pylist()
        }

    def summaries(texts):
        return {key: answer_to(f"Summarise in one line: {text}") for key, text in texts.items()}

    write_deltalake(reviews := bench.folder / "reviews", pa.table({"id": [1, 2, 3], "text": ["same", "old", "gone"]}))
    assert night("2026-03-01") == summaries({1: "same", 2: "old", 3: "gone"})
    DeltaTable(reviews).update(new_values={"text": "changed"}, predicate="id = 2")
    DeltaTable(reviews).delete("id = 3")
    write_deltalake(reviews, pa.table({"id": [4], "text": ["new"]}), mode="append")
    assert night("2026-03-02") == summaries({1: "same", 2: "changed", 4: "new"})
    assert sorted(bench.fake.prompts) == ["Summarise in one line: changed", "Summarise in one line: new"]
