"""A replica of two nodes, on real Kubernetes, Slurm and sshd, lives and dies as one. The doctor runs on them too.

The runtimes go through each case side by side, so that their waits overlap.
"""

import contextlib
import json
import os
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub
import psutil
import pytest

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.journal import decode_answers, read_journal
from airflow_llm_provider.storage import Storage
from tests.support.accelerators import build_nvidia_smi
from tests.support.clusters.kubernetes import kubernetes
from tests.support.clusters.network import NODE, PODS, Machine, private_network, shell
from tests.support.clusters.slurm import SECOND_NODE, GpuBox, slurm
from tests.support.jobs import CLI, alive, wait_for
from tests.support.real import CHAT_MODEL, VENVS

FAR = ("kubernetes", "ssh", "slurm")
FOR_TWO = {
    "kubernetes": {},
    "ssh": {"ssh_conn_id": ["far", "second"], "trusted_network": True},
    "slurm": {"partition": "pair", "trusted_network": True},
}
ROWS = [f"WAIT {number}" for number in range(20)]


@pytest.fixture(scope="module")
def model():
    return huggingface_hub.snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])


@pytest.fixture(scope="module")
def sites(model):
    with private_network(), slurm() as cluster, kubernetes() as k8s:
        yield {"kubernetes": k8s, "ssh": GpuBox(cluster), "slurm": cluster}


def logins_of(sites, kind):
    return {"far": sites[kind].login, "second": sites["slurm"].second_login}


@pytest.fixture
def start(sites, new_task):
    def start(kind, rows=ROWS, runtime=(), options=(), enter=(), env=(), job=(), login=None, **behaviour):
        task, site = new_task(kind), sites[kind]
        task.site, task.prompts = site, task.write(list(rows))
        runtime = site.runtime(task.folder) | FOR_TWO[kind] | dict(runtime)
        engine = task.engine(runtime, {"nodes": 2, **dict(options)}, env, **behaviour)
        return task.start(engine, logins_of(sites, kind) | ({"far": login} if login else {}), enter, **dict(job))

    return start


def side_by_side(case, items=FAR):
    with ThreadPoolExecutor(len(items)) as pool:
        return list(pool.map(case, items))


def nodes_of(task):
    """The main process of each node's engine, by its rank."""
    found = {}
    for process in task.engines:
        with contextlib.suppress(psutil.Error, ValueError):
            words = process.cmdline()
            found[int(words[words.index("--node-rank") + 1])] = process
    return found


def serving(task, times):
    task.wait_for(lambda: task.log.count("is ready after") == times and task.fake.requests)
    return nodes_of(task)


def wait_until_gone(task, seconds=10):
    def is_gone():
        places = task.site.places()
        return not task.engines and not any(name in places for name in task.places)

    wait_for(is_gone, seconds, f"the end of {task.folder.name}")


def test_whichever_node_dies_hangs_or_is_taken_away_both_are_replaced_and_no_row_is_lost(start):
    def case(kind):
        task = start(kind, job={"max_restarts": 2})
        faults = {
            r"Its node 2 of 2, on \S+, was killed by SIGKILL": lambda nodes: nodes[1].kill(),
            r"Its node 1 of 2, on \S+, was killed by SIGKILL": lambda nodes: nodes[0].kill(),
            # An engine's parent is its guardian, whose parent is the agent.
            r"lost its place: .* \(node 2 of 2, on \S+\)": lambda nodes: nodes[1].parent().parent().terminate(),
        }
        for times, (said, fault) in enumerate(faults.items(), 1):
            fault(nodes := serving(task, times))
            task.wait_for(lambda said=said: re.search(said, task.log))
            wait_for(lambda nodes=nodes: not any(alive(node.pid) for node in nodes.values()), 10)
        nodes = serving(task, 4)
        assert len({os.readlink(f"/proc/{node.pid}/ns/net") for node in nodes.values()}) == 2
        task.go()
        task.ends_with(0)
        task.assert_answered(ROWS)
        assert (task.fake.starts, len(task.places)) == (8, 2)
        wait_until_gone(task)

        task = start(kind, ["SLOW=2"], job={"stall_timeout": 3})
        serving(task, 1)[1].suspend()
        assert re.search(r"made no progress.*Its node 2 of 2, on \S+, had a process that was frozen", task.ends_with(0))
        task.assert_answered(task.prompts)
        wait_until_gone(task)

    side_by_side(case)


def test_an_agent_that_is_killed_is_named_and_takes_its_group_along(start):
    def case(kind):
        task = start(kind)
        nodes = serving(task, 1)
        nodes[1].parent().parent().kill()
        wait_for(lambda: not any(alive(node.pid) for node in nodes.values()), 15)
        serving(task, 2)
        task.go()
        assert re.search(r"lost its place: .* \(node 2 of 2, on \S+\)", task.ends_with(0))
        task.assert_answered(ROWS)
        wait_until_gone(task)

    side_by_side(case)


