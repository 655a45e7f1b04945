"""`make test-gpu`: proves leases, the return of device memory, and resuming, on one real GPU and without a network.

It needs the provider in this Python, and vLLM or `transformers serve` here or in `--venv`. It needs no pytest.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes.local.hardware import Gpus
from tests.support.accelerators import build_nvml

CLI = [sys.executable, "-m", "airflow_llm_provider.cli"]
DEADLINE = time.monotonic() + 570
ROWS = 160


def require(condition, trouble):
    if not condition:
        sys.exit(f"FAILED: {trouble}")


def wait_for(condition, what):
    while not (found := condition()):
        require(time.monotonic() < DEADLINE, f"The ten minutes ran out while waiting for {what}.")
        time.sleep(0.1)
    return found


class Job:
    def __init__(self, folder, engine, rows):
        self.folder, self.prompts = folder, [f"Row {number}" for number in range(rows)]
        self.file, self.destination = folder / "job.json", folder / "out"
        folder.mkdir()
        pq.write_table(pa.table({"prompt": self.prompts}), folder / "in.parquet")
        job = {"engine": engine, "source": str(folder / "in.parquet"), "destination": str(self.destination)}
        self.file.write_text(json.dumps(job | {"sampling": {"max_tokens": 32}, "max_concurrency": 2}))

    @contextlib.contextmanager
    def running(self, command="run"):
        with (self.folder / "log").open("w") as log, (self.folder / "said").open("w") as said:
            self.task = subprocess.Popen([*CLI, command, self.file], stdout=said, stderr=log)
        with self.task:
            try:
                yield
            finally:
                self.task.kill()

    @property
    def log(self):
        return (self.folder / "log").read_text()

    def wait_until(self, condition, what):
        wait_for(lambda: condition() or self.task.poll() is not None, f"{what}. Its log is:\n{self.log}")
        require(self.task.poll() is None, f"The task ended before {what}.\n{self.log}")

    def result(self):
        wait_for(lambda: self.task.poll() is not None, "the task to end")
        said = (self.folder / "said").read_text()
        require(self.task.returncode == 0, f"The task ended with status {self.task.returncode}.\n{self.log}{said}")
        return said

    def saved_rows(self):
        status = subprocess.run([*CLI, "status", self.destination], capture_output=True, text=True).stdout
        return int(found[1]) if (found := re.search(r"Rows: (\d+) of", status)) else 0


def check_memory(folder, engine, on_cpu):
    job = Job(folder / "doctor", engine, 1)
    with job.running("doctor"):
        print(report := job.result())
    require(re.search("^ok .* other tasks can lease them", report, re.MULTILINE), "The doctor saw no lease.")
    require(on_cpu or re.search("^ok .* MiB in use before", report, re.MULTILINE), "The doctor saw no device memory.")
    return "The processes and the lease came back after SIGKILL" + ("." if on_cpu else ", and so did device memory.")


def check_leases_and_resuming(folder, engine):
    first, second = Job(folder / "first", engine, ROWS), Job(folder / "second", engine, 4)
    with first.running():
        first.wait_until(lambda: "Leased GPU" in first.log, "it had leased the GPU")
        with second.running():
            second.wait_until(lambda: "Waiting for GPUs" in second.log, "it had waited for the GPU")
            first.wait_until(lambda: "is ready" in first.log and first.saved_rows(), "it had saved a row")
            require("Starting" not in second.log, f"Two tasks had the GPU at once.\n{second.log}")
            first.task.kill()
            second.result()
    yield "A second task waited for the GPU, and got it once the first was killed."

    saved = first.saved_rows()
    require(0 < saved < ROWS, f"The first task was to be killed half-way, and had saved {saved} of {ROWS} rows.")
    with first.running():
        asked = json.loads(first.result())["new_rows"]
    rows = pq.read_table(first.destination).to_pylist()
    require(asked == ROWS - saved, f"{saved} of {ROWS} rows were saved, and the retry asked {asked}.")
    require([row["prompt"] for row in rows] == first.prompts, "The results don't hold each row once, in order.")
    require(all(row["llm_response"] for row in rows), "A row has no answer.")
    yield f"The retry kept the {saved} rows that were saved, and asked only the other {asked}."


def choose_gpu():
    try:
        devices = Gpus(os.environ).devices
    except EngineError as error:
        sys.exit(str(error))
    if not devices:
        sys.exit(
            "This needs an NVIDIA GPU, and finds none: the driver isn't loaded, or CUDA_VISIBLE_DEVICES hides them. "
            "To run the steps that need none, use `make test-gpu ON_CPU=1`."
        )
    return devices[0].uuid


def choose_engine(folder, venv, on_cpu):
    programs = venv.absolute() / "bin" if venv else Path(sys.executable).parent
    kind = next((name for name in ("vllm", "transformers") if shutil.which(name, path=programs)), None)
    if not kind:
        sys.exit(f"{programs} has neither vLLM nor `transformers serve`. Name a venv that has one, with VENV=FOLDER.")
    python = programs / "python" if venv else sys.executable
    subprocess.run([python, Path(__file__).with_name("make_model.py"), folder / "model"], check=True)
    env = {"VLLM_CPU_KVCACHE_SPACE": "1", "TORCHDYNAMO_DISABLE": "1"} if on_cpu else {}
    runtime = {"kind": "process", "venv": venv and str(programs.parent), "env": env}
    options = {"continuous_batching": False}
    if kind == "vllm":
        options = {"args": ["--enforce-eager"], "dtype": "float32" if on_cpu else "float16"}
        options |= {} if on_cpu else {"gpu_memory_utilization": 0.3}
    return {"kind": kind, "model": str(folder / "model"), "runtime": runtime, **options}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--venv", type=Path, help="the virtual environment that holds the engine")
    parser.add_argument("--on-cpu", action="store_true", help="lease a stand-in for a GPU, and skip device memory")
    arguments, started = parser.parse_args(), time.monotonic()
    with tempfile.TemporaryDirectory(prefix="test-gpu-") as name:
        folder = Path(name)
        os.environ |= {"HF_HUB_OFFLINE": "1", "AIRFLOW_LLM_JOURNAL_SECONDS": "0.2", "AIRFLOW_LLM_CACHE_DIR": name}
        if arguments.on_cpu:
            os.environ |= {"LD_LIBRARY_PATH": build_nvml(folder), "FAKE_GPUS": "a", "AIRFLOW_LLM_STATE_DIR": name}
        os.environ["CUDA_VISIBLE_DEVICES"] = "0" if arguments.on_cpu else choose_gpu()
        engine = choose_engine(folder, arguments.venv, arguments.on_cpu)
        if arguments.on_cpu:  # The engine itself must not take the stand-in for a GPU.
            engine["runtime"]["env"]["LD_LIBRARY_PATH"] = ""
        print("ok:", check_memory(folder, engine, arguments.on_cpu), flush=True)
        for passed in check_leases_and_resuming(folder, engine):
            print("ok:", passed, flush=True)
    unchecked = " Device memory was not checked, since there was no GPU." if arguments.on_cpu else ""
    print(f"Passed in {time.monotonic() - started:.0f} s.{unchecked}")


if __name__ == "__main__":
    main()
