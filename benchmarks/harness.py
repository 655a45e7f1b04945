"""Runs one driver, in a process and a venv of its own, against one simulated engine."""

import contextlib
import json
import math
import os
import re
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).parent
VENVS = HERE.parent / ".venvs"
OURS, FLOOR = "airflow-llm-provider", "bare aiohttp loop"
#: Other commits of this project that are measured beside it, each with the folder that holds its source.
COMMITS = {}
#: A peer that takes longer gets NaN.
PEER_SECONDS = 150
OPENAI_SDK = "openai==3.76.1"
#: Each peer's script, and what its venv holds. The floor shares ours.
PEERS = {
    FLOOR: ("aiohttp_loop", ()),
    # Daft's openai extra pins an older SDK, whose connection pool stalls with thousands of requests waiting.
    "Daft": ("with_daft", ("daft==0.7.26", OPENAI_SDK, "numpy", "pillow")),
    "datatrove": ("with_datatrove", ("datatrove[io]==0.10.1", "aiofiles", "aiosqlite", "httpx")),
    "Curator": ("with_curator", ("bespokelabs-curator==0.1.31",)),
    "OpenAI SDK loop": ("openai_loop", (OPENAI_SDK, "pyarrow")),
}
NO_TELEMETRY = {
    "DO_NOT_TRACK": "1",
    "DAFT_ANALYTICS_ENABLED": "0",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "TELEMETRY_ENABLED": "false",
    "HF_DATASETS_OFFLINE": "1",
    "SCARF_NO_ANALYTICS": "true",
    "VLLM_NO_USAGE_STATS": "1",
}


def python_for(peer):
    script, packages = PEERS[peer]
    if not packages:
        return sys.executable
    venv, uv = VENVS / f"peer-{script}", VENVS / "uv/bin/uv"
    if not (venv / ".ready").exists():
        subprocess.run([uv, "venv", "-q", "--allow-existing", "--python", sys.executable, venv], check=True)
        subprocess.run([uv, "pip", "install", "-q", "--compile-bytecode", "-p", venv, *packages], check=True)
        (venv / ".ready").touch()
    return venv / "bin/python"


@contextlib.contextmanager
def simulated(**options):
    """Yields its URL."""
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    with subprocess.Popen([sys.executable, HERE / "simulated_engine.py", *flags], stdout=subprocess.PIPE) as engine:
        try:
            yield f"http://127.0.0.1:{int(engine.stdout.readline())}"
        finally:
            engine.kill()


def stats(url):
    with urllib.request.urlopen(f"{url}/stats") as reply:
        return json.load(reply)


def job_for(url, source, destination, **arguments):
    engine = {"kind": "vllm", "model": "simulated", "revision": "1", "runtime": {"kind": "remote", "url": url}}
    return {"engine": engine, "source": str(source), "destination": str(destination), **arguments}


def add_commit(commit):
    (folder := VENVS / f"commit-{commit}").mkdir(exist_ok=True)
    archive = subprocess.check_output(["git", "archive", commit, "src"], cwd=HERE.parent)
    subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
    subprocess.run([sys.executable, "-m", "compileall", "-q", folder], check=True)
    COMMITS[commit] = folder / "src"


def source_of(driver):
    """The variables with which a process of ours runs another commit's source."""
    return {"PYTHONPATH": str(COMMITS[driver])} if driver in COMMITS else {}


def our_command(job, folder):
    (path := Path(folder) / "job.json").write_text(json.dumps(job))
    return [Path(sys.executable).with_name("airflow-llm"), "run", path]


def measure(command, env=(), limit=1800):
    """A process's wall time, CPU time and peak memory, or None if it passes the limit."""
    with tempfile.TemporaryFile("w+") as log:
        started = time.monotonic()
        process = subprocess.Popen(command, stdout=log, stderr=log, env={**os.environ, **NO_TELEMETRY, **dict(env)})
        peak = 0
        while not (ended := os.wait4(process.pid, os.WNOHANG))[0]:
            # ru_maxrss would start from this process's own peak.
            found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
            peak = int(found[1]) if found else peak
            time.sleep(0.05)
            if time.monotonic() - started > limit:
                process.kill()
                process.wait()
                return None
        _, status, usage = ended
        process.returncode = os.waitstatus_to_exitcode(status)
        log.seek(0)
        assert not status, log.read()[-3000:]
    return {"wall": time.monotonic() - started, "cpu": usage.ru_utime + usage.ru_stime, "mib": peak / 1024}


def peer_command(peer, url, source, destination, slots):
    """The two loops and Curator have no default, so they are told the best concurrency: a quarter above the slots."""
    return [python_for(peer), HERE / "drivers" / f"{PEERS[peer][0]}.py", url, source, destination, str(slots * 5 // 4)]


def drive(driver, source, rows, job=(), env=(), limit=None, **engine):
    """``rows`` is the number of requests that the engine must get, and ``job`` has further arguments for us."""
    with simulated(**engine) as url, tempfile.TemporaryDirectory() as folder:
        if driver == OURS or driver in COMMITS:
            command = our_command(job_for(url, source, f"{folder}/out", **dict(job)), folder)
        else:
            command = peer_command(driver, url, source, folder, engine["slots"])
        env = {"CURATOR_CACHE_DIR": f"{folder}/cache", "HF_DATASETS_CACHE": f"{folder}/datasets", **dict(env)}
        env |= source_of(driver)
        if not (found := measure(command, env, limit or (PEER_SECONDS if driver in PEERS else 1800))):
            return defaultdict(lambda: math.nan)
        found |= stats(url)
    assert found["rows"] == rows, f"{driver} had {found['rows']} of {rows} rows answered."
    return found | {"busy": found["last"] - found["first"]}
