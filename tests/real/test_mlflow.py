"""The example Dag that logs a suite to MLflow, in real Airflow and against MLflow's real server."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import urllib.request

import mlflow
import pytest

from tests.support import fake_engine
from tests.support.airflow import REPOSITORY, Airflow
from tests.support.jobs import wait_for
from tests.support.real import VENVS
from tests.support.suites import write_lines


@pytest.fixture
def tracking_uri(tmp_path, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", url := f"http://127.0.0.1:{port}")
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    command = [VENVS / "mlflow/bin/mlflow", "server", "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    command += ["--backend-store-uri", f"sqlite:///{tmp_path}/mlflow.db"]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as server:
        try:
            yield url
        finally:
            os.killpg(server.pid, signal.SIGKILL)


def listening(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(f"{url}/health", timeout=5):
        return True


def test_each_night_is_logged_even_when_a_benchmark_and_the_gate_fail(bench, tracking_uri):
    program = bench.folder / "vllm"
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {fake_engine.__file__} "$@"\n')
    program.chmod(0o755)
    airflow = Airflow(bench.folder / "airflow", {"DEMO_DATA": str(bench.folder), **bench.fake.env()})
    airflow.env["PATH"] = f"{bench.folder}{os.pathsep}{airflow.env['PATH']}"
    example = (REPOSITORY / "dags/eval_to_mlflow.py").read_text()
    airflow.write_dag("example", example.replace('-Instruct"', '-Instruct", revision="1"'))  # No Hub can be asked.
    wait_for(lambda: listening(tracking_uri), 300, "MLflow")

    nights = {"2026-03-01": ("SAY yes", "SAY yes"), "2026-03-02": ("SAY no", "REJECT")}
    for (day, prompts), status in zip(nights.items(), (0, 1), strict=True):
        for name, prompt in zip(("maths", "support"), prompts, strict=True):
            rows = [{"question": n, "prompt": f"{n} {prompt}", "answer": "yes"} for n in range(20)]
            write_lines(bench.folder / f"{name}.jsonl", rows)
        done = airflow.cli("dags", "test", "eval_to_mlflow", day)
        assert done.returncode == status, done.stdout
    assert bench.fake.starts == 2

    client = mlflow.MlflowClient(tracking_uri)
    experiment = client.get_experiment_by_name("nightly evals").experiment_id
    runs = client.search_runs([experiment], order_by=["start_time"])
    assert [(run.info.run_name[:10], run.data.tags["verdict"], run.data.metrics) for run in runs] == [
        ("2026-03-01", "passed", {"maths/exact": 1, "support/exact": 1}),
        ("2026-03-02", "regressed", {"maths/exact": 0}),
    ]
    report = mlflow.artifacts.load_text(f"{runs[1].info.artifact_uri}/report.html")
    assert "Inconclusive: support." in report
    assert "Dag <b>eval_to_mlflow</b> · task <b>suite.score</b>" in report
