"""What the Kubernetes, SSH and Slurm runtimes refuse, and what `check` shows of them. Nothing is contacted."""

import dataclasses
import json
import os
import re

import pytest
import yaml
from kubernetes.client import models as k8s

from airflow_llm_provider.engines import MII, VLLM, LlamaCpp, OpenAICompatible
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.runtimes import SSH, Deployment, Docker, Kubernetes, Process, Remote, Slurm
from airflow_llm_provider.types import Login


def described(engine):
    engine = parse_engine(engine)
    return engine.runtime.describe(Deployment(engine, {"box": Login(conn_id="box", host="gpu-1")}))


def pod_of(engine):
    return yaml.safe_load("apiVersion" + described(engine).partition("apiVersion")[2])["spec"]["template"]


def template(**container):
    return {"spec": {"containers": [{"name": "engine", **container}]}}


@pytest.mark.parametrize(
    ("runtime", "options", "message"),
    [
        (Kubernetes(), {"replicas": "auto"}, 'replicas can\'t be "auto"'),
        (Kubernetes(orphan_timeout=0), {}, "orphan_timeout is 0"),
        (Kubernetes(accelerator="npu"), {}, "accelerator should be 'gpu'"),
        (Kubernetes(accelerator="cpu"), {}, "no default image for a CPU"),
        (Kubernetes(pod_template="pod.yaml"), {}, "must be a V1Pod"),
        (Kubernetes(pod_template={"containers": []}), {}, "must be a V1Pod"),
        (Kubernetes(pod_template=template(name="base")), {}, "has the container 'base'"),
        (Kubernetes(pod_template=template(args=["--x"])), {}, "sets the engine's args"),
        (SSH(ssh_conn_id=["a", "b"]), {}, "would leave some of the 2 hosts unused"),
        (SSH(ssh_conn_id=[]), {}, "must name a Connection"),
        (SSH(ssh_conn_id="a", runtime=Remote(url="http://a")), {}, "not remote"),
        ({"kind": "ssh"}, {}, "ssh_conn_id is required"),
        (Slurm(), {"tensor_parallel": "auto"}, 'tensor_parallel can\'t be "auto"'),
        (Slurm(options=["--mem 8G"]), {}, "each flag as one word"),
        (Slurm(options=["--array=1-4"]), {}, "must decide itself"),
    ],
)
def test_options_that_cannot_work_are_refused(runtime, options, message):
    with pytest.raises(InvalidJob, match=message):
        parse_engine(VLLM(model="a/b", runtime=runtime, **options))


@pytest.mark.parametrize("runtime", [Kubernetes(), SSH(ssh_conn_id="box"), Slurm()])
def test_an_engine_that_cannot_be_started_is_refused(runtime):
    with pytest.raises(InvalidJob, match="can't be started"):
        parse_engine(OpenAICompatible(model="a/b", runtime=runtime))


@pytest.mark.parametrize("runtime", [Process(), Kubernetes(image="mii"), SSH(ssh_conn_id="box"), Slurm()])
def test_an_engine_that_would_answer_anyone_needs_docker_or_a_trusted_network(bench, runtime):
    bench.write(1)
    engine, logins = MII(model="a/b", revision="1", runtime=runtime), {"box": Login(conn_id="box", host="127.0.0.1")}
    for attempt in (lambda: described(engine), lambda: bench.run(logins, engine=engine, mode="completion")):
        with pytest.raises(InvalidJob, match=r"every interface, without a key.*runtime=Docker\(\)"):
            attempt()
    assert described(MII(model="a/b", runtime=dataclasses.replace(runtime, trusted_network=True)))
    assert described(MII(model="a/b", runtime=SSH(ssh_conn_id="box", runtime=Docker(image="mii"))))


def test_the_default_pod_has_the_makers_image_its_gpus_and_shared_memory():
    spec = pod_of(VLLM(model="a/b", tensor_parallel=2, runtime=Kubernetes(cpu=8, memory="64Gi")))["spec"]
    (container,) = spec["containers"]
    assert container["image"] == VLLM.images["gpu"]
    limits = {"nvidia.com/gpu": "2", "memory": "64Gi"}
    assert container["resources"] == {"requests": {"cpu": "8", "memory": "64Gi"}, "limits": limits}
    (shared,) = [mount["name"] for mount in container["volumeMounts"] if mount["mountPath"] == "/dev/shm"]
    assert {"name": shared, "emptyDir": {"medium": "Memory"}} in spec["volumes"]


