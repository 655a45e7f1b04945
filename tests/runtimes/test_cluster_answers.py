"""How a cluster's answers are read, for those that the clusters in `tests/real/` can't be made to give."""

import asyncio
import os

import pytest

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes import Deployment, Kubernetes
from airflow_llm_provider.runtimes.far.shell import Shell
from airflow_llm_provider.runtimes.far.site import Pending
from airflow_llm_provider.runtimes.kubernetes import manifest, status
from airflow_llm_provider.runtimes.kubernetes.proxy import proxy_for
from airflow_llm_provider.runtimes.kubernetes.site import Cluster
from airflow_llm_provider.runtimes.slurm import site as slurm

TOKEN = "failed to authorize: failed to fetch anonymous token: "


def pulling(message, tries=1):
    container = {"name": "engine", "image": "a/b", "state": {"waiting": {"reason": "ErrImagePull", "message": message}}}
    pod = {"spec": {"nodeName": "n"}, "status": {"containerStatuses": [container]}}
    return status.pending(pod, [{"message": "Failed to pull image", "count": tries}])


@pytest.mark.parametrize("trouble", ["i/o timeout", "503 Service Unavailable", "429 Too Many Requests", "EOF"])
def test_a_registry_that_is_in_trouble_is_waited_for_but_not_for_ever(trouble):
    assert isinstance(pulling(TOKEN + trouble, tries=3), Pending)
    with pytest.raises(EngineError, match="can't be pulled"):
        pulling(TOKEN + trouble, tries=6)


def test_a_registry_that_refuses_is_final():
    with pytest.raises(EngineError, match="imagePullSecrets"):
        pulling(TOKEN + "401 Unauthorized")


@pytest.mark.parametrize("reason", ["status unknown for quota: gpus", 'serviceaccount "default" not found'])
def test_a_namespace_that_is_not_ready_yet_is_waited_for(reason):
    event = {"reason": "FailedCreate", "message": f'Error creating: pods "a" is forbidden: {reason}'}
    assert isinstance(status.without_pod({"spec": {}}, [event]), Pending)


def test_an_eviction_for_disk_is_told_from_any_other():
    def evicted(message):
        condition = {"type": "DisruptionTarget", "status": "True", "message": message}
        return status.ending({"metadata": {}, "status": {"conditions": [condition]}})

    assert "mount a volume" in evicted("The node was low on resource: ephemeral-storage.").advice
    assert evicted("Eviction API: evicting").advice == ""


def test_an_ordinary_sidecar_that_the_cluster_adds_is_refused():
    status.refuse_sidecars({"spec": {"containers": [{"name": "engine"}], "initContainers": [{"name": "istio-proxy"}]}})
    with pytest.raises(InvalidJob, match="has added the container 'istio-proxy'"):
        status.refuse_sidecars({"spec": {"containers": [{"name": "engine"}, {"name": "istio-proxy"}]}})


@pytest.mark.parametrize(("env", "requested"), [({}, "1100"), ({"AIRFLOW_LLM_CACHE_DIR": "/cache/models"}, None)])
def test_the_pod_requests_room_for_a_model_that_is_not_on_a_volume(env, requested):
    container = {"name": "engine", "volumeMounts": [{"name": "cache", "mountPath": "/cache"}]}
    volumes = [{"name": "cache", "persistentVolumeClaim": {"claimName": "cache"}}]
    runtime = Kubernetes(pod_template={"spec": {"containers": [container], "volumes": volumes}})
    pod = manifest.pod_for(runtime, engine := VLLM(model="s3://models/a"))
    Cluster(None, "llm", pod, env).expect_model(Deployment(engine, {}), 1000)
    assert pod["spec"]["containers"][0]["resources"]["requests"].get("ephemeral-storage") == requested


@pytest.mark.parametrize(
    ("server", "no_proxy", "proxied"),
    [
        ("https://api.example.com", "", True),
        ("https://api.example.com", "other, API.example.com", False),
        ("https://api.example.com", "example.com", False),
        ("https://api.example.com", "*.example.com", False),
        ("https://example.com", ".example.com", True),
        ("https://badexample.com", "example.com", True),
        ("https://api.example.com:6443", "example.com:6443", False),
        ("https://api.example.com:6443", "example.com:443", True),
        ("https://192.0.2.1", "192.0.2.0/24", False),
        ("https://192.0.2.1", "198.51.100.0/24", True),
        ("https://[2001:db8::1]:6443", "[2001:db8::1]:6443", False),
        ("https://api.example.com", "*", False),
        ("https://127.0.0.1:6443", "", False),
    ],
)
def test_the_proxy_is_chosen_as_kubectl_chooses_it(monkeypatch, server, no_proxy, proxied):
    monkeypatch.setenv("HTTPS_PROXY", "proxy:3128")
    monkeypatch.setenv("NO_PROXY", no_proxy)
    monkeypatch.delenv("no_proxy", raising=False)
    assert proxy_for(server) == ("http://proxy:3128" if proxied else None)


def test_the_limit_of_one_slurm_partition_is_final_only_if_there_is_no_other(tmp_path, monkeypatch):
    def pending_in(partition):
        said = {"sbatch": "17", "scontrol": f"JobState=PENDING Reason=PartitionTimeLimit Partition={partition}"}
        for program, line in said.items():
            (tmp_path / program).write_text(f"#!/bin/sh\necho {line}\n")
            (tmp_path / program).chmod(0o755)
        cluster = slurm.Cluster(Shell(), [], None)
        asyncio.run(cluster.submit("ours", "", 0))
        return asyncio.run(cluster.status("ours"))

    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert isinstance(pending_in("long,gpu"), Pending)
    with pytest.raises(InvalidJob, match="will never start"):
        pending_in("gpu")