def test_two_groups_go_within_seconds_of_a_killed_task_and_within_orphan_timeout_of_a_lost_worker(start):
    def case(kind):
        killed = start(kind, options={"replicas": 2}, stubborn=True)
        serving(killed, 2)
        assert len(killed.engines) >= 12
        os.killpg(killed.process.pid, signal.SIGKILL)
        wait_until_gone(killed)

        lost = start(kind, runtime={"orphan_timeout": 6})
        serving(lost, 1)
        for process in (*psutil.Process(lost.process.pid).children(), lost.process):
            process.kill()
        assert len(nodes_of(lost)) == 2
        wait_for(lambda: not lost.engines, 6 + 10)
        return lost

    for task in side_by_side(case):
        wait_until_gone(task, 30)


def test_with_room_for_one_node_nothing_starts_and_nothing_is_kept(start, sites, new_task, tmp_path):
    def on_kubernetes():
        task = start("kubernetes", runtime={"orphan_timeout": 5, "pending_timeout": 20}, options={"tensor_parallel": 9})
        task.wait_for("asks again in")
        first = task.places[0]
        wait_for(lambda: first not in task.site.places(), 10)
        assert "there was room for only 1 of its 2 nodes: no node fits its pod yet" in task.log
        assert "got no place within pending_timeout, 20 s" in task.ends_with(1)
        return task

    def on_slurm():
        submit = "sbatch --parsable --output=/dev/null -p pair -w node-2 --gres=gpu:8 --wrap 'sleep 600'"
        theirs = sites["slurm"].run(submit).strip()
        task = start("slurm", runtime={"pending_timeout": 5})
        assert "its job is pending in pair" in task.ends_with(1)
        sites["slurm"].run(f"scancel {theirs}")
        return task

    def through_ssh():
        def alone(host):
            task = new_task()
            task.write(["WAIT"])
            engine = task.engine(sites["ssh"].runtime(task.folder, ssh_conn_id=host), {"tensor_parallel": 2}, shared)
            task.start(engine, logins_of(sites, "ssh")).wait_for("is ready")
            return task

        shared = {"AIRFLOW_LLM_STATE_DIR": str(tmp_path / "state")}
        holder = alone("second")
        task = start("ssh", options={"tensor_parallel": 2}, env=shared)
        task.wait_for(f"Giving the other nodes' devices back until there are some on {SECOND_NODE}")
        other = alone("far")
        assert task.fake.starts == 0
        for each in (holder, other, task):
            each.go()
            each.ends_with(0)
        task.assert_answered(ROWS)
        return task

    tasks = side_by_side(lambda case: case(), [on_kubernetes, on_slurm, through_ssh])
    assert [task.fake.starts for task in tasks] == [0, 0, 2]
    side_by_side(wait_until_gone, tasks)


def test_on_kubernetes_the_ports_are_closed_or_the_job_is_refused(start, sites):
    """This cluster enforces no NetworkPolicy. Rules for routing stand in for a network plug-in that does."""
    cluster = sites["kubernetes"]
    forbidden = start("kubernetes", login=cluster.new_namespace("open", without="networkpolicies"))
    with contextlib.closing(Machine()) as worker:
        refused = start("kubernetes", enter=worker.enter)
        assert "can connect to any port of the engine's pod on node-1" in refused.ends_with(2)
        assert "may not create networkpolicies" in forbidden.ends_with(2)
        assert (refused.fake.starts, forbidden.places) == (0, [])

        rule = f"iif lan to {PODS} ipproto tcp dport 20000-65534 prohibit"
        shell(f"ip rule add {rule}")
        try:
            task = start("kubernetes", enter=worker.enter)
            serving(task, 1)
            (policy,) = [one for one in cluster.get("networkpolicies") if one["metadata"]["name"] in task.places]
            selector = "{}={}".format(*next(iter(policy["spec"]["podSelector"]["matchLabels"].items())))
            assert len(cluster.kubectl("get", "pods", "-n", "llm", "-l", selector, "-o", "name").split()) == 2
            assert policy["spec"]["ingress"] == [
                {"from": [{"podSelector": policy["spec"]["podSelector"]}]},
                {"ports": [{"port": 19_999, "protocol": "TCP"}]},
            ]
            task.go()
            assert "can't test whether" not in task.ends_with(0)
        finally:
            shell(f"ip rule del {rule}")
    assert task.summary["accelerator_hours"] > 0
    side_by_side(wait_until_gone, [refused, task])