@pytest.mark.parametrize(
    ("engine", "image", "limits"),
    [
        (VLLM(model="a/b", runtime=Kubernetes(accelerator="tpu")), VLLM.images["tpu"], {"google.com/tpu": "1"}),
        (LlamaCpp(model="a/b", runtime=Kubernetes(accelerator="cpu")), "ghcr.io/ggml-org/llama.cpp:full", {}),
        (
            VLLM(
                model="a/b",
                runtime=Kubernetes(pod_template=template(image="rocm", resources={"limits": {"amd.com/gpu": 1}})),
            ),
            "rocm",
            {"amd.com/gpu": 1},
        ),
    ],
)
def test_other_accelerators(engine, image, limits):
    (container,) = pod_of(engine)["spec"]["containers"]
    assert (container["image"], container["resources"]["limits"]) == (image, limits)


def test_a_v1pod_lies_under_the_arguments_and_no_variables_value_is_shown_or_stored():
    container = k8s.V1Container(name="engine", image="theirs", env=[k8s.V1EnvVar(name="KEY", value="secret-1")])
    spec = k8s.V1PodSpec(containers=[container], node_selector={"zone": "a", "gpu": "l4"}, priority_class_name="low")
    runtime = Kubernetes(
        image="ours",
        env={"OTHER": "secret-2"},
        node_selector={"gpu": "h100"},
        tolerations=[k8s.V1Toleration(key="spot", operator="Exists")],
        pod_template=k8s.V1Pod(metadata=k8s.V1ObjectMeta(labels={"team": "search"}), spec=spec),
    )
    engine = VLLM(model="a/b", runtime=runtime)
    pod = pod_of(engine)
    assert (pod["metadata"]["labels"]["team"], pod["spec"]["containers"][0]["image"]) == ("search", "ours")
    assert (pod["spec"]["nodeSelector"], pod["spec"]["priorityClassName"]) == ({"zone": "a", "gpu": "h100"}, "low")
    assert pod["spec"]["tolerations"] == [{"key": "spot", "operator": "Exists"}]
    assert "secret-" not in described(engine) + repr(engine) + json.dumps(parse_engine(engine).to_dict())
    assert container.image == "theirs"


@pytest.mark.parametrize(
    ("runtime", "ending"),
    [
        (Slurm(partition="a b", time=90), "'--partition=a b' --time=90 --gres=gpu:2"),
        (Slurm(options=["--gres=gpu:h100:2"]), "--no-requeue --gres=gpu:h100:2"),
        (Slurm(options=["--gpus=2"], ssh_conn_id="box"), "--no-requeue --gpus=2"),
        (SSH(ssh_conn_id="box", runtime=Docker()), "It runs on gpu-1, through SSH."),
        (SSH(ssh_conn_id="box", runtime=Process(venv="/not/on/the/worker")), "chosen at the start."),
    ],
)
def test_check_shows_the_command(runtime, ending):
    text = described(VLLM(model="a/b", tensor_parallel=2, runtime=runtime))
    assert text.startswith("vllm serve a/b")
    assert text.endswith(ending)


def test_a_slurm_job_whose_number_cannot_be_read_is_cancelled(bench, tmp_path, monkeypatch):
    (programs := tmp_path / "bin").mkdir()
    for name, said in {"sbatch": "echo 17; echo Your balance is low.", "scancel": "", "squeue": ""}.items():
        (programs / name).write_text(f'#!/bin/sh\necho "$@" > "$0.arguments"\n{said}\n')
        (programs / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(programs), prepend=os.pathsep)
    bench.write(1)
    with pytest.raises(InvalidJob, match="Your balance is low"):
        bench.run(engine=VLLM(model="a/b", revision="1", runtime=Slurm()))
    name = re.search(r"--job-name=(\S+)", (programs / "sbatch.arguments").read_text())[1]
    assert (programs / "scancel.arguments").read_text() == f"--name={name} --user={os.getuid()}\n"
