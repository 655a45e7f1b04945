"""A Kubernetes namespace, in which each place is a Job."""

import asyncio
import contextlib
import functools
import logging
import re
import socket
import time
from collections.abc import AsyncIterator, Mapping
from typing import Any

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.models.weights import is_hub_name
from airflow_llm_provider.runtimes.base import Deployment
from airflow_llm_provider.runtimes.far.peers import opens
from airflow_llm_provider.runtimes.far.site import Ended, Forbidden, Full, Pending, Running, Site, Whereabouts, directly
from airflow_llm_provider.runtimes.far.tls import Reader, Writer
from airflow_llm_provider.runtimes.kubernetes import manifest
from airflow_llm_provider.runtimes.kubernetes.api import Api, Refused
from airflow_llm_provider.runtimes.kubernetes.manifest import Manifest
from airflow_llm_provider.runtimes.kubernetes.status import container_of, ending, pending, refuse_sidecars, without_pod
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)

#: What is asked before anything is made, as a verb, an API group and a resource.
_NEEDED = (
    ("create", "batch", "jobs"),
    ("get", "batch", "jobs"),
    ("delete", "batch", "jobs"),
    ("create", "", "secrets"),
    ("list", "", "pods"),
    ("list", "", "events"),
)
_FOR_POLICIES = ("create", "networking.k8s.io", "networkpolicies")
_APIS = {"jobs": "/apis/batch/v1", "networkpolicies": "/apis/networking.k8s.io/v1"}
# Some network plug-ins leave a new pod open for a moment.
_POLICY_SECONDS = 15
_ROLE = "The manual's page on Kubernetes has the Role that is needed."


