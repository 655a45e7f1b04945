"""The pod, Job, Secret and NetworkPolicy of one replica, as the mappings that the API server takes."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import yaml

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Servable
from airflow_llm_provider.runtimes.far.program import TRY_AGAIN

Manifest = dict[str, Any]

CONTAINER, PORT, FOLDER = "engine", 19_999, "/airflow-llm"
#: The label whose value is the Job's name.
LABEL = "airflow-llm/job"
_FOLDERS = {"AIRFLOW_LLM_STATE_DIR": FOLDER, "AIRFLOW_LLM_CACHE_DIR": f"{FOLDER}/cache"}
_RESOURCES = {"gpu": "nvidia.com/gpu", "tpu": "google.com/tpu"}
# If the task died before it could make the Secret, the pod must still start and end, or it would hold its devices.
_RUN = f"import os; exec(os.environ.pop('AIRFLOW_LLM_AGENT', 'raise SystemExit({TRY_AGAIN})'))"


def plain(value: Any) -> Any:
    """Copy a mapping or list, in which the Kubernetes client's objects become mappings too."""
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items() if item is not None}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    if type(value).__module__.startswith("kubernetes"):
        from kubernetes.client import ApiClient

        return ApiClient().sanitize_for_serialization(value)
    return value


def without_values(value: Any) -> Any:
    """Hide the values of a pod's variables, which may be secrets."""
    if isinstance(value, dict):
        hidden = {"value": "***"} if value.keys() == {"name", "value"} and value["name"] not in _FOLDERS else {}
        return {key: without_values(item) for key, item in value.items()} | hidden
    return list(map(without_values, value)) if isinstance(value, list) else value


def pod_for(runtime: Any, engine: Servable) -> Manifest:
    """Lay a ``Kubernetes`` runtime's options over its template."""
    try:
        return _pod(runtime, engine)
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InvalidJob(
            "pod_template must be a V1Pod, or a mapping as in a pod's YAML: {'spec': {'containers': [{'name': "
            "'engine', ...}]}}. For a file, pass yaml.safe_load(...) of it."
        ) from None


def _pod(runtime: Any, engine: Servable) -> Manifest:
    template = plain(runtime.pod_template or {})
    if template.keys() - {"apiVersion", "kind", "metadata", "spec"} or template.get("kind", "Pod") != "Pod":
        raise ValueError
    spec = template.get("spec", {})
    spec["containers"] = spec.get("containers") or [{"name": CONTAINER}]
    if others := [container["name"] for container in spec["containers"] if container["name"] != CONTAINER]:
        raise InvalidJob(
            f"pod_template has the container {others[0]!r}. Name the engine's {CONTAINER!r}. A sidecar goes in "
            "initContainers with restartPolicy: Always, so that it can't keep the pod alive after the engine."
        )
    container = spec["containers"][0]
    if taken := sorted(container.keys() & {"command", "args"}):
        raise InvalidJob(f"pod_template sets the engine's {taken[0]}. Use the runtime's command, or the engine's args.")
    container["image"] = runtime.image or container.get("image") or _makers_image(engine, runtime.accelerator)
    _ask_for(container.setdefault("resources", {}), runtime, engine)
    # Tensor parallelism needs more shared memory than a container's usual 64 MB.
    for name, path, medium in (("airflow-llm", FOLDER, {}), ("airflow-llm-shm", "/dev/shm", {"medium": "Memory"})):
        if path not in (mount.get("mountPath") for mount in container.setdefault("volumeMounts", [])):
            container["volumeMounts"].append({"name": name, "mountPath": path})
            spec.setdefault("volumes", []).append({"name": name, "emptyDir": medium})
    given = {variable["name"] for variable in container.setdefault("env", [])}
    container["env"] += [{"name": name, "value": value} for name, value in _FOLDERS.items() if name not in given]
    chosen = {
        "nodeSelector": spec.get("nodeSelector", {}) | runtime.node_selector,
        "tolerations": spec.get("tolerations", []) + plain(runtime.tolerations),
        "serviceAccountName": runtime.service_account,
    }
    spec |= {name: value for name, value in chosen.items() if value}
    # A Service named vllm would otherwise give the pod a VLLM_PORT, which vLLM takes for its own.
    spec.setdefault("enableServiceLinks", False)
    spec |= {"restartPolicy": "Never", "terminationGracePeriodSeconds": 5}
    metadata = template.get("metadata", {})
    return {"metadata": {key: dict(metadata.get(key, {})) for key in ("labels", "annotations")}, "spec": spec}


def _makers_image(engine: Servable, accelerator: Any) -> str:
    if not (image := engine.images.get(accelerator)):
        raise InvalidJob(
            f"{engine.name} has no default image for a {accelerator.upper()}. Name one in Kubernetes(image=...)."
        )
    # The agent needs Python, which of llama.cpp's images only the full ones have.
    return image.replace("ggml-org/llama.cpp:server", "ggml-org/llama.cpp:full")


def _ask_for(resources: Manifest, runtime: Any, engine: Servable) -> None:
    requests, limits = resources.setdefault("requests", {}), resources.setdefault("limits", {})
    # A template may ask for its accelerators under another name, such as AMD's or a MIG profile's.
    own = [name for name in limits if name.startswith(("nvidia.com/mig-", "nvidia.com/gpu.")) or name == "amd.com/gpu"]
    if runtime.accelerator != "cpu" and not own:
        limits[_RESOURCES[runtime.accelerator]] = str(engine.tensor_parallel)
    if runtime.cpu:
        requests["cpu"] = runtime.cpu
    if runtime.memory:
        requests["memory"] = limits["memory"] = runtime.memory


