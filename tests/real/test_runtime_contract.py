"""What every runtime that starts an engine promises: however a task ends, nothing of its engine is left.

The runtimes go through each case side by side, so that their waits overlap. Docker's own cases are in `test_docker.py`.
"""

import contextlib
import hashlib
import os
import shlex
import signal
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.runtimes import RUNTIMES, Deployment
from tests.support.clusters.kubernetes import kubernetes
from tests.support.clusters.network import NODE, Machine, private_network, shell
from tests.support.clusters.slurm import GpuBox, slurm
from tests.support.fake_engine import answer_to
from tests.support.jobs import alive, wait_for
from tests.support.task import as_logins

FAR = ("kubernetes", "ssh", "slurm")
ALL = ("process", *FAR)


class Worker:
    """The site of the Process runtime."""

    login = None

    def runtime(self, folder, **options):
        return {"kind": "process"}

    def places(self):
        return ""


@pytest.fixture(scope="module")
def sites():
    with private_network(), slurm() as cluster, kubernetes() as k8s:
        yield {"process": Worker(), "kubernetes": k8s, "ssh": GpuBox(cluster), "slurm": cluster}


@pytest.fixture
def start(sites, new_task):
    """Start a task whose engine has children that ignore SIGTERM and leave its session."""

    def start(kind, rows=("WAIT",), runtime=(), enter=(), env=(), job=(), **behaviour):
        task, site = new_task(kind), sites[kind]
        task.site, task.prompts = site, task.write(list(rows))
        engine = task.engine(site.runtime(task.folder) | dict(runtime), env=env, stubborn=True, **behaviour)
        state = {"AIRFLOW_LLM_STATE_DIR": str(task.folder / "state")}
        return task.start(engine, {"far": site.login} if site.login else {}, enter, state, **dict(job))

    return start


def side_by_side(case, items):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(case, items))


def is_gone(task):
    places = task.site.places()
    return not task.engines and not any(name in places for name in task.places)


def guardians(task):
    return psutil.Process(task.process.pid).children()


def test_every_runtime_that_starts_an_engine_is_here():
    assert RUNTIMES.keys() - {"docker", "remote", "batch"} == {*ALL}


def test_a_job_moves_from_runtime_to_runtime_and_each_success_leaves_nothing(sites, new_task):
    task, prompts = new_task(), []
    for kind, site in sites.items():
        prompts += task.write(20, f"{len(prompts)}.parquet")
        logins = as_logins({"far": site.login} if site.login else {})
        summary = task.run(logins, engine=task.engine(site.runtime(task.folder), stubborn=True), overwrite="inputs")
        assert summary["new_rows"] == 20, kind
        assert not task.engines, kind
    task.assert_answered(prompts)
    wait_for(lambda: not (sites["kubernetes"].places() or sites["slurm"].places()), 10)


ASK = """
import socket, ssl, sys
anyone = ssl._create_unverified_context()
for port in sys.argv[2:]:
    for wrap in (lambda connection: connection, anyone.wrap_socket):
        try:
            with wrap(socket.create_connection((sys.argv[1], int(port)), 5)) as connection:
                connection.sendall(b"GET /v1/models HTTP/1.0\\r\\n\\r\\n")
                print("answered" if connection.recv(100) else "closed")
        except OSError as error:
            print("absent" if isinstance(error, ConnectionRefusedError) else "closed")
"""


def test_the_network_sees_no_prompt_answer_or_key_and_another_machine_gets_no_answer(sites, start):
    def case(kind):
        direct, login_node = ({"ssh_conn_id": None}, sites[kind].enter) if kind == "slurm" else ({}, [])
        rows, token = [f"WAIT confidential {number}" for number in range(20)], "hf_of_the_runtime"
        with worker[kind].capture() as packets:
            task = start(kind, rows, direct, [*worker[kind].enter, *login_node], {"HF_TOKEN": token})
            task.wait_for(lambda: len(task.fake.requests) == len(rows))
            address = sites[kind].get("pods")[-1]["status"]["podIP"] if kind == "kubernetes" else NODE
            (engine,) = filter(listening, task.engines)
            ports = [*listening(engine), *listening(engine.parent().parent())]
            heard = shell(shlex.join([sys.executable, "-c", ASK, address, *map(str, ports)]), worker[kind].enter)
            shell("bash -c 'echo a canary > /dev/udp/192.0.2.1/9'", worker[kind].enter)
            task.go()
            assert {"kubernetes": "at the pod's address", "slurm": "directly", "ssh": "SSH"}[kind] in task.ends_with(0)
        task.assert_answered(rows)
        assert heard.split() == ["absent"] * 2 + ["absent" if kind == "ssh" else "closed"] * 2
        assert b"a canary" in packets
        secrets = ["confidential", answer_to(rows[0]), token, task.fake.start()["env"]["VLLM_API_KEY"]]
        assert [secret for secret in secrets if secret.encode() in packets] == []

    def listening(process):
        """psutil would read the table of our own network namespace."""
        tables = "".join(path.read_text() for path in Path(f"/proc/{process.pid}/net").glob("tcp*"))
        held = str([*map(os.readlink, Path(f"/proc/{process.pid}/fd").iterdir())])
        rows = map(str.split, tables.splitlines())
        return [int(row[1][-4:], 16) for row in rows if row[3] == "0A" and f"[{row[9]}]" in held]

    with contextlib.ExitStack() as machines:
        worker = {kind: machines.enter_context(contextlib.closing(Machine())) for kind in FAR}
        side_by_side(case, FAR)


