"""python -m benchmarks.runtimes [NAME ...]: the simulated engine on a real Kubernetes and behind a real sshd.

It needs root, and `make .venvs/kubernetes/.ready .venvs/slurm/.ready`. Everything stays on a private network.
"""

import argparse
import contextlib
import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.harness import HERE
from benchmarks.simulated import long_tailed, write
from tests.support.clusters.kubernetes import kubernetes
from tests.support.clusters.network import Machine, private_network
from tests.support.clusters.slurm import GpuBox, slurm
from tests.support.task import Task

POD, API, SSH = "at the pod's address", "through the API server", "through SSH"


def drive(way, rows, mean=200, replicas=1, **simulated):
    """Return the seconds from the first request on any engine to the last answer on any, and the ideal seconds."""
    site, rows = sites[way], round(rows * arguments.scale)
    with tempfile.TemporaryDirectory() as folder, contextlib.closing(Machine(reaches_pods=way == POD)) as worker:
        task = Task(folder)
        write(task.source, long_tailed(rows, mean))
        (reports := Path(folder, "reports")).mkdir()
        flags = [f"--{name.replace('_', '-')}={value}" for name, value in simulated.items()]
        command = {"command": [sys.executable, str(HERE / "simulated_engine.py"), f"--report={reports}", *flags]}
        runtime = site.runtime(folder) | ({"runtime": {"kind": "process", **command}} if way == SSH else command)
        with contextlib.closing(task):
            task.start(task.engine(runtime, {"replicas": replicas}), {"far": site.login}, worker.enter)
            task.process.wait()
            assert f"is reached {way}" in task.ends_with(0)
        found = [json.loads(path.read_text()) for path in reports.iterdir()]
    assert sum(one["rows"] for one in found) == rows
    first = min(one["first"] for one in found if one["rows"])
    return max(one["last"] for one in found) - first, found[0]["ideal"]


def busy():
    """The three run at once, which saves time and can only lower their figures. Every route is in TLS."""
    with ThreadPoolExecutor() as pool:
        runs = {way: pool.submit(drive, way, 16 * 512, slots=512, token_seconds=0.01) for way in (POD, API, SSH)}
    for way, run in runs.items():
        taken, ideal = run.result()
        yield f"ideal time / time taken, 512 slots, {way}", ideal / taken


def pod():
    """How busy an engine in a pod is, behind TLS, with the machine to itself. The target is 0.97."""
    for slots in (512, 2048):
        taken, ideal = drive(POD, 16 * slots, slots=slots, token_seconds=0.01)
        yield f"ideal time / time taken, {slots} slots, {POD}", ideal / taken


def pods():
    """Each pod has the same amount of work in both runs."""
    one, four = (drive(POD, 6400 * count, 50, count, slots=32, token_seconds=0.004)[0] for count in (1, 4))
    yield "four pods' rate / one pod's", 4 * one / four


def ceiling():
    """An instant engine shows what the route itself can carry."""
    for way in (POD, API):
        yield f"rows a second, {way}", round(8000 * arguments.scale) / drive(way, 8000, slots=512)[0]


BENCHMARKS = {work.__name__: work for work in (busy, pod, pods, ceiling)}
parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("names", nargs="*", help=f"any of: {', '.join(BENCHMARKS)}; by default all")
parser.add_argument("--scale", type=float, default=1, help="the share of the rows to use, for a quick trial")
arguments = parser.parse_args()
if unknown := set(arguments.names) - BENCHMARKS.keys():
    parser.error(f"there is no benchmark {unknown.pop()}")
with private_network(), slurm() as login_node, kubernetes() as cluster:
    sites = {POD: cluster, API: cluster, SSH: GpuBox(login_node)}
    for name in arguments.names or BENCHMARKS:
        for measured, value in BENCHMARKS[name]():
            print(f"{measured:<64}{value:10.3f}", flush=True)
