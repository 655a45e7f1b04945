"""Jobs on the fake engine, and ways to look at what they did."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import run
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.support import fake_engine
from tests.support.fake_engine import answer_to

MODEL = "fake/model"
CLI = str(Path(sys.executable).with_name("airflow-llm"))


def wait_for(condition, seconds=120, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"Waited {seconds} s for {what}."
        time.sleep(0.05)
    return found


def alive(pid):
    """A zombie with threads is still being torn down, and may hold its port."""
    try:
        process = psutil.Process(pid)
        return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
    except psutil.NoSuchProcess:
        return False


class Fake:
    """What the fake engines of one test have done."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)

    def env(self, **behaviour):
        return {"FAKE_ENGINE": json.dumps({"folder": str(self.folder), **behaviour})}

    def engine(self, options=(), **behaviour):
        """As a job file gives it."""
        runtime = {"kind": "process", "command": [sys.executable, fake_engine.__file__], "env": self.env(**behaviour)}
        return {"kind": "vllm", "model": MODEL, "runtime": runtime, **dict(options)}

    @contextlib.contextmanager
    def remote(self, key="", port=None, **behaviour):
        """A server that is running already. Yields its URL."""
        if port is None:
            with socket.create_server(("127.0.0.1", 0)) as free:
                port = free.getsockname()[1]
        command = [sys.executable, fake_engine.__file__, "--port", str(port), "--served-model-name", MODEL]
        with subprocess.Popen(command, env={**os.environ, **self.env(**behaviour), "VLLM_API_KEY": key}) as server:
            try:
                wait_for(lambda: psutil.Process(server.pid).net_connections("tcp"), what="the server to listen")
                yield f"http://127.0.0.1:{port}"
            finally:
                server.kill()

    def lines(self, name):
        path = self.folder / name
        return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []

    def start(self, number=0):
        return json.loads((self.folder / f"start-{number}").read_text())

    @property
    def starts(self):
        return len(list(self.folder.glob("start-*")))

    @property
    def requests(self):
        return self.lines("requests")

    @property
    def prompts(self):
        return [request["prompt"] for request in self.requests]

    @property
    def survivors(self):
        return [pid for pid in self.lines("pids") if alive(pid)]

    def forget(self):
        (self.folder / "requests").unlink(missing_ok=True)

    def assert_gone(self):
        wait_for(lambda: not self.survivors, 10, "every process of the engine to end")


class Bench:
    """A source, a destination and a fake engine."""

    def __init__(self, folder):
        self.folder = Path(folder)
        self.source, self.destination = self.folder / "in", self.folder / "out"
        self.fake = Fake(self.folder / "fake")

    def write(self, rows, name="a.parquet", **options):
        """Rows are a table, a mapping of columns, a list of prompts, or how many prompts to make up."""
        if isinstance(rows, int):
            rows = [f"{name} row {number}" for number in range(rows)]
        table = pa.table({"prompt": pa.array(rows, pa.string())} if isinstance(rows, list) else rows)
        (self.source / name).parent.mkdir(parents=True, exist_ok=True)
        pq.write_table(table, self.source / name, **options)
        return rows

    def job(self, **arguments):
        return {
            "engine": self.fake.engine(),
            "source": str(self.source),
            "destination": str(self.destination),
            **arguments,
        }

    def run(self, logins=(), **arguments):
        summaries = run_until_stopped(run(parse_jobs(self.job(**arguments)), dict(logins)), Stop())
        return summaries if "jobs" in arguments else summaries[0]

    def job_file(self, **arguments):
        path = self.folder / "job.json"
        path.write_text(json.dumps(self.job(**arguments)))
        return str(path)

    def cli(self, *words):
        return subprocess.run([CLI, *map(str, words)], capture_output=True, text=True, cwd=self.folder)

    @contextlib.contextmanager
    def running(self, **arguments):
        """`airflow-llm run` in the background, with its output in `self.log`."""
        with (self.folder / "log").open("w") as log:
            command = [CLI, "run", self.job_file(**arguments)]
            with subprocess.Popen(command, stdout=log, stderr=log, start_new_session=True) as task:
                try:
                    yield task
                finally:
                    task.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def rows(self):
        return pq.read_table(self.destination).to_pylist()

    @property
    def errors(self):
        return {number: row["llm_error"]["kind"] for number, row in enumerate(self.rows) if row["llm_error"]}

    @property
    def manifest(self):
        return json.loads((self.destination / "_manifest.json").read_text())

    @property
    def succeeded(self):
        return (self.destination / "_SUCCESS").exists()

    def assert_answered(self, prompts, but=()):
        """Every row once, in order, beside its own answer."""
        assert self.succeeded
        expected = [(prompt, None if number in but else answer_to(prompt)) for number, prompt in enumerate(prompts)]
        assert [(row["prompt"], row["llm_response"]) for row in self.rows] == expected