def test_the_doctor_passes_on_each_runtime_and_finds_what_leaks(sites, new_task):
    def case(kind, leak=None, nodes=2):
        task = new_task(kind)
        programs = build_nvidia_smi(task.folder)
        runtime = sites[kind].runtime(task.folder) | (FOR_TWO[kind] if nodes > 1 else {})
        env = {"PATH": f"{programs}:{os.environ['PATH']}", "HF_TOKEN": "hf_of_the_runtime"}
        engine = task.engine(runtime, {"nodes": nodes}, env, leak=leak)
        env = {f"AIRFLOW_CONN_{name.upper()}": json.dumps(login) for name, login in logins_of(sites, kind).items()}
        command = [CLI, "doctor", task.job_file(engine=engine), "--within", "15s"]
        done = subprocess.run(command, env={**os.environ, **env}, capture_output=True, text=True)
        assert done.returncode == bool(leak), done.stdout + done.stderr
        assert "hf_of_the_runtime" not in done.stdout + done.stderr
        assert not task.engines
        places = sites[kind].places()
        assert [name for name in re.findall(r"airflow-llm-[0-9a-f]{12}", done.stderr) if name in places] == []
        return done.stdout

    on_kubernetes, through_ssh, on_slurm, leaked = side_by_side(
        lambda given: case(*given), [*zip(FAR), ("ssh", "process", 1)]
    )
    assert re.search(r"ok .* the Job airflow-llm-\w+ was gone", on_kubernetes)
    assert re.findall(r"ok +On (\S+), the engine's \d+ processes are gone", on_slurm) == ["node-1", "node-2"]
    assert re.findall(r"ok +On (\S+), the task had 1 device", through_ssh) == [NODE, SECOND_NODE]
    assert re.search(r"ok +On node-1, GPU 0 .* after the kill", on_kubernetes)
    assert re.search(rf"FAILED +On {NODE}, processes of the engine were still running", leaked)


def test_real_vllm_answers_from_two_nodes_and_each_is_killed_in_turn_and_then_the_task(sites, new_task, model):
    task = new_task()
    task.site = sites["ssh"]
    countries = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
    env = {"TORCHDYNAMO_DISABLE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "FAKE_GPUS": ""}
    env |= {"HF_HUB_OFFLINE": "1", "AIRFLOW_LLM_STATE_DIR": str(task.folder / "state"), **task.fake.env()}
    inner = {"kind": "process", "venv": str((VENVS / "vllm").resolve()), "env": env}
    # With --enforce-eager, the CPU build skips a warm-up that a pipeline needs.
    args = ["--compilation-config", '{"mode": 1, "backend": "eager"}', "--num-gpu-blocks-override", "32"]
    engine = {"kind": "vllm", "model": model, "nodes": 2, "dtype": "float32", "args": args, "startup_timeout": 600}
    engine |= {"max_model_len": 256, "max_num_batched_tokens": 256, "max_num_seqs": 4, "gpu_memory_utilization": 0.1}
    engine["runtime"] = sites["ssh"].runtime(task.folder, runtime=inner, **FOR_TWO["ssh"])
    task.write([f"What is the capital of {country}?" for country in countries] * 500)
    job = {"sampling": {"max_tokens": 12, "temperature": 0.01}, "max_concurrency": 3, "max_restarts": 2}
    task.start(engine, logins_of(sites, "ssh"), env={"AIRFLOW_LLM_JOURNAL_SECONDS": "0.5"}, **job)

    def saved():
        destination = Destination(Storage(), str(task.destination))
        names = [str(path.relative_to(task.destination)) for path in task.destination.rglob("*")]
        entries = [entry for _, file in read_journal(destination, names) for entry in file.values()]
        return {row: answer.text for entry in entries for row, answer in decode_answers(entry.answers).items()}

    for times, rank in enumerate([1, 0, None], 1):
        task.wait_for(lambda times=times: task.log.count("is ready after") == times, 600)
        before = len(saved())
        task.wait_for(lambda before=before: len(saved()) >= before + 6)
        processes, nodes = task.engines, nodes_of(task)
        assert len({os.readlink(f"/proc/{node.pid}/ns/net") for node in nodes.values()}) == 2
        (task.process if rank is None else nodes[rank]).kill()
        wait_for(lambda processes=processes: not any(alive(process.pid) for process in processes), 10)
        if rank is not None:
            task.wait_for(f"Its node {rank + 1} of 2, on {(NODE, SECOND_NODE)[rank]}, was killed by SIGKILL")
    wait_until_gone(task)
    capitals = list(countries.values())
    assert [text for row, text in saved().items() if capitals[row % 3] not in text] == []
