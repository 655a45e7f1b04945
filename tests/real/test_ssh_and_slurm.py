"""The SSH and Slurm runtimes on a real sshd and a real Slurm. `test_runtime_contract.py` has how tasks die."""

import dataclasses
import os
import sys
import uuid

import asyncssh
import docker
import pytest

from airflow_llm_provider.runtimes import Slurm
from airflow_llm_provider.storage import Storage
from tests.support import contract, daemon
from tests.support.clusters.network import private_network
from tests.support.clusters.slurm import CLOSED_PORT, GpuBox, slurm
from tests.support.jobs import wait_for
from tests.support.real import VENVS
from tests.support.stores import seaweedfs
from tests.support.task import as_logins


@pytest.fixture(scope="module")
def cluster():
    with private_network(), slurm() as cluster:
        yield cluster


@pytest.fixture(scope="module")
def store(cluster, tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("store")) as store:
        yield store


@pytest.fixture
def box(cluster):
    return GpuBox(cluster)


def start(task, site, runtime=(), options=(), login=(), logins=(), enter=(), job=(), env=(), **behaviour):
    engine = task.engine(site.runtime(task.folder) | dict(runtime), options, env, **behaviour)
    return task.start(engine, {"far": site.login | dict(login), **dict(logins)}, enter, **dict(job))


def gpus(task):
    return sorted(task.fake.start(number)["env"]["CUDA_VISIBLE_DEVICES"] for number in range(task.fake.starts))


def assert_nothing_is_left(site, *tasks):
    wait_for(lambda: not any(task.engines or any(name in site.places() for name in task.places) for task in tasks), 10)


def test_tasks_on_one_host_never_share_a_gpu(box, new_task, tmp_path):
    first, second, impatient = new_task(), new_task(), new_task()
    shared = {"AIRFLOW_LLM_STATE_DIR": str(tmp_path / "state")}
    prompts = [task.write([f"WAIT {number}" for number in range(8)]) for task in (first, second, impatient)]
    start(first, box, options={"replicas": "auto"}, env=shared).wait_for(lambda: first.log.count("is ready") == 2)
    start(second, box, options={"tensor_parallel": "auto"}, env=shared)
    start(impatient, box, {"pending_timeout": 1}, env=shared)
    second.wait_for("Waiting for GPUs, which other tasks hold. GPU 0, 1")
    assert "for all of pending_timeout, 1 s" in impatient.ends_with(1)
    for task in (first, second):
        task.go()
        task.ends_with(0)
        task.assert_answered(prompts[0])
    assert (gpus(first), gpus(second)) == (["0", "1"], ["0,1"])
    assert_nothing_is_left(box, first, second, impatient)


def test_two_hosts_fetch_a_stored_model_and_a_killed_agent_is_replaced(box, cluster, new_task, store):
    task = new_task()
    prompts = task.write([f"WAIT {number}" for number in range(8)])
    model, weights = f"{store.url}/a model+1", os.urandom(17 << 20)
    Storage(store.login).write(f"{model}/model.safetensors", weights)
    logins = {
        "other": box.login,
        "s3": {name: value for name, value in vars(store.login).items() if name != "conn_id"},
    }
    options = {"model": model, "model_conn_id": "s3", "replicas": 2}
    start(task, box, {"ssh_conn_id": ["far", "other"]}, options, logins=logins, job={"max_restarts": 0})
    task.wait_for(lambda: task.fake.requests and task.log.count("is ready") == 2)
    cluster.run(f"kill -9 $(cat /tmp/{task.places[0]}/pid)")
    task.wait_for(lambda: task.log.count("is ready") == 3)
    task.go()
    assert "Signature" not in task.ends_with(0)
    task.assert_answered(prompts)
    assert task.log.count(f"On {box.login['host']}: Fetching {model}") == 1
    with open(f"{task.fake.start()['argv'][1]}/model.safetensors", "rb") as fetched:
        assert fetched.read() == weights
    assert_nothing_is_left(box, task)


