"""python -m benchmarks.batch_api [--rows N] [--peer-rows N]: jobs through the fake batch API, beside the peers.

Each driver runs once for its time and memory. It is then killed at two moments, and run again with all its files.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from aiohttp import web

from benchmarks.harness import HERE, NO_TELEMETRY, OURS, VENVS, measure, our_command
from tests.support.fake_batches import FakeBatches

PEERS = {
    "Curator": ("with_curator", ("bespokelabs-curator==0.1.31",)),
    "common-ai": ("with_common_ai", ("apache-airflow-providers-common-ai[openai]==1.0.0", "apache-airflow==3.3.2")),
}
#: The call at which a driver is killed, once the service has done it and before its reply arrives.
KILLS = {"as its batch is made": ("POST", "/v1/batches"), "while it waits": ("GET", "/v1/batches/")}
POLL_SECONDS, MOST_MIB = 1, 1024


def install(script, packages):
    venv, uv = VENVS / f"peer-{script}", VENVS / "uv/bin/uv"
    subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, venv], check=True)
    subprocess.run([uv, "pip", "install", "-q", "-p", venv, *packages], check=True)
    return venv / "bin/python"


def write_source(folder, rows):
    (source := folder / f"in-{rows}").mkdir(exist_ok=True)
    with source.with_suffix(".txt").open("w") as text:
        for start in range(0, rows, 50_000):
            prompts = [f"Summarise review {n}: {'word ' * 40}" for n in range(start, min(rows, start + 50_000))]
            pq.write_table(pa.table({"prompt": prompts}), source / f"{start:09}.parquet")
            text.writelines(f"{prompt}\n" for prompt in prompts)
    return source


@contextlib.contextmanager
def prepared(driver, source):
    """Yield a new service, and the driver's command and environment."""
    with FakeBatches(seconds=2 * POLL_SECONDS).running() as service, tempfile.TemporaryDirectory() as folder:
        if driver == OURS:
            job = {"engine": service.engine(poll_seconds=POLL_SECONDS), "source": str(source)}
            command = our_command(job | {"destination": f"{folder}/out"}, folder)
        else:
            script, packages = PEERS[driver]
            python = install(script, packages)
            command = [python, HERE / f"drivers/batch_{script}.py", service.url, source, folder, str(POLL_SECONDS)]
        yield service, command, {"CURATOR_CACHE_DIR": f"{folder}/cache", "HF_DATASETS_CACHE": f"{folder}/datasets"}


def billed(service):
    """A batch that nobody has cancelled is billed, whether or not its results are fetched."""
    return service.billed.total() + sum(batch.size for batch in service.running_batches)


def billed_after_a_kill(driver, source, method, path):
    with prepared(driver, source) as (service, command, env):
        killed = threading.Event()

        def kill(when, request):
            if (when, request.method) == ("after", method) and request.path.startswith(path) and not killed.is_set():
                killed.set()
                first.kill()
                return web.Response(status=503)
            return None

        service.meddle, quiet = kill, {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env={**os.environ, **NO_TELEMETRY, **env}, **quiet) as first:
            first.wait()
        assert killed.is_set(), f"{driver} ended before it could be killed."
        assert measure(command, env), f"{driver} didn't finish after the kill."
        return billed(service)


def report(driver, source, rows, kills):
    with prepared(driver, source) as (service, command, env):
        found = measure(command, env, limit=3600)
        assert billed(service) == rows, f"{driver} was billed for {billed(service):,} of {rows:,} rows."
    said = f"{driver:<22}{rows:>10,} rows {found['wall']:7.1f} s {found['cpu']:7.1f} s of CPU {found['mib']:6.0f} MiB"
    for name, moment in kills.items():
        said += f"; killed {name}, {billed_after_a_kill(driver, source, *moment):,} billed"
    print(said, flush=True)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help="for us alone, or 0 (1,000,000)")
    parser.add_argument("--peer-rows", type=int, default=50_000, help="for all, or 0. common-ai takes 50,000 at most")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as top:
        for one in (OURS, *PEERS) if arguments.peer_rows else ():
            report(one, write_source(Path(top), arguments.peer_rows), arguments.peer_rows, KILLS)
        if arguments.rows:
            peak = report(OURS, write_source(Path(top), arguments.rows), arguments.rows, {})["mib"]
            assert peak < MOST_MIB, f"The job took {peak:.0f} MiB, and its target is under {MOST_MIB}."
