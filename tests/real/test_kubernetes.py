"""The Kubernetes runtime on a real cluster, with the manual's Role. `test_runtime_contract.py` has how tasks die."""

import contextlib
import json
import re
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import huggingface_hub
import pytest

from tests.support import fake_engine
from tests.support.accelerators import build_nvml
from tests.support.airflow import REPOSITORY, Airflow
from tests.support.clusters.kubernetes import IMAGE, TOOLS, kubernetes, pod_template
from tests.support.clusters.network import NODE, Machine, private_network
from tests.support.jobs import wait_for
from tests.support.real import CHAT_MODEL, VENVS, VLLM_ENV


@pytest.fixture(scope="module")
def cluster():
    huggingface_hub.snapshot_download(CHAT_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"])
    with private_network(), kubernetes() as cluster:
        yield cluster


@pytest.fixture
def outside(cluster):
    """A worker that reaches the API server and no pod, as on managed Airflow."""
    with contextlib.closing(Machine(reaches_pods=False)) as machine:
        yield machine.enter


def start(task, cluster, runtime=(), options=(), login=None, enter=(), logins=(), job=(), **behaviour):
    engine = task.engine(cluster.runtime(task.folder) | dict(runtime), options, **behaviour)
    return task.start(engine, {"far": login or cluster.login, **dict(logins)}, enter, **dict(job))


def pods_of(cluster, task, namespace="llm"):
    return [pod for pod in cluster.get("pods", namespace) if pod["metadata"]["labels"].get("job-name") in task.places]


def test_an_evicted_pod_is_replaced_while_the_other_works_and_a_third_never_fits(cluster, new_task):
    task = new_task()
    prompts = task.write([f"WAIT {number}" for number in range(40)])
    hub = {"hub": {"password": "hf_secret"}}
    options = {"replicas": 3, "tensor_parallel": 6, "hf_conn_id": "hub"}
    start(task, cluster, {"memory": "1Gi"}, options, logins=hub, job={"max_restarts": 0, "max_attempts": 1})
    task.wait_for(lambda: task.fake.requests and task.log.count("is ready after") == 2)
    task.wait_for("Insufficient nvidia.com/gpu")
    assert "at the pod's address" in task.log

    key = task.fake.start()["env"]["VLLM_API_KEY"]
    assert task.fake.start()["env"]["HF_TOKEN"] == "hf_secret"
    public = json.dumps(cluster.get("jobs,pods,services")) + task.log
    assert [secret for secret in (key, "hf_secret", "FAKE_ENGINE") if secret in public] == []
    assert "fake engine is loading, with the key ***" in task.log
    assert {secret["metadata"]["ownerReferences"][0]["name"] for secret in cluster.get("secrets")} == {*task.places}

    for pod in [pod for pod in pods_of(cluster, task) if pod["status"]["phase"] == "Running"]:
        name, starts = pod["metadata"]["name"], task.fake.starts
        assert pod["spec"]["containers"][0]["resources"]["limits"] == {"nvidia.com/gpu": "6", "memory": "1Gi"}
        eviction = json.dumps({"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}})
        cluster.kubectl("create", "--raw", f"/api/v1/namespaces/llm/pods/{name}/eviction", "-f", "-", given=eviction)
        task.wait_for(lambda starts=starts: task.log.count("is ready after") > starts)
    task.go()
    assert "was evicted (Eviction API: evicting)" in task.ends_with(0)
    task.assert_answered(prompts)
    assert task.summary["accelerator_hours"] > 0
    wait_for(lambda: not cluster.places(), 10)


def test_through_the_api_server_with_a_token_that_expires(cluster, new_task, outside):
    def new_token(name):
        """It is valid while the Secret exists."""
        cluster.apply("llm", {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": name}})
        status = {"token": cluster.token("llm", "--bound-object-kind", "Secret", "--bound-object-name", name)}
        granted.write_text(json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status}))

    task, version = new_task(), "client.authentication.k8s.io/v1beta1"
    granted = task.folder / "granted"
    new_token("first")
    # Every other call fails.
    script = f"echo >> {granted}.asked; [ $(($(wc -l < {granted}.asked) % 2)) = 0 ] && cat {granted}"
    plugin = {"apiVersion": version, "command": "sh", "args": ["-c", script]}
    prompts = task.write(["WAIT", *(f"{number} " + "long " * 20_000 for number in range(50))])
    start(task, cluster, login=cluster.login_as({"exec": plugin}, "llm"), enter=outside)
    task.wait_for(lambda: len(task.fake.requests) == 51)
    old = json.loads(granted.read_text())["status"]["token"]
    new_token("second")
    cluster.kubectl("delete", "secret", "first", "--namespace", "llm")
    review = json.dumps({"apiVersion": "authentication.k8s.io/v1", "kind": "TokenReview", "spec": {"token": old}})
    wait_for(lambda: '"error"' in cluster.kubectl("create", "-f", "-", "-o", "json", given=review))
    task.go()
    assert "through the API server" in task.ends_with(0)
    task.assert_answered(prompts)
    assert granted.with_suffix(".asked").read_text() == "\n" * 4
    cluster.kubectl("delete", "secret", "second", "--namespace", "llm")
    wait_for(lambda: not cluster.places(), 10)


def test_a_restricted_namespace_runs_the_engine_as_a_user_with_a_home_and_a_name(cluster, new_task):
    task, login = new_task(), cluster.new_namespace("restricted")
    cluster.kubectl("label", "namespace", "restricted", "pod-security.kubernetes.io/enforce=restricted")
    prompts, template = task.write(2), pod_template(task.folder)
    for volume in template["spec"]["volumes"]:  # Such a pod may have no hostPath, so each becomes a claim.
        claim = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
        size, metadata = {"storage": "1Gi"}, {"name": volume["name"]}
        whole = {"capacity": size, "hostPath": volume.pop("hostPath"), **claim}
        claim |= {"resources": {"requests": size}, "volumeName": volume["name"]}
        for kind, spec in {"PersistentVolume": whole, "PersistentVolumeClaim": claim}.items():
            cluster.apply("restricted", {"apiVersion": "v1", "kind": kind, "metadata": metadata, "spec": spec})
        volume["persistentVolumeClaim"] = {"claimName": volume["name"]}
    for folder in (task.folder, task.fake.folder):
        folder.chmod(0o777)
    start(task, cluster, {"pod_template": template}, login=login).ends_with(0)
    task.assert_answered(prompts)
    env = task.fake.start()["env"]
    assert (env["USER"], env["HOME"].rpartition("/")[2]) == ("airflow-llm", "home")
    assert (task.fake.folder / "loading").stat().st_uid == 65_532


@pytest.fixture
def empty_registry(cluster):
    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"localhost:{server.server_port}"
        server.shutdown()


def test_what_cannot_work_says_why_and_leaves_nothing(cluster, new_task, outside, empty_registry):
    def quota(name, gpus):
        login = cluster.new_namespace(name)
        spec = {"hard": {"requests.nvidia.com/gpu": gpus}}
        cluster.apply(name, {"apiVersion": "v1", "kind": "ResourceQuota", "metadata": {"name": "gpus"}, "spec": spec})
        wait_for(lambda: cluster.get("resourcequotas", name)[0].get("status"))
        return login

    full, small = quota("full", "1"), quota("small", "0")
    container = {"name": "theirs", "image": IMAGE, "resources": {"limits": {"nvidia.com/gpu": "1"}}}
    spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    cluster.apply("full", {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "theirs"}, "spec": spec})
    hog = [sys.executable, "-c", "held = b'x' * 10**9"]
    cases = {
        "may not create jobs, get jobs, delete jobs": {"login": cluster.new_namespace("closed", without="jobs")},
        "doesn't accept this task's credentials": {"login": cluster.login_as({"token": "wrong"}, "llm")},
        "The pod alone is above the namespace's quota": {"login": small},
        "pending_timeout, 8 s: Error creating: the pod is forbidden: exceeded quota": {
            "login": full,
            "runtime": {"pending_timeout": 8},
        },
        "engine:1 can't be pulled": {"runtime": {"image": f"{empty_registry}/engine:1"}},
        "has no python3": {"runtime": {"pod_template": None}},
        'unknown field "spec.template.spec.node_name"': {"runtime": {"pod_template": {"spec": {"node_name": "a"}}}},
        'serviceaccount "nobody" not found': {"runtime": {"service_account": "nobody"}},
        "The program 'vllm' was not found on": {"runtime": {"command": None}},
        "lack of memory": {"runtime": {"command": hog, "memory": "150Mi"}},
    }
    unreachable = new_task()
    unreachable.write(1)
    start(unreachable, cluster, login=cluster.new_namespace("inside", without="pods/portforward"), enter=outside)

    def refusal(task, runtime=(), login=cluster.login):
        return task.refusal(task.engine(cluster.runtime(task.folder) | dict(runtime)), {"far": login})

    with ThreadPoolExecutor(4) as pool:
        errors = {expected: pool.submit(refusal, new_task(), **case) for expected, case in cases.items()}
    for expected, error in errors.items():
        assert expected in error.result()
    assert "may not use pods/portforward" in unreachable.ends_with(2)
    wait_for(lambda: cluster.places() == "pod/theirs\n", 10)
    cluster.kubectl("delete", "pod", "theirs", "--namespace", "full")


DAG = """
from airflow.sdk import DAG

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Kubernetes, Process

with DAG("night"):
{body}
"""


def test_real_vllm_answers_from_a_pod_under_airflow_tasks_test(cluster, new_task):
    task = new_task()
    # The venv is writable, so that Python can keep its bytecode.
    hub, venv = huggingface_hub.constants.HF_HUB_CACHE, (VENVS / "vllm").resolve()
    template = pod_template(hub, venv, path=f"{venv}/bin:/usr/bin")
    env = VLLM_ENV | {"HF_HUB_CACHE": hub, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    body = f"""
        runtime = Kubernetes(
            kubernetes_conn_id="gpus", image={IMAGE!r}, accelerator="cpu", env={env!r}, pod_template={template!r}
        )
        options = dict(dtype="float32", max_model_len=256, args=["--enforce-eager"])
        engine = VLLM(model={CHAT_MODEL!r}, runtime=runtime, **options)
        places = dict(source={str(task.source)!r}, destination={str(task.destination)!r})
        BatchInferenceOperator(task_id="answer", engine=engine, sampling=dict(max_tokens=12), **places)
    """
    task.write([f"What is the capital of {country}?" for country in ("France", "Japan")])
    airflow = Airflow(task.folder / "airflow", {"AIRFLOW_CONN_GPUS": json.dumps(cluster.login)})
    airflow.write_dag("night", DAG.format(body=body))
    log = airflow.cli("tasks", "test", "night", "answer").stdout
    assert task.succeeded, log
    assert [re.search("Paris|Tokyo", row["llm_response"])[0] for row in task.rows] == ["Paris", "Tokyo"]
    assert "Application startup complete" in log
    wait_for(lambda: not cluster.places(), 10)


def test_the_manuals_pod_override_under_a_kubernetes_executor(cluster, new_task):
    task = new_task()
    page = (REPOSITORY / "docs/workers.md").read_text().partition("## KubernetesExecutor")[2]
    example = re.search(r"```python\n(.*?)```", page, re.DOTALL)[1]
    example = example.replace("s3://lake/questions/", str(task.source))
    example = example.replace("s3://lake/answers/", str(task.destination))
    example = example.replace('-Instruct"', '-Instruct", revision="1"')  # No Hub can be asked.
    prompts = task.write(4)

    claim = {"accessModes": ["ReadWriteMany"], "storageClassName": ""}
    volume = {"capacity": {"storage": "1Gi"}, "hostPath": {"path": str(task.folder)}, **claim}
    claim["resources"] = {"requests": {"storage": "1Gi"}}
    for kind, spec in {"PersistentVolume": volume, "PersistentVolumeClaim": claim}.items():
        cluster.apply("llm", {"apiVersion": "v1", "kind": kind, "metadata": {"name": "llm-cache"}, "spec": spec})

    # The executor's own template lends the image what the manual's Dockerfile would install.
    (program := task.folder / "vllm/bin/vllm").parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {fake_engine.__file__} "$@"\n')
    program.chmod(0o755)
    settings = {
        "AIRFLOW__CORE__EXECUTOR": "KubernetesExecutor",
        "AIRFLOW__API__HOST": NODE,
        "AIRFLOW__KUBERNETES_EXECUTOR__IN_CLUSTER": "False",
        "AIRFLOW__KUBERNETES_EXECUTOR__CONFIG_FILE": str(cluster.admin),
        "AIRFLOW__KUBERNETES_EXECUTOR__NAMESPACE": "llm",
        "AIRFLOW__KUBERNETES_EXECUTOR__POD_TEMPLATE_FILE": str(task.folder / "pod.json"),
        "PYTHONPATH": str(TOOLS.resolve() / "executor"),
    }
    airflow = Airflow(task.folder / "airflow", settings)
    airflow.url = airflow.env["AIRFLOW__API__BASE_URL"] = f"http://{NODE}:{airflow.port}"
    env = {name: airflow.env[name] for name in ("AIRFLOW_HOME", "AIRFLOW__API__BASE_URL", "HF_HUB_OFFLINE")}
    env |= {"LD_LIBRARY_PATH": build_nvml(task.folder), "FAKE_GPUS": "aa", **task.fake.env()}
    spec = pod_template(task.folder)["spec"] | {"restartPolicy": "Never"}
    spec["volumes"].append({"name": "vllm", "hostPath": {"path": str(task.folder / "vllm")}})
    spec["containers"][0]["volumeMounts"].append({"name": "vllm", "mountPath": "/opt/vllm"})
    spec["containers"][0]["env"] += [{"name": name, "value": value} for name, value in env.items()]
    spec["containers"][0]["name"] = "base"
    (task.folder / "pod.json").write_text(json.dumps({"apiVersion": "v1", "kind": "Pod", "metadata": {}, "spec": spec}))

    airflow.write_dag("night", DAG.format(body=textwrap.indent(example, "    ")))
    with airflow.scheduler():
        run = airflow.trigger("night")
        (pod,) = wait_for(lambda: cluster.get("pods"), what="the task's pod")
        assert run.settled("answer") == ["success"], run.log("answer") or (airflow.home / "scheduler.log").read_text()
    task.assert_answered(prompts)
    assert pod["spec"]["containers"][0]["resources"]["limits"]["nvidia.com/gpu"] == "2"
    assert task.fake.start()["env"]["CUDA_VISIBLE_DEVICES"] == "0,1"