def test_a_grpc_engine_on_slurm_whose_client_needs_the_stored_models_tokenizer(cluster, new_task, store, monkeypatch):
    task, model = new_task(), f"{store.url}/triton"
    monkeypatch.setenv("AIRFLOW_LLM_CACHE_DIR", str(task.folder / "worker"))
    (folder := task.folder / "model").mkdir()
    local = contract.triton(folder)
    (folder / "model.safetensors").write_bytes(b"weights")
    for file in folder.iterdir():
        Storage(store.login).write(f"{model}/{file.name}", file.read_bytes())
    env = {"AIRFLOW_LLM_CACHE_DIR": str(task.folder / "node")}
    runtime = Slurm(ssh_conn_id="far", venv=VENVS / "triton", env=env, trusted_network=True)
    engine = dataclasses.replace(local, model=model, model_conn_id="s3", runtime=runtime)
    task.write(contract.PROMPTS)
    logins = as_logins({"far": cluster.login}) | {"s3": store.login}
    task.run(logins, engine=engine, mode="completion", sampling={"max_tokens": 4})
    assert [row["llm_response"][:2] for row in task.rows] == [prompt[:2] for prompt in contract.PROMPTS]
    assert [path.parts[-4] for path in task.folder.glob("*/models/*/model.safetensors")] == ["node"]


