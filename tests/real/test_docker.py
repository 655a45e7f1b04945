"""The Docker runtime, on a real daemon of the tests' own."""

import contextlib
import hashlib
import logging
import os
import re
import subprocess
import sys
from pathlib import Path

import docker
import huggingface_hub
import psutil
import pytest

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.runtimes import Deployment, Docker
from airflow_llm_provider.runtimes.local.containers import Containers
from airflow_llm_provider.runtimes.local.devices import Lease
from airflow_llm_provider.runtimes.local.hardware import Device
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login
from tests.support import fake_engine
from tests.support.accelerators import build_nvml
from tests.support.daemon import LENT, layer, own_network, private_daemon, registry
from tests.support.jobs import CLI, MODEL, Bench, wait_for
from tests.support.real import CHAT_MODEL, VENVS, VLLM_ENV, real_vllm
from tests.support.stores import moto_s3

IMAGE = "nearly-empty:1"
PROGRAMS = str((VENVS / "docker/usr/bin").resolve())
FAKE = [sys.executable, fake_engine.__file__]


@pytest.fixture(scope="module")
def snapshot():
    return Path(huggingface_hub.snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "*.safetensors"]))


@pytest.fixture(scope="module")
def socket(snapshot):
    with own_network(), private_daemon() as socket:
        docker.APIClient(f"unix://{socket}").import_image_from_data(layer(), *IMAGE.split(":"))
        yield socket