def test_an_engine_that_listens_to_other_machines_is_stopped_before_it_is_asked(sites, new_task):
    def case(kind):
        task, site = new_task(kind), sites[kind]
        engine = task.engine(site.runtime(task.folder))
        installed = engine["runtime"].get("runtime", engine["runtime"])
        installed["command"] = ["sh", "-c", 'exec "$@" --host 0.0.0.0', "sh", *installed["command"]]
        error = task.refusal(engine, {"far": site.login} if site.login else {})
        assert "listens to other machines too. Run it with runtime=Docker()" in error
        assert (task.fake.requests, task.engines) == ([], [])

    side_by_side(case, ALL)


def test_a_models_files_are_hashed_where_the_engine_will_see_them(sites, new_task):
    def case(kind):
        task, site = new_task(kind), sites[kind]
        (model := task.folder / "model").mkdir()
        (model / "weights").write_text(kind)
        engine = parse_engine(task.engine(site.runtime(task.folder), {"tensor_parallel": 64}))
        hashes = engine.runtime.hash_files(Deployment(engine, as_logins({"far": site.login})), [str(model), "/absent"])
        assert hashes == {str(model): {"weights": hashlib.sha256(kind.encode()).hexdigest()}, "/absent": None}

    side_by_side(case, FAR)
    wait_for(lambda: not sites["kubernetes"].places(), 10)


def test_an_error_leaves_nothing(sites, new_task, caplog):
    def case(kind):
        task, site = new_task(kind), sites[kind]
        engine = task.engine(site.runtime(task.folder), stubborn=True, die_saying="CUDA out of memory")
        error = task.refusal(engine, {"far": site.login} if site.login else {})
        assert "exited with status 1" in error
        assert "Hint: It ran out of memory" in error
        wait_for(lambda: not (task.engines or any(name[-12:] in caplog.text for name in site.places().split())), 10)

    caplog.set_level("INFO")
    side_by_side(case, ALL)


@pytest.mark.parametrize(
    ("signum", "status", "loading"),
    [(signal.SIGALRM, 1, False), (signal.SIGTERM, 143, True), (signal.SIGKILL, -9, False)],
    ids=["timeout while serving", "SIGTERM while loading", "SIGKILL while serving"],
)
def test_a_task_that_dies_leaves_nothing(start, signum, status, loading):
    tasks = [start(kind, load_seconds=600 * loading) for kind in ALL]
    for task in tasks:
        task.wait_for("fake engine is loading" if loading else lambda task=task: task.fake.requests)
        assert len(task.engines) >= 3

    def case(task):
        ours = guardians(task)
        os.killpg(task.process.pid, signum)
        wait_for(lambda: is_gone(task), 10, f"the end of {task.folder.name}")
        assert "Traceback" not in task.ends_with(status)
        wait_for(lambda: not any(alive(guardian.pid) for guardian in ours), 10)
        assert (task.fake.starts, task.succeeded) == (1, False)

    side_by_side(case, tasks)


def test_sigkill_while_pending_leaves_nothing(start, tmp_path):
    one_gpu = {"AIRFLOW_LLM_STATE_DIR": str(tmp_path / "state"), "FAKE_GPUS": "a"}
    holder = start("ssh", env=one_gpu)
    waits = {
        start("kubernetes", runtime={"node_selector": {"gpu": "none"}}): "didn't match Pod's node affinity/selector",
        start("slurm", runtime={"options": ["--begin=now+1hour"]}): "for the reason BeginTime",
    }
    holder.wait_for("is ready")
    waits[start("ssh", env=one_gpu)] = "Waiting for GPUs"
    for task, reason in waits.items():
        task.wait_for(reason)
    for task in waits:
        assert not is_gone(task)
        task.process.kill()
    wait_for(lambda: all(map(is_gone, waits)), 10)
    holder.go()
    holder.ends_with(0)
    assert [task.fake.starts for task in (holder, *waits)] == [1, 0, 0, 0]


def test_the_far_side_outlasts_a_cut_of_30_seconds_and_ends_itself_when_abandoned(start):
    rows, short = [f"WAIT {number}" for number in range(50)], {"orphan_timeout": 12}
    with contextlib.closing(Machine(reaches_pods=False)) as flaky, contextlib.closing(Machine()) as lost:
        strict = {"max_restarts": 0, "max_attempts": 1}
        briefly = [start(kind, rows, enter=flaky.enter, job=strict) for kind in FAR]
        for task in briefly:
            task.wait_for(lambda task=task: len(task.fake.requests) == len(rows))
        flaky.cut()
        cut_at = time.monotonic()
        for task in briefly:  # These answers are made while nobody can hear them.
            task.go()

        for_good = [start(kind, runtime=short, enter=lost.enter) for kind in FAR]
        killed = [start(kind, runtime=short) for kind in FAR]
        time.sleep(30 - (time.monotonic() - cut_at))
        flaky.mend()
        for task in (*for_good, *killed):
            task.wait_for(lambda task=task: task.fake.requests)
        lost.cut()
        for task in killed:
            for process in (*guardians(task), task.process):
                process.kill()
        assert all(task.engines for task in (*for_good, *killed))
        wait_for(lambda: not any(task.engines for task in (*for_good, *killed)), 12 + 10)

        for task in briefly:
            assert "and nothing was lost" in task.ends_with(0)
            task.assert_answered(rows)
            assert (task.fake.starts, len(task.fake.requests)) == (1, len(rows))
        wait_for(lambda: all(map(is_gone, (*briefly, *for_good, *killed))), 30)

        # A worker that comes back finds its engine gone, and starts another.
        lost.mend()
        for task in for_good:
            task.go()
        for task in for_good:
            assert "was out of reach for orphan_timeout, 12 s" in task.ends_with(0)
            task.assert_answered(["WAIT"])