def test_a_container_on_the_host_is_pulled_run_and_removed_after_a_sigkill(box, new_task, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    task, password = new_task(), uuid.uuid4().hex
    task.write(["WAIT"])
    with daemon.private_daemon() as socket, daemon.registry("reader", password) as image:
        volumes = [*daemon.LENT, f"{task.folder}:{task.folder}"]
        inner = {"kind": "docker", "image": image, "volumes": volumes, "docker_conn_id": "registry"}
        env = {"DOCKER_HOST": f"unix://{socket}", "FAKE_GPUS": "", "PATH": f"{VENVS}/docker/usr/bin:/usr/bin"}
        logins = {"registry": {"login": "reader", "password": password}}
        options = {"adapters": {"ours": str(adapter)}}
        start(task, box, {"runtime": inner}, options, logins=logins, env=env).wait_for(lambda: task.fake.requests)
        client = docker.DockerClient(f"unix://{socket}")
        (container,) = client.containers.list()
        assert {bound[0]["HostIp"] for bound in container.ports.values()} == {"127.0.0.1"}
        assert container.exec_run(["/bin/cat", f"{adapter}/adapter_config.json"]).output == b"{}"
        assert "HOME" not in dict(variable.split("=", 1) for variable in container.attrs["Config"]["Env"])
        task.process.kill()
        wait_for(lambda: not client.api.containers(all=True), 10)
        assert_nothing_is_left(box, task)
    assert password not in task.log


def test_two_nodes_in_containers_meet_on_their_hosts_network(box, new_task):
    """There is one daemon, so both Connections lead to its host."""
    task = new_task()
    prompts = task.write(3)
    with daemon.private_daemon() as socket:
        client = docker.APIClient(f"unix://{socket}")
        client.import_image_from_data(daemon.layer(), "nearly-empty", "1")
        inner = {"kind": "docker", "image": "nearly-empty:1", "volumes": [*daemon.LENT, f"{task.folder}:{task.folder}"]}
        runtime = {"runtime": inner, "ssh_conn_id": ["far", "other"], "trusted_network": True}
        env = {"DOCKER_HOST": f"unix://{socket}", "FAKE_GPUS": "", "PATH": f"{VENVS}/docker/usr/bin:/usr/bin"}
        start(task, box, runtime, {"nodes": 2}, logins={"other": box.login}, env=env).ends_with(0)
        assert client.containers(all=True) == []
    task.assert_answered(prompts)
    assert task.log.count("--host 127.0.0.1") == task.fake.starts == 2


def test_cancelled_and_preempted_jobs_are_replaced_and_other_jobs_are_left_alone(cluster, new_task):
    theirs = cluster.run(
        "sbatch --parsable --output=/dev/null --partition=urgent --gres=gpu:2 --wrap 'sleep 600'"
    ).strip()
    task = new_task()
    prompts = task.write([f"WAIT {number}" for number in range(40)])
    options, strict = {"replicas": 2, "tensor_parallel": 3}, {"max_restarts": 0, "max_attempts": 1}
    start(task, cluster, {"ssh_conn_id": None, "time": 30}, options, enter=cluster.enter, job=strict)
    task.wait_for(lambda: task.fake.requests and task.log.count("is ready") == 2)
    assert gpus(task) == ["2,3,4", "5,6,7"]
    assert "AIRFLOW_HOME" not in task.fake.start()["env"]

    cluster.run(f"scancel --name={task.places[0]}")
    task.wait_for(lambda: task.log.count("is ready") == 3)
    urgent = cluster.run(
        "sbatch --parsable --output=/dev/null --partition=urgent --gres=gpu:3 --wrap 'sleep 600'"
    ).strip()
    task.wait_for(lambda: task.log.count("lost its place") == 2 and "for the reason Resources" in task.log)
    task.go()
    assert "was cancelled or preempted" in task.ends_with(0)
    task.assert_answered(prompts)
    assert task.summary["accelerator_hours"] > 0
    assert cluster.run("squeue --noheader --format=%i --sort=i").split() == [theirs, urgent]
    cluster.run(f"scancel {theirs} {urgent}")
    wait_for(lambda: not cluster.places())


def test_what_only_needs_time_is_waited_for_and_a_time_limit_below_the_load_is_final(cluster, new_task):
    tasks = late, slow, either = new_task(), new_task(), new_task()
    prompts = [task.write(2) for task in tasks]
    start(late, cluster, load_seconds=600).wait_for("fake engine is loading")
    start(either, cluster, {"partition": "long,gpu", "time": "2:00:00", "options": ["--exclusive"]})
    either.wait_for("its job is pending in")
    cluster.run(f"scontrol update JobName={late.places[-1]} EndTime=now+1")
    start(slow, cluster, {"partition": "slow", "orphan_timeout": 5})
    assert "reached its time limit. Its engine had not answered yet" in late.ends_with(1)
    assert late.fake.starts == 1
    for task in (slow, either):
        assert "starts again" not in task.ends_with(0)
        task.assert_answered(prompts[0])


def test_what_cannot_work_says_why_and_leaves_nothing(cluster, box, new_task, caplog):
    stranger = asyncssh.generate_private_key("ssh-ed25519")
    extra = box.login["extra"]
    cases = {
        "has not proved that it is the right host": (
            box,
            {},
            {},
            {"extra": extra | {"host_key": stranger.export_public_key().decode()}},
        ),
        "refuses the login": (box, {}, {}, {"extra": extra | {"private_key": stranger.export_private_key().decode()}}),
        "AllowTcpForwarding": (box, {}, {}, {"port": CLOSED_PORT}),
        "The venv /nowhere is not on": (box, {"runtime": {"kind": "process", "venv": "/nowhere"}}),
        "needs 4 GPUs, and can't be fitted on the 2": (box, {}, {"tensor_parallel": 4}),
        "invalid partition specified: gpus": (cluster, {"partition": "gpus"}),
        "Slurm will never start the job": (cluster, {"time": "2:00:00"}),
        "node has no Python 3.10 or later": (cluster, {"options": ["--export=PATH=/nowhere"]}),
        "The program 'vllm' was not found on": (cluster, {"venv": sys.prefix, "command": None}),
    }

    def refusal(site, runtime, options=(), login=()):
        task = new_task()
        engine = task.engine(site.runtime(task.folder) | runtime, options)
        return task.refusal(engine, {"far": site.login | dict(login)})

    caplog.set_level("INFO")
    for expected, case in cases.items():
        assert expected in refusal(*case)
    assert cluster.places() == ""
    assert [name for name in box.places().split() if name in caplog.text] == []