class Cluster(Site):
    """:param with_policy: Whether each Job gets a NetworkPolicy."""

    noun = "Job"
    folder = manifest.FOLDER

    def __init__(
        self,
        login: Login | None,
        namespace: str | None,
        pod: Manifest,
        env: Mapping[str, str],
        nodes: int = 1,
        with_policy: bool = False,
    ) -> None:
        self.nodes, self._with_policy = nodes, with_policy
        #: The address of each pod's machine, by the pod's.
        self._machines: dict[str, str] = {}
        self._login, self._namespace, self._pod, self._env = login, namespace, pod, env
        self.port = None if pod["spec"].get("hostNetwork") else manifest.PORT
        self._ports: dict[str, int] = {}
        #: The Jobs that were made before the namespace was known to be "restricted", once it is.
        self._unrestricted: set[str] | None = None

    @functools.cached_property
    def _api(self) -> Api:
        return Api(self._login)

    async def check(self) -> None:
        """Without this, a task that may create Jobs but not delete them would find out too late."""
        await self._path("pods")
        needs = [*_NEEDED, _FOR_POLICIES] if self._with_policy else _NEEDED
        allowed = await asyncio.gather(*(self._may(*needed) for needed in needs))
        if lacking := [f"{verb} {kind}" for (verb, _, kind), may in zip(needs, allowed, strict=True) if not may]:
            raise InvalidJob(f"In the namespace {self._namespace}, this task may not {', '.join(lacking)}. {_ROLE}")

    def expect_model(self, deployment: Deployment, size: int | None) -> None:
        env = {one["name"]: one.get("value") for one in self._pod["spec"]["containers"][0]["env"]} | dict(self._env)
        folder = env["AIRFLOW_LLM_CACHE_DIR"]
        if not size and is_hub_name(deployment.model):
            size = deployment.files.settings("model.safetensors.index.json").get("metadata", {}).get("total_size")
            folder = env.get("HF_HUB_CACHE") or env.get("HF_HOME") or "/root/.cache/huggingface/hub"
        if size and folder:
            manifest.ask_for_disk(self._pod, folder, int(size))

    async def submit(self, name: str, program: str, port: int) -> str:
        self._ports[name] = port
        job = manifest.job(name, self._pod, port, self.nodes)
        try:
            made = await self._api.call("POST", await self._path("jobs"), job, fieldValidation="Strict")
            await self._api.call("POST", await self._path("secrets"), manifest.secret(made, program))
            if self._with_policy:  # No engine starts until this has returned.
                await self._api.call("POST", await self._path("networkpolicies"), manifest.network_policy(made, port))
        except Refused as refusal:
            await self.remove(name)
            if re.search("exceeded quota|status unknown for quota", str(refusal)) or refusal.status == 409:
                raise Full(f"The namespace {self._namespace} has no room: {refusal}") from None
            raise InvalidJob(f"The cluster refuses the engine's Job in {self._namespace}: {refusal}") from None
        return f"the Job {self._namespace}/{name}"

    async def status(self, name: str) -> Pending | Running | Ended:
        pods = await self._pods(name)
        for pod in pods:
            refuse_sidecars(pod)
        # When one pod of a Job fails, the cluster deletes the others.
        if endings := [(pod, ended) for pod in pods if (ended := ending(pod))]:
            pod, ended = min(endings, key=lambda one: (one[1].preempted, one[1].reason == "was deleted"))
            return ended if ended.preempted else Ended(ended.reason + await self._last_words(pod), preempted=False)
        started = [pod for pod in pods if container_of(pod).get("started") and pod["status"].get("podIP")]
        running = {_rank(pod): self._whereabouts(pod, self._ports[name]) for pod in started}
        if len(running) == self.nodes:
            return Running(running)
        placed = [pod for pod in pods if pod["spec"].get("nodeName")]
        if len(pods) < self.nodes:
            status = await self._lacking_pods(name)
        else:
            late = min((pod for pod in pods if pod not in started), key=placed.__contains__)
            status = pending(late, await self._events(late["metadata"]["name"]))
        return Pending(status.reason, len(placed), running) if isinstance(status, Pending) else status

    async def refuse_open(self, node: Whereabouts, address: str, port: int) -> None:
        """The API server takes a NetworkPolicy even where nothing enforces it, so try the port from here."""
        if not self._with_policy:
            return
        # A policy always admits the pod's own machine.
        if _is_own(self._machines[node.address]) or not await opens(node.address, self.port or 0):
            log.info("This worker can't test whether the cluster enforces the NetworkPolicy on %s.", node.machine)
            return
        deadline = time.monotonic() + _POLICY_SECONDS
        while await opens(address, port):
            if time.monotonic() > deadline:
                raise InvalidJob(
                    f"This worker can connect to any port of the engine's pod on {node.machine}, despite its "
                    "NetworkPolicy, so others could read prompts or run code there. Have the cluster enforce "
                    "NetworkPolicies, and see that no other one admits more. If nobody else can reach its pods, give "
                    "the runtime trusted_network=True."
                )
            await asyncio.sleep(0.5)

    async def remove(self, name: str) -> None:
        try:
            await self._api.call("DELETE", await self._path("jobs", name), propagationPolicy="Background")
        except Refused as refusal:
            if refusal.status != 404:
                raise
        # On a node that is lost, a pod stays until the cluster gives the node up.
        deadline = time.monotonic() + 10
        while time.monotonic() < deadline and await self._pods(name):
            await asyncio.sleep(0.2)

    async def remains(self, name: str) -> bool:
        return bool(await self._pods(name) or await self._job(name))

    async def close(self) -> None:
        await self._api.close()

    def _whereabouts(self, pod: Manifest, port: int) -> Whereabouts:
        address = pod["status"]["podIP"]
        self._machines[address] = pod["status"].get("hostIP", "")
        routes = {
            "at the pod's address": functools.partial(directly, address, port),
            "through the API server": functools.partial(self._forward, pod["metadata"]["name"], port),
        }
        return Whereabouts(pod["spec"]["nodeName"], address, routes)

    async def _lacking_pods(self, name: str) -> Pending | Ended:
        if not (job := await self._job(name)):
            return Ended("was deleted", preempted=True)
        return self._adapt(name, events := await self._events(name)) or without_pod(job, events, self.nodes)

    async def _job(self, name: str) -> Any:
        try:
            return await self._api.call("GET", await self._path("jobs", name))
        except Refused as refusal:
            if refusal.status != 404:
                raise
            return None

    def _adapt(self, name: str, events: list[Manifest]) -> Ended | None:
        """Makers' images run as root, so a pod gives that up only where its namespace demands it."""
        if not any('violates PodSecurity "restricted' in event.get("message", "") for event in events):
            return None
        if self._unrestricted is None:
            self._unrestricted = set(self._ports)
            manifest.restrict(self._pod)
        return Ended('needs the settings of a "restricted" namespace', True) if name in self._unrestricted else None

    async def _path(self, kind: str, *rest: str) -> str:
        self._namespace = self._namespace or (await self._api.credentials()).namespace
        return "/".join((_APIS.get(kind, "/api/v1"), "namespaces", self._namespace, kind, *rest))

    async def _may(self, verb: str, group: str, resource: str) -> bool:
        asked = {"namespace": self._namespace, "verb": verb, "group": group, "resource": resource}
        path = "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews"
        try:
            review = await self._api.call("POST", path, {"spec": {"resourceAttributes": asked}})
        except Refused as refusal:
            raise EngineError(
                f"The API server doesn't accept this task's credentials ({refusal}). Check the Connection or "
                "kubeconfig, and that the program of its exec plugin, if it has one, works on this worker."
            ) from None
        return bool(review["status"]["allowed"])

    async def _list(self, kind: str, **selector: str) -> Any:
        return (await self._api.call("GET", await self._path(kind), **selector))["items"]

    async def _pods(self, name: str) -> Any:
        return await self._list("pods", labelSelector=f"{manifest.LABEL}={name}")

    async def _events(self, name: str) -> Any:
        return await self._list("events", fieldSelector=f"involvedObject.name={name}")

    async def _last_words(self, pod: Manifest) -> str:
        """The engine's output comes over the link. This is the agent's own, for when it couldn't start."""
        with contextlib.suppress(EngineError):
            path = await self._path("pods", pod["metadata"]["name"], "log")
            if said := (await self._api.call("GET", path, container=manifest.CONTAINER, tailLines="5")).strip():
                return f". It said: {said.rstrip('.')}"
        return ""

    @contextlib.asynccontextmanager
    async def _forward(self, pod: str, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
        try:
            async with self._api.port_forward(await self._path("pods", pod), port) as streams:
                yield streams
        except Refused as refusal:
            denied = "this task may not use pods/portforward, which the Role in the manual allows"
            raise (Forbidden(denied) if refusal.status == 403 else ConnectionError(refusal)) from None


def _rank(pod: Manifest) -> int:
    return int(pod["metadata"].get("annotations", {}).get("batch.kubernetes.io/job-completion-index", 0))


def _is_own(address: str) -> bool:
    with contextlib.suppress(OSError), socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET) as probe:
        probe.bind((address, 0))
        return True
    return False