@pytest.fixture(autouse=True)
def client(socket, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{socket}")
    monkeypatch.setenv("PATH", PROGRAMS, prepend=os.pathsep)
    monkeypatch.setenv("AIRFLOW_LLM_STATE_DIR", str(tmp_path / "state"))
    monkeypatch.setenv("AIRFLOW_LLM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    caplog.set_level(logging.INFO)
    with contextlib.closing(docker.from_env()) as client:
        yield client
        assert not engines(client)


@pytest.fixture
def bench(tmp_path):
    """The usual one looks for the engine's processes, whose ids mean nothing outside their container."""
    return Bench(tmp_path)


def engines(client):
    return client.containers.list(all=True, filters={"label": "airflow-llm.task"}, ignore_removed=True)


def in_docker(bench, options=(), runtime=(), **behaviour):
    volumes = [*LENT, f"{bench.fake.folder}:{bench.fake.folder}"]
    given = {"image": IMAGE, "command": FAKE, "volumes": volumes, "env": bench.fake.env(**behaviour), **dict(runtime)}
    return {"kind": "vllm", "model": MODEL, "revision": "1", "runtime": {"kind": "docker", **given}, **dict(options)}


def test_the_container_gets_what_the_engine_needs_and_no_more(bench, client, snapshot, monkeypatch):
    prompts = bench.write(["WAIT", "another"])
    model = bench.folder / "models" / "snapshot"
    model.mkdir(parents=True)
    (model.parent / "blob").write_text("weights")
    (model / "model.safetensors").symlink_to("../blob")
    monkeypatch.setenv("HF_TOKEN", "hf_for_the_engine")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "for the worker")
    with bench.running(engine=in_docker(bench, {"model": str(model)}, {"shm_size": "1g"})) as task:
        wait_for(lambda: bench.fake.requests or task.poll())
        (container,) = engines(client)
        env = bench.fake.start()["env"]
        assert (env["HF_TOKEN"], env.get("AWS_SECRET_ACCESS_KEY")) == ("hf_for_the_engine", None)
        assert [binding["HostIp"] for (binding,) in container.ports.values()] == ["127.0.0.1"]
        assert container.attrs["HostConfig"]["ShmSize"] == 1 << 30
        (scratch,) = container.attrs["HostConfig"]["Tmpfs"]
        assert snapshot.is_relative_to(env["HF_HUB_CACHE"])
        script = f"test -s {snapshot}/config.json && touch {scratch}/a && cat {model}/* && ! touch {model}/a 2>&-"
        assert tuple(container.exec_run(["/bin/sh", "-c", script])) == (0, b"weights")
        commands = str([process.cmdline() for process in psutil.Process(task.pid).children(recursive=True)])
        (bench.fake.folder / "go").touch()
        assert task.wait() == 0
    bench.assert_answered(prompts)
    assert "fake engine is loading, with the key ***" in bench.log
    assert not [secret for secret in (env["HF_TOKEN"], env["VLLM_API_KEY"]) if secret in commands + bench.log]


def test_a_container_that_crashes_is_replaced(bench):
    prompts = bench.write(6)
    assert bench.run(engine=in_docker(bench, crash_after=3))["restarts"] == 1
    bench.assert_answered(prompts)


@pytest.mark.parametrize("moment", ["created", "loading", "requests"])
def test_nothing_is_left_ten_seconds_after_a_sigkill(bench, client, moment):
    bench.write(["WAIT"])
    with bench.running(engine=in_docker(bench, load_seconds=0 if moment == "requests" else 600)) as task:
        wait_for(lambda: engines(client) if moment == "created" else (bench.fake.folder / moment).exists())
        (guardian,) = psutil.Process(task.pid).children()
        task.kill()
        wait_for(lambda: not engines(client), 10, "the container to go")
        wait_for(lambda: not list(bench.folder.glob("state/*/*.record")), 10, f"{guardian} to finish")


def test_the_next_run_removes_what_a_killed_guardian_left_and_nothing_else(bench, client, monkeypatch):
    other = client.containers.run(IMAGE, ["/bin/sleep", "600"], name="airflow-llm-theirs", volumes=LENT, detach=True)
    prompts = bench.write(["WAIT"])
    with bench.running(engine=in_docker(bench)) as task:
        wait_for(lambda: bench.fake.requests)
        (guardian,) = psutil.Process(task.pid).children()
        guardian.suspend(), task.kill(), guardian.kill()
    assert [container.status for container in engines(client)] == ["running"]

    # Even a task that knows nothing of that daemon.
    monkeypatch.setenv("DOCKER_HOST", f"unix://{bench.folder}/none.sock")
    (bench.fake.folder / "go").touch()
    bench.run()
    bench.assert_answered(prompts)
    assert client.containers.list(all=True) == [other]
    other.remove(force=True)


@pytest.mark.parametrize(
    ("options", "runtime", "error", "message"),
    [
        ({}, {"command": None}, EngineError, "Hint: The image lacks that program"),
        ({}, {"command": ["/bin/sh", "-c", "echo CUDA out of memory; exit 7"]}, EngineError, "(?s)status 7.*of memory"),
        ({}, {"image": None}, InvalidJob, "no official image for a CPU"),
        ({}, {"volumes": ["/data"]}, InvalidJob, "must be like /on/host:/in/container"),
        ({}, {"shm_size": "plenty"}, InvalidJob, "Write it like '8g'"),
        ({"tensor_parallel": 2}, {"shm_size": "64m"}, InvalidJob, "512 MiB free in /dev/shm, and vllm would have 64"),
    ],
)
def test_a_container_that_cannot_start_says_why(bench, options, runtime, error, message):
    bench.write(1)
    with pytest.raises(error, match=message):
        bench.run(engine=in_docker(bench, options, runtime))


def test_a_missing_daemon_is_named(bench, monkeypatch):
    bench.write(1)
    monkeypatch.setenv("DOCKER_HOST", f"unix://{bench.folder}/none.sock")
    with pytest.raises(EngineError, match="No Docker daemon answers on this worker"):
        bench.run(engine=in_docker(bench))


def test_gpus_are_asked_for_and_a_missing_toolkit_is_named(bench, monkeypatch):
    bench.write(1)
    monkeypatch.setenv("LD_LIBRARY_PATH", build_nvml(bench.folder))
    monkeypatch.setenv("FAKE_GPUS", "aa")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    result = bench.cli("run", bench.job_file(engine=in_docker(bench)))
    assert result.returncode == 1
    assert "Leased GPU 1" in result.stderr
    assert "Install the NVIDIA Container Toolkit" in result.stderr


def test_what_a_container_compiles_for_a_tpu_is_kept(bench):
    folders = '"$JAX_COMPILATION_CACHE_DIR" "$VLLM_XLA_CACHE_PATH" ~/jax_cache'
    script = f'for folder in {folders}; do mkdir -p "$folder"; echo $TPU_VISIBLE_CHIPS >> "$folder/made"; done'
    # On a TPU's own lease the container is privileged, which the tests don't ask of the machine that they run on.
    _, run = asked_of_docker(bench, Lease("cpu", 1), "tpu", command=["/bin/sh", "-c", script], env={})
    subprocess.run(run.command, env=run.env, check=True)
    kept = {file.parent.name: file.read_text() for file in bench.folder.glob("cache/*/*/made")}
    assert kept == {"jax": "3\n3\n", "vllm-xla": "3\n"}


def test_a_missing_image_is_pulled_with_the_connections_login(bench, caplog):
    prompts = bench.write(1)
    with registry("robot", "the password", {"pulled": "yes"}) as image:

        def run(password, host="127.0.0.1", image=image):
            login = Login(conn_id="registry", host=host, login="robot", password=password)
            bench.run({"registry": login}, engine=in_docker(bench, {}, {"image": image, "docker_conn_id": "registry"}))

        with pytest.raises(EngineError, match=r"can't be pulled.*docker_conn_id"):
            run("a wrong one")
        with pytest.raises(EngineError, match="Check its name and tag"):
            run("the password", image=f"{image}0")
        with pytest.raises(InvalidJob, match="its password isn't sent to"):
            run("the password", host="https://localhost/v2/")
        run("the password")
    bench.assert_answered(prompts)
    assert "Pulled the layer" in caplog.text
    assert "the password" not in caplog.text


def test_tgi_starts_through_its_images_own_entry_point(bench, client):
    script = {"tgi-entrypoint.sh": '#!/bin/sh\necho "the image prepares for $*"'}
    client.api.import_image_from_data(layer(script), "tgi", "1", changes=['ENTRYPOINT ["/tgi-entrypoint.sh"]'])
    bench.write(1)
    with pytest.raises(EngineError, match=r"the image prepares for --model-id fake/model.* --hostname 0\.0\.0\.0"):
        bench.run(engine=in_docker(bench, {"kind": "tgi"}, {"image": "tgi:1", "command": None}))


def asked_of_docker(bench, lease, accelerator=None, **runtime):
    """The engine's numbers for its devices, and the command that runs its container."""
    engine = parse_engine(in_docker(bench, runtime=runtime))
    containers = Containers(engine.runtime.installation(Deployment(engine, {})), "this worker")
    containers.check(["vllm"], "", exposed=False)
    containers.prepare(IMAGE, [], accelerator or lease.accelerator)
    env = {"TPU_VISIBLE_CHIPS": "3", **engine.runtime.env}
    return containers.device_numbers(lease), containers.command(["vllm"], [], env, lease, "/scratch", [])


def test_devices_are_passed_in_by_their_kind(bench):
    numbers, gpu = asked_of_docker(bench, Lease("gpu", 1, (Device(3, "GPU-3"),)), env={"CUDA_VISIBLE_DEVICES": "2,3"})
    assert (numbers, gpu.command[gpu.command.index("--gpus") + 1]) == ((0,), "device=GPU-3")
    assert not {"--env=CUDA_VISIBLE_DEVICES", "--privileged"} & {*gpu.command}
    numbers, tpu = asked_of_docker(bench, Lease("tpu", 1, (Device(3, "TPU-3"),)))
    assert (numbers, "--privileged" in tpu.command) == ((3,), True)


@pytest.mark.parametrize("own", [{"volumes": ["hub:/root/.cache/huggingface"]}, {"env": {"HF_HOME": "/models"}}])
def test_the_runtimes_own_cache_for_the_hub_is_not_overridden(bench, own):
    assert "--env=HF_HUB_CACHE" in asked_of_docker(bench, Lease("cpu", 1))[1].command
    assert "--env=HF_HUB_CACHE" not in asked_of_docker(bench, Lease("cpu", 1), **own)[1].command


def test_a_path_on_a_volume_is_hashed_at_its_source(tmp_path):
    def hashed(volume):
        runtime = Docker(volumes=[volume])
        return runtime.hash_files(Deployment(VLLM(model="m", runtime=runtime), {}), ["/models/a"])["/models/a"]

    (tmp_path / "a").mkdir()
    (tmp_path / "a/weights").write_text("mounted")
    assert hashed(f"{tmp_path}:/models:ro") == {"weights": hashlib.sha256(b"mounted").hexdigest()}
    assert hashed("named:/models") is None
    assert hashed(f"{tmp_path}/a/weights:/models/a/weights") is None


@contextlib.contextmanager
def worker_container(bench, client, socket, network="bridge", **job):
    """As in Airflow's Compose set-up. The bench's folder is /opt/airflow there."""
    bench.job_file(source="/opt/airflow/in", destination="/opt/airflow/out", **job)
    volumes = [*LENT, f"{socket}:/var/run/docker.sock", f"{bench.folder}:/opt/airflow"]
    command = [CLI, "run", "/opt/airflow/job.json"]
    options = {
        "volumes": volumes,
        "environment": {"HF_HUB_OFFLINE": "1", "PATH": f"{PROGRAMS}:/usr/bin"},
        "init": True,
        "detach": True,
    }
    worker = client.containers.run(IMAGE, command, network_mode=network, **options)
    try:
        yield worker
    finally:
        worker.remove(force=True)


def test_an_engine_joins_a_worker_that_is_a_container_and_dies_with_it(bench, client, socket):
    bench.write(["WAIT"])
    (bench.folder / "model").mkdir()
    (bench.folder / "model" / "config.json").write_text("{}")
    with worker_container(bench, client, socket, engine=in_docker(bench, {"model": "/opt/airflow/model"})) as worker:
        wait_for(lambda: bench.fake.requests or client.containers.get(worker.id).status != "running")
        assert bench.fake.requests, worker.logs().decode()
        (container,) = engines(client)
        assert not container.ports
        assert container.exec_run(["/bin/cat", "/opt/airflow/model/config.json"]).output == b"{}"
        assert "airflow-llm-hub" in [mount.get("Name") for mount in container.attrs["Mounts"]]
        worker.kill()
        wait_for(lambda: not engines(client), 10, "the container to go")


@pytest.mark.parametrize(
    ("engine", "message"),
    [
        (lambda bench: in_docker(bench, {"model": "/root"}), "/root exists only inside this worker's container"),
        (lambda bench: bench.fake.engine({"tensor_parallel": 2}), "free in /dev/shm, and vllm would have 64"),
    ],
)
def test_what_a_workers_container_lacks_is_named(bench, client, socket, engine, message):
    bench.write(1)
    with worker_container(bench, client, socket, engine=engine(bench)) as worker:
        assert worker.wait()["StatusCode"] == 2
        assert message in worker.logs().decode()


@pytest.mark.parametrize(("network", "message"), [("host", "other machines can reach"), ("bridge", "status 7")])
def test_an_engine_without_a_key_joins_only_a_workers_private_network(bench, client, socket, network, message):
    bench.write(1)
    options = {"kind": "fastdeploy", "version": 2}
    engine = in_docker(bench, options, {"command": ["/bin/sh", "-c", "exit 7"]})
    with worker_container(bench, client, socket, network, engine=engine) as worker:
        worker.wait()
        assert message in worker.logs().decode()


def test_real_vllm_answers_from_a_container_with_a_model_in_object_storage(bench, snapshot):
    bench.write(["What is the capital of France?", "What is the capital of Italy?"])
    env = {**VLLM_ENV, "HF_HUB_OFFLINE": "1", "PATH": f"{VENVS}/vllm/bin:/usr/bin"}
    with moto_s3() as store:
        for file in filter(Path.is_file, snapshot.iterdir()):
            Storage(store.login).write(f"{store.url}/last-night/{file.name}", file.read_bytes())
        engine = real_vllm(f"{store.url}/last-night", model_conn_id="s3")
        engine.runtime = Docker(image=IMAGE, volumes=LENT, env=env)
        bench.run({"s3": store.login}, engine=engine, sampling={"max_tokens": 12})
    france, italy = (row["llm_response"] for row in bench.rows)
    assert "Paris" in france
    assert "Rome" in italy


def test_the_doctor_sees_the_container_go(bench):
    done = bench.cli("doctor", bench.job_file(engine=in_docker(bench)))
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"^ok +On this worker, the container airflow-llm-\w+ is gone", done.stdout, re.MULTILINE)
