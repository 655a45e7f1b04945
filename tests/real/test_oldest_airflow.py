"""The oldest supported Airflow. The other tests run on the newest."""

import subprocess

from tests.support.airflow import REPOSITORY, Airflow
from tests.support.real import VENVS

PYTHON = VENVS / "oldest-airflow/bin/python"
DAG = """
from airflow.sdk import DAG, Asset

from airflow_llm_provider.operators import BatchInferenceGroup, BatchInferenceOperator

with DAG("night"):
    first = BatchInferenceOperator(task_id="first", **{first!r})
    BatchInferenceGroup(group_id="all", workers=2, outlets=[Asset("answers")], **{second!r} | dict(source=first.output))
"""


def passes(*tests):
    command = [PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider", *tests]
    done = subprocess.run(command, cwd=REPOSITORY, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_the_tests_of_the_operators_and_hooks_pass():
    passes(*(f"tests/operators/test_{name}.py" for name in ("batch", "group", "parsing")), "tests/hooks")


def test_jobs_run_on_every_store_with_the_sdks_of_its_day():
    passes("tests/real/test_stores.py", "-k", "test_a_job_reads_writes or test_a_missing or nothing_lands_later")


def test_a_dag_runs_from_an_operator_through_a_group(bench):
    prompts = bench.write(2, "a.parquet") + bench.write(2, "b.parquet")
    engine = bench.fake.engine({"hf_conn_id": "hub"})
    first = bench.job(engine=engine, destination=str(bench.folder / "drafts"), column_prefix="draft_")
    airflow = Airflow(bench.folder / "airflow", {"AIRFLOW_CONN_HUB": "generic://:hf_token@"}, PYTHON)
    airflow.write_dag("night", DAG.format(first=first, second=bench.job()))
    done = airflow.cli("dags", "test", "night")
    assert done.returncode == 0, done.stdout
    bench.assert_answered(prompts)
    assert (bench.fake.starts, bench.fake.start()["env"]["HF_TOKEN"]) == (3, "hf_token")
