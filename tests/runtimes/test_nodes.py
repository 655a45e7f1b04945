"""What a replica of several nodes is started with, and what is refused before anything is allocated."""

import dataclasses
import json

import pytest
import yaml

from airflow_llm_provider.engines import TGI, VLLM, SGLang
from airflow_llm_provider.engines.base import flag_value
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.runtimes import SSH, Deployment, Docker, Kubernetes, Process, Remote, Slurm
from airflow_llm_provider.runtimes.base import sample_placement
from airflow_llm_provider.types import Peers

TRUSTED = Slurm(trusted_network=True)


@pytest.mark.parametrize(
    ("engine", "options", "message"),
    [
        (VLLM, {"runtime": Process()}, "Process can't start a replica on 2 machines"),
        (VLLM, {"runtime": Docker()}, "Docker can't start a replica on 2 machines"),
        (VLLM, {"runtime": Remote(url="http://localhost")}, "Remote can't start a replica on 2 machines"),
        (TGI, {}, "TGI runs on one machine"),
        (VLLM, {"nodes": 0}, "nodes is 0"),
        (VLLM, {"tensor_parallel": "auto"}, 'can\'t be "auto"'),
        (VLLM, {"runtime": Slurm()}, "Slurm can't close those.*trusted_network=True"),
        (SGLang, {"runtime": SSH(ssh_conn_id=["a", "b"])}, "SSH can't close those"),
        (VLLM, {"runtime": SSH(ssh_conn_id="a", trusted_network=True)}, "needs 2 hosts for each replica"),
        (VLLM, {"runtime": SSH(ssh_conn_id=[*"abc"], trusted_network=True)}, "names 3"),
        (VLLM, {"runtime": SSH(ssh_conn_id=[*"abcd"], trusted_network=True)}, "Set replicas to 2 or more[.]"),
        (VLLM, {"runtime": Slurm(options=["--gpus=4"], trusted_network=True)}, "different shares"),
        (VLLM, {"runtime": Kubernetes(accelerator="tpu")}, "on TPUs"),
        (VLLM, {"runtime": Kubernetes(pod_template={"spec": {"hostNetwork": True}})}, "With hostNetwork"),
        (VLLM, {"args": ["--distributed-executor-backend", "ray"]}, "which the provider decides"),
        (VLLM, {"args": ["--master-port=1"]}, "which the provider decides"),
        (VLLM, {"args": ["--nnodes", "1"]}, "which the provider decides"),
        (SGLang, {"args": ["--dist-init-addr", "a:1"]}, "which the provider decides"),
    ],
)
def test_what_cannot_work_is_refused(engine, options, message):
    with pytest.raises(InvalidJob, match=message):
        parse_engine(engine(model="m", **{"nodes": 2, "runtime": TRUSTED, **options}))


def test_more_nodes_than_layers_are_refused(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"num_hidden_layers": 2}))
    assert Deployment(VLLM(model=tmp_path, nodes=2), {}).prepare("gpu").nodes == 2
    with pytest.raises(InvalidJob, match="2 layers, too few for nodes=3"):
        Deployment(VLLM(model=tmp_path, nodes=3), {}).prepare("gpu")


def launch(engine, rank, head="10.0.0.1"):
    peers = Peers(rank=rank, address="10.0.0.2", head_address=head, head_port=7, variables={"GLOO_SOCKET_IFNAME": "ib"})
    return engine.launch(dataclasses.replace(sample_placement(engine), peers=peers))


def test_vllm_divides_layers_between_nodes_and_waits_for_a_slow_one():
    engine = VLLM(model="m", tensor_parallel=8, nodes=3, startup_timeout=7200)
    head, follower = launch(engine, 0), launch(engine, 2)
    expected = {"--tensor-parallel-size": "8", "--pipeline-parallel-size": "3", "--nnodes": "3", "--node-rank": "2"}
    expected |= {"--master-addr": "10.0.0.1", "--master-port": "7"}
    expected |= dict.fromkeys(["--distributed-timeout-seconds", "--cpu-distributed-timeout-seconds"], "7200")
    assert {flag: flag_value(follower.args, flag) for flag in expected} == expected
    assert ["--headless" in one.args for one in (head, follower)] == [False, True]
    assert (follower.env["VLLM_HOST_IP"], follower.env["GLOO_SOCKET_IFNAME"]) == ("10.0.0.2", "ib")


def test_sglang_divides_layers_between_nodes():
    follower = launch(SGLang(model="m", tensor_parallel=8, nodes=2, startup_timeout=60), 1, head="fd00::1")
    expected = {"--tp-size": "8", "--pp-size": "2", "--nnodes": "2", "--node-rank": "1"}
    expected |= {"--dist-init-addr": "[fd00::1]:7", "--dist-timeout": "1800"}
    assert {flag: flag_value(follower.args, flag) for flag in expected} == expected
    assert follower.env == {"SGLANG_HOST_IP": "10.0.0.2", "GLOO_SOCKET_IFNAME": "ib"}


def test_nodes_change_no_answer():
    assert VLLM(model="m", nodes=2).identity() == VLLM(model="m").identity()


def test_check_shows_the_whole_allocation():
    def described(runtime):
        engine = parse_engine({"kind": "vllm", "model": "m", "nodes": "2", "tensor_parallel": 4, "runtime": runtime})
        return engine.runtime.describe(Deployment(engine, {}))

    assert "sbatch --nodes=2 --ntasks=2 --output=/dev/null --no-requeue --gres=gpu:4" in described(TRUSTED)
    job, policy = yaml.safe_load_all(described(Kubernetes()).split("\n", 2)[2])
    assert (job["spec"]["completionMode"], job["spec"]["parallelism"]) == ("Indexed", 2)
    labels = job["spec"]["template"]["metadata"]["labels"]
    assert policy["spec"]["podSelector"]["matchLabels"].items() <= labels.items()
