"""A task in a process of its own, with Connections but without Airflow, and ways to see what it has left behind."""

import contextlib
import json
import logging
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import psutil

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import run
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Login
from tests.support import fake_engine
from tests.support.jobs import MODEL, Bench, alive, wait_for


def as_logins(logins):
    return {conn_id: Login(conn_id=conn_id, **login) for conn_id, login in logins.items()}


class Task(Bench):
    """A job on the fake engine, in whatever runtime."""

    process = None

    def engine(self, runtime, options=(), env=(), **behaviour):
        own = {"AIRFLOW_LLM_STATE_DIR": str(self.folder / "state"), "AIRFLOW_LLM_CACHE_DIR": str(self.folder / "cache")}
        env = {**own, **self.fake.env(**behaviour), **dict(env)}
        installed = {"command": [sys.executable, fake_engine.__file__], "env": env}
        if "runtime" in runtime:
            installed = {"runtime": installed | runtime["runtime"]}
            runtime = {name: value for name, value in runtime.items() if name != "runtime"}
        # A path would be hashed in a place of its own first.
        return {"kind": "vllm", "model": MODEL, "revision": "1", "runtime": installed | runtime, **dict(options)}

    def refusal(self, engine, logins):
        """Run in this process, which spares the imports, and return the error."""
        self.write(1)
        try:
            self.run(as_logins(logins), engine=engine)
        except ProviderError as error:
            return str(error)
        raise AssertionError("It succeeded.")

    def start(self, engine, logins, enter=(), env=(), **arguments):
        """`logins` are Connections by their ids, and `enter` the words that run a command on the worker."""
        given = json.dumps([self.job(engine=engine, **arguments), logins])
        env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_OFFLINE": "1", **dict(env)}
        with (self.folder / "log").open("w") as log:
            command = [*enter, sys.executable, "-m", __name__]
            self.process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=log, stderr=log, env=env, start_new_session=True, text=True
            )
        with self.process.stdin:
            self.process.stdin.write(given)
        return self

    def wait_for(self, condition, seconds=150):
        """Wait for a function to be true, or for a text in the log."""

        def met():
            ended = self.process.poll() is not None
            found = condition in self.log if isinstance(condition, str) else condition()
            assert found or not ended
            return found

        try:
            return wait_for(met, seconds, condition)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log[-6000:]}") from None

    def ends_with(self, status):
        self.wait_for(lambda: self.process.poll() is not None)
        assert self.process.returncode == status, self.log[-6000:]
        return self.log

    def go(self):
        """Let the rows that hold WAIT be answered."""
        (self.fake.folder / "go").touch()

    @property
    def summary(self):
        return json.loads(self.log.splitlines()[-1])

    @property
    def places(self):
        return list(dict.fromkeys(re.findall(r"airflow-llm-[0-9a-f]{12}", self.log)))

    @property
    def engines(self):
        """The engines' living processes. Their own ids would be those of another namespace."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if f'{self.fake.folder}"' in process.environ().get("FAKE_ENGINE", "") and alive(process.pid):
                    found.append(process)
        return found

    def close(self):
        if self.process and self.process.poll() is None:
            os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Timeout(BaseException):
    """Airflow's execution_timeout is such an exception, raised by a handler of SIGALRM."""


def time_out(*_):
    raise Timeout


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(levelname)s %(message)s")
    signal.signal(signal.SIGALRM, time_out)
    job, logins = json.load(sys.stdin)
    try:
        print(json.dumps(run_until_stopped(run(parse_jobs(job), as_logins(logins)), Stop())[0]))
    except ProviderError as error:
        print(f"{type(error).__name__}: {error}")
        sys.exit(error.exit_status)
    except Timeout:
        sys.exit("Timed out.")