def without_accelerators(pod: Manifest) -> Manifest:
    """Make the engine's pod a small one that sees the same files."""
    spec = pod["spec"]
    (container,) = spec["containers"]
    container["resources"] = {"requests": {"cpu": "500m", "memory": "512Mi"}, "limits": {"cpu": "4", "memory": "1Gi"}}
    spec.pop("resourceClaims", None)
    if not any("hostPath" in volume for volume in spec["volumes"]):  # Otherwise only such a node has the files.
        labels = spec.get("nodeSelector", {})
        spec["nodeSelector"] = {key: labels[key] for key in labels if not re.search("[gt]pu|accelerator", key)}
    # Clusters add these by themselves only to a pod that asks for accelerators.
    spec.setdefault("tolerations", []).extend({"key": name, "operator": "Exists"} for name in _RESOURCES.values())
    return pod


def pin(pod: Manifest, node: str) -> Manifest:
    """Keep the pod to one node, while the scheduler still sees that it fits there."""
    terms = [{"matchFields": [{"key": "metadata.name", "operator": "In", "values": [node]}]}]
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": terms}}
    pod["spec"]["affinity"] = {"nodeAffinity": required}
    return pod


def ask_for_disk(pod: Manifest, folder: str, size: int) -> None:
    """Request room for a model that is fetched into this folder, unless that is on a volume of another kind."""
    (container,), volumes = pod["spec"]["containers"], {one["name"]: one for one in pod["spec"]["volumes"]}
    above = [mount for mount in container["volumeMounts"] if PurePosixPath(folder).is_relative_to(mount["mountPath"])]
    volume = volumes.get(max(above, key=lambda mount: mount["mountPath"])["name"], {}) if above else {"emptyDir": {}}
    on_the_node = "emptyDir" in volume and not volume["emptyDir"].get("medium")
    if on_the_node and "ephemeral-storage" not in container["resources"]["limits"]:
        container["resources"]["requests"].setdefault("ephemeral-storage", str(size + size // 10))


def restrict(pod: Manifest) -> None:
    """Add what the Pod Security Standard "restricted" demands, where the template says nothing else."""
    spec = pod["spec"]
    whole = {"runAsNonRoot": True, "runAsUser": 65_532, "seccompProfile": {"type": "RuntimeDefault"}}
    spec["securityContext"] = whole | spec.get("securityContext", {})
    for container in (*spec["containers"], *spec.get("initContainers", [])):
        each = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
        container["securityContext"] = each | container.get("securityContext", {})


def image_of(pod: Manifest) -> str:
    return str(pod["spec"]["containers"][0]["image"])


def job(name: str, pod: Manifest, port: int, nodes: int = 1) -> Manifest:
    pod = copy.deepcopy(pod)
    container = pod["spec"]["containers"][0]
    container["command"] = ["python3", "-I", "-S", "-c", _RUN]
    source = {"secretKeyRef": {"name": name, "key": "agent", "optional": True}}
    container["env"].append({"name": "AIRFLOW_LLM_AGENT", "valueFrom": source})
    container["startupProbe"] = {"tcpSocket": {"port": port}, "periodSeconds": 1, "failureThreshold": 300}
    if nodes > 1 and pod["spec"].get("hostNetwork"):  # This keeps two of them off one machine, and its port.
        container.setdefault("ports", []).append({"containerPort": port, "hostPort": port})
    group = {"completionMode": "Indexed", "completions": nodes, "parallelism": nodes} if nodes > 1 else {}
    pod["metadata"]["labels"] |= {LABEL: name, "app.kubernetes.io/managed-by": "airflow-llm-provider"}
    task = {word: os.environ.get(f"AIRFLOW_CTX_{word.upper()}_ID") for word in ("dag", "task", "dag_run")}
    pod["metadata"]["annotations"] |= {f"airflow-llm/{word}": value for word, value in task.items() if value}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, **copy.deepcopy(pod["metadata"])},
        # The task replaces a lost pod itself. A pod that the cluster made again could outlive the task.
        "spec": {"backoffLimit": 0, "ttlSecondsAfterFinished": 15, **group, "template": pod},
    }


def secret(made: Manifest, program: str) -> Manifest:
    return {"apiVersion": "v1", "kind": "Secret", "metadata": _owned_by(made), "stringData": {"agent": program}}


def network_policy(made: Manifest, port: int) -> Manifest:
    """Admit the Job's own pods on every port, and others only to the agent, which answers nobody but its task."""
    ours = {"matchLabels": {LABEL: made["metadata"]["name"]}}
    ingress = [{"from": [{"podSelector": ours}]}, {"ports": [{"protocol": "TCP", "port": port}]}]
    spec = {"podSelector": ours, "policyTypes": ["Ingress"], "ingress": ingress}
    return {"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "metadata": _owned_by(made), "spec": spec}


def _owned_by(made: Manifest) -> Manifest:
    """What belongs to the Job goes with it."""
    name, uid = made["metadata"]["name"], made["metadata"]["uid"]
    owner = {"apiVersion": "batch/v1", "kind": "Job", "name": name, "uid": uid}
    return {"name": name, "labels": {LABEL: name}, "ownerReferences": [owner]}


def show(pod: Manifest, namespace: str | None, nodes: int, with_policy: bool) -> str:
    shown = [job(name := "airflow-llm-NAME", pod, PORT, nodes)]
    if with_policy:
        shown.append(network_policy({"metadata": {"name": name, "uid": "UID"}}, PORT))
    for one in shown:
        one["metadata"] |= {"namespace": namespace} if namespace else {}
    return yaml.safe_dump_all(without_values(shown), sort_keys=False, width=120).rstrip()
