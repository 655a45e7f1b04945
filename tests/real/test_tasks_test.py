"""`airflow tasks test`, as one uses it to try a prompt."""

import contextlib
import signal
import sqlite3
from datetime import UTC, datetime, timedelta

from tests.support.airflow import Airflow
from tests.support.fake_engine import answer_to
from tests.support.jobs import wait_for

DAG = """
from airflow.sdk import DAG, Asset

from airflow_llm_provider.operators import BatchInferenceOperator

with DAG("night", params={{"preview": None}}):
    BatchInferenceOperator(task_id="answer", preview="{{{{ params.preview }}}}", outlets=[Asset("answers")], **{job!r})
"""


def test_previews_then_ctrl_c_then_the_whole_job(bench):
    def asset_events():
        with contextlib.closing(sqlite3.connect(airflow.home / "airflow.db")) as database:
            return database.execute("select count(*) from asset_event").fetchone()[0]

    airflow, command = Airflow(bench.folder / "airflow"), ("tasks", "test", "night", "answer")
    prompts = bench.write([*(f"row {number}" for number in range(24)), "WAIT"])
    for words in ("Briefly", "At length"):
        airflow.write_dag("night", DAG.format(job=bench.job(prompt=words + ": ${prompt}")))
        assert answer_to(f"{words}: row 19") in airflow.cli(*command, "-t", '{"preview": 20}').stdout
    assert (len(bench.fake.requests), bench.succeeded, asset_events()) == (40, False, 0)

    airflow.write_dag("night", DAG.format(job=bench.job(engine=bench.fake.engine(die_saying="No such device"))))
    said = airflow.cli(*command).stdout
    assert "No such device" in said
    assert "XCom not found" not in said

    airflow.write_dag("night", DAG.format(job=bench.job(engine=bench.fake.engine(stubborn=True))))
    with airflow.service(*command) as task:
        wait_for(lambda: list(bench.destination.glob("_journal/*.msgpack")), what="the journal")
        task.send_signal(signal.SIGINT)
        bench.fake.assert_gone()
        task.wait(60)
    assert (bench.succeeded, asset_events()) == (False, 0)

    bench.fake.forget()
    (bench.fake.folder / "go").touch()
    assert "Done: 25 rows (1 new)" in airflow.cli(*command).stdout
    bench.assert_answered(prompts)
    assert (bench.fake.prompts, asset_events()) == (["WAIT"], 1)


def test_each_command_has_its_own_budget_and_pause_at_counts_from_its_start(bench):
    airflow, asked = Airflow(bench.folder / "airflow"), 0
    bench.write(100)
    later = f"{datetime.now(UTC) + timedelta(hours=6):%H:%M}"
    airflow.write_dag("night", DAG.format(job=bench.job(pause_at=later, token_budget=50, max_concurrency=1)))
    # The first leaves a Dag run, which the second borrows.
    for command in (("dags", "test", "night"), ("tasks", "test", "night", "answer")):
        said = airflow.cli(*command, "2020-01-01").stdout
        assert "has paused at its token_budget" in said
        assert len(bench.fake.requests) >= asked + 10
        asked = len(bench.fake.requests)
