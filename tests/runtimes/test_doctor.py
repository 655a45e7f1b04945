"""`airflow-llm doctor` on the worker. tests/real/test_nodes.py has it on other machines."""

import os
import re
import sys

import pytest

from tests.support import fake_engine
from tests.support.accelerators import build_nvidia_smi, build_nvml


@pytest.fixture
def doctor(bench, monkeypatch):
    monkeypatch.setenv("PATH", build_nvidia_smi(bench.folder), prepend=":")
    monkeypatch.setenv("LD_LIBRARY_PATH", build_nvml(bench.folder))
    monkeypatch.setenv("AIRFLOW_LLM_STATE_DIR", str(bench.folder / "state"))
    monkeypatch.setenv("FAKE_GPUS", "a")
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")

    def doctor(within="30s", engine=None, **behaviour):
        done = bench.cli("doctor", bench.job_file(engine=engine or bench.fake.engine(**behaviour)), "--within", within)
        done.failed = re.findall(r"^FAILED +(.*)", done.stdout, re.MULTILINE)
        assert done.returncode == bool(done.failed), done.stdout + done.stderr
        assert (bench.fake.survivors if not engine else [], bench.destination.exists()) == ([], False)
        return done

    return doctor


def test_a_stubborn_engine_passes_and_the_report_holds_no_secret(doctor, bench, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_of_the_worker")
    done = doctor(stubborn=True)
    assert done.failed == []
    assert "the engine's 4 processes are gone" in done.stdout
    assert "the task had 1 device(s), and other tasks can lease them" in done.stdout
    assert "had 5 MiB in use before, 1,005 with the engine, and 5 after the kill" in done.stdout
    assert bench.fake.start()["env"].get("PYTHONPATH") == os.environ.get("PYTHONPATH")
    secrets = ["hf_of_the_worker", bench.fake.start()["env"]["VLLM_API_KEY"]]
    assert [secret for secret in secrets if secret in done.stdout + done.stderr] == []


def test_an_engine_that_outlives_its_task_fails_and_is_then_ended(doctor, bench):
    children, processes, lease, memory = doctor("1s", leak="process").failed
    assert all(f"{bench.fake.start()['pid']} (" in line for line in (children, processes))
    assert "1 of them were still leased" in lease
    assert "1,005 after the kill" in memory


def test_memory_that_stays_in_use_fails_though_every_process_is_gone(doctor):
    (failure,) = doctor("4s", leak="memory").failed
    assert "that has leaked" in failure


def test_an_engine_that_does_not_start_fails_with_its_last_words(doctor):
    done = doctor(die_saying="CUDA out of memory")
    assert "The engine didn't answer" in done.failed[0]
    assert "Hint: It ran out of memory" in done.stdout


def test_a_server_that_is_running_already_is_only_asked(doctor, bench):
    with bench.fake.remote() as url:
        done = doctor(engine={"kind": "vllm", "model": "fake/model", "runtime": {"kind": "remote", "url": url}})
        assert bench.fake.survivors
    assert done.failed == []
    assert "not checked  This runtime starts nothing" in done.stdout


DAG = """
from airflow.sdk import DAG
from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Process


class Mine(VLLM):
    def launch(self, placement):
        print("Mine is starting.", flush=True)
        return super().launch(placement)


def local():
    class Local(VLLM):
        pass

    return Local


with DAG("reviews"):
    for engine in (Mine, local()):
        engine = engine(model="fake/model", revision="1", runtime=Process(command={command!r}, env={env!r}))
        BatchInferenceOperator(task_id=type(engine).__name__, engine=engine, source="in", destination="out")
"""


def test_an_engine_may_be_defined_in_a_dag_file_and_print(bench):
    dag = DAG.format(command=[sys.executable, fake_engine.__file__], env=bench.fake.env())
    (bench.folder / "dag.py").write_text(dag)
    done = bench.cli("doctor", "dag.py:Mine")
    assert (done.returncode, bench.fake.survivors) == (0, []), done.stdout + done.stderr
    assert "processes are gone" in done.stdout
    assert "Mine is starting." in done.stderr
    assert "at the top level of their files" in bench.cli("doctor", "dag.py:Local").stderr
