"""Batch jobs under a real scheduler and triggerer."""

import json
import sqlite3
import time
from contextlib import ExitStack, closing

import pytest

from tests.batches.test_batch_jobs import assert_paid_once
from tests.support.airflow import PATIENCE, Airflow
from tests.support.fake_batches import FakeBatches
from tests.support.jobs import Bench, wait_for

CASES, KEY = ("restarted", "cleared", "failed", "failed_in_its_slot"), "a-secret-api-key"
DAG = f"""
import os

from airflow.sdk import DAG

from airflow_llm_provider.engines import OpenAICompatible
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import BatchAPI

with DAG("night"):
    for case in {CASES}:
        folder = os.path.join(os.environ["AIRFLOW_HOME"], case)
        BatchInferenceOperator(
            task_id=case,
            engine=OpenAICompatible(model="m", runtime=BatchAPI(conn_id=case, poll_seconds=0.5)),
            source=folder + "/in",
            destination=folder + "/out",
            deferrable=case != "failed_in_its_slot",
        )
"""


@pytest.mark.timeout(900)
def test_a_deferred_task_outlives_its_triggerer_and_a_failed_one_cancels_its_batch(tmp_path):
    def until(condition, what):
        return wait_for(lambda: condition() or time.sleep(0.5), PATIENCE, what)

    def polls(case):
        return sum(path.startswith("/v1/batches/") for _, path in services[case].calls)

    with ExitStack() as stack:
        services, benches = {case: stack.enter_context(FakeBatches().running()) for case in CASES}, {}
        env = {}
        for case, service in services.items():
            service.held, service.key, benches[case] = True, KEY, Bench(tmp_path / case)
            prompts = benches[case].write(4)
            env[f"AIRFLOW_CONN_{case.upper()}"] = json.dumps({"conn_type": "llm", "host": service.url, "password": KEY})
        airflow = Airflow(tmp_path, env | {"AIRFLOW__CORE__FERNET_KEY": ""})
        airflow.write_dag("night", DAG)
        airflow.preload()
        run = stack.enter_context(airflow.scheduler()).trigger("night")
        with airflow.service("triggerer", "--skip-serve-logs") as triggerer:
            until(lambda: all(polls(case) > 1 for case in CASES), "each batch to be polled")
            assert [run.tasks(case)[0]["state"] for case in CASES] == ["deferred"] * 3 + ["running"]
            with closing(sqlite3.connect(tmp_path / "airflow.db")) as database:
                stored = str(database.execute("select kwargs from trigger").fetchall())
            assert (services["restarted"].made[0].id in stored, KEY in stored) == (True, False)

            run.clear("cleared")
            for case in ("failed", "failed_in_its_slot"):
                airflow.api("PATCH", f"{run.path}/taskInstances/{case}", {"new_state": "failed"})
            until(lambda: all(services[case].made[0].cancelled for case in CASES[2:]), "the batches to be cancelled")
            until(lambda: "gives its slot back" in run.log("cleared", 2), "the cleared task to be deferred again")
            triggerer.terminate()
            triggerer.wait(60)
        services["restarted"].held = services["cleared"].held = False
        with airflow.service("triggerer", "--skip-serve-logs"):
            assert [run.settled(case) for case in CASES] == [["success"], ["success"], ["failed"], ["failed"]]
        for case in CASES[:2]:
            assert_paid_once(benches[case], services[case], prompts)
            assert len(services[case].made) == 1
        assert (run.xcom("restarted")["new_rows"], run.tasks("restarted")[0]["try_number"]) == (4, 1)
    logs = "".join(path.read_text() for path in tmp_path.glob("logs/dag_id=night/**/*.log"))
    of_triggers = "".join(path.read_text() for path in tmp_path.glob("logs/dag_id=night/**/*.trigger.*"))
    assert ("have 0 of 4 requests done" in of_triggers, KEY in logs) == (True, False)
