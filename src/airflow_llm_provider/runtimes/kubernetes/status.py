"""Says in words what a pod's status and events mean, and raises where waiting can't help."""

import re
from collections.abc import Sequence
from typing import Any

from kubernetes.utils import parse_quantity

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.far.program import TRY_AGAIN
from airflow_llm_provider.runtimes.far.site import Ended, Pending
from airflow_llm_provider.runtimes.kubernetes.manifest import CONTAINER, Manifest

_NO_SUCH_IMAGE = re.compile(
    r"not found|manifest unknown|unauthorized|denied|forbidden|authoriz|no match|no such host", re.I
)
_MAY_PASS = re.compile(
    r"timeout|timed out|deadline|connection re|\bEOF\b|temporar|misbehaving|\b(429|50[0-4]) [A-Z]|toomanyrequests"
    r"|status unknown for quota|failed to reserve container name|serviceaccount \"default\" not found",
    re.I,
)
_DISK = re.compile(r"ephemeral|DiskPressure|EmptyDir volume|inodes", re.I)
# The kubelet pauses for twice as long after each, so these take about five minutes.
_MOST_PULLS = 6
_QUOTA = re.compile(r"exceeded quota: .*requested: (\S+), used: \S+, limited: (\S+)")
_NO_PYTHON = re.compile(r"python3.*(executable file not found|no such file)")


def without_pod(job: Manifest, events: Sequence[Manifest], nodes: int = 1) -> Pending | Ended:
    """Explain a Job that lacks a pod."""
    if job.get("status", {}).get("failed") or _condition(job, "Failed") or _condition(job, "FailureTarget"):
        return Ended("lost its pod, which was deleted or evicted", preempted=True)
    if job["spec"].get("suspend"):
        return Pending("its Job is suspended, as by a queue such as Kueue")
    if not (refusal := _latest([event for event in events if event.get("reason") == "FailedCreate"])):
        return Pending("its Job has no pod yet")
    if quota := _QUOTA.search(refusal):
        asked, limits = (dict(pair.split("=") for pair in part.split(",")) for part in quota.groups())
        if any(nodes * parse_quantity(asked[it]) > parse_quantity(limits[it]) for it in asked.keys() & limits.keys()):
            what = "The pod alone is" if nodes == 1 else f"One replica's {nodes} pods are"
            raise InvalidJob(f"{what} above the namespace's quota. Ask for less, or raise it. {refusal}")
    elif re.search("is forbidden|is invalid|denied the request", refusal) and not _MAY_PASS.search(refusal):
        raise InvalidJob(f"The cluster refuses the engine's pod. Change the runtime's options to suit. {refusal}")
    return Pending(refusal)


def refuse_sidecars(pod: Manifest) -> None:
    if added := [one["name"] for one in pod["spec"]["containers"] if one["name"] != CONTAINER]:
        raise InvalidJob(
            f"The cluster has added the container {added[0]!r} to the engine's pod, which would keep its accelerators "
            "if the task were lost. In pod_template's metadata, have the mesh inject a native sidecar or none, as "
            "with Istio's label sidecar.istio.io/inject: 'false' or Linkerd's annotation linkerd.io/inject: disabled."
        )


def ending(pod: Manifest) -> Ended | None:
    """Say how the pod ended, if it has or is about to."""
    status, end = pod["status"], container_of(pod).get("state", {}).get("terminated")
    if end and end.get("reason") == "OOMKilled" and not pod["metadata"].get("deletionTimestamp"):
        return Ended("was killed for lack of memory (OOMKilled). Raise the runtime's memory", preempted=False)
    disruption = _condition(pod, "DisruptionTarget")
    if _DISK.search(said := status.get("message") or disruption.get("message", "")):
        advice = "Give the model room: mount a volume for it in pod_template, or use nodes with larger disks."
        return Ended(f"was evicted for lack of disk ({said.strip()})", preempted=bool(disruption), advice=advice)
    if disruption:
        return Ended(f"was evicted ({disruption.get('message') or disruption.get('reason')})", preempted=True)
    if pod["metadata"].get("deletionTimestamp"):
        return Ended("was deleted", preempted=True)
    if status.get("reason") and status.get("phase") == "Failed":
        # The kubelet gives this reason without the condition above when the pod passed a limit of its own.
        own_fault = status["reason"] in ("Evicted", "DeadlineExceeded")
        return Ended(f"was stopped by its node ({status.get('message') or status['reason']})", not own_fault)
    if end:
        if _NO_PYTHON.search(end.get("message", "")):
            raise InvalidJob(
                f"The image {pod['spec']['containers'][0]['image']} has no python3 on its PATH. The provider needs "
                "Python 3.10 or later beside the engine, to stop it if the task is lost. Use an image that has both."
            )
        said = f" ({end['message']})" if end.get("message") else ""
        return Ended(f"ended with status {end['exitCode']}{said}", preempted=end["exitCode"] in (0, TRY_AGAIN))
    if status.get("phase") == "Failed":
        failed = [one["name"] for one in status.get("initContainerStatuses", []) if "terminated" in one["state"]]
        return Ended(f"failed in its init container {failed[-1]}" if failed else "failed", preempted=False)
    return None


def pending(pod: Manifest, events: Sequence[Manifest]) -> Pending:
    """Explain a pod that isn't running yet."""
    if not (node := pod["spec"].get("nodeName")):
        scheduled = _condition(pod, "PodScheduled", "False")
        scaling = _latest([event for event in events if "ScaleUp" in event.get("reason", "")])
        return Pending(f"no node fits its pod yet. {scheduled.get('message', '')} {scaling}".strip())
    for container in (*pod["status"].get("initContainerStatuses", []), *pod["status"].get("containerStatuses", [])):
        waiting = container.get("state", {}).get("waiting", {})
        reason, message = waiting.get("reason", ""), waiting.get("message", "")
        if "Image" in reason:
            said = f"The image {container['image']} can't be pulled: {message.rstrip('.')}."
            if reason == "InvalidImageName":
                raise InvalidJob(f"{said} Check its name.")
            # The pod holds its devices meanwhile.
            tries = sum(event.get("count", 1) for event in events if "Failed to pull" in event.get("message", ""))
            final = _NO_SUCH_IMAGE.search(message) and not _MAY_PASS.search(message.replace(container["image"], ""))
            if reason == "ErrImageNeverPull" or final or tries >= _MOST_PULLS:
                raise EngineError(
                    f"{said} Check its name and tag. A private one needs imagePullSecrets in pod_template."
                )
            return Pending(said, holding=1)
        if reason.startswith("CreateContainer") and not _MAY_PASS.search(message):
            raise EngineError(f"The container {container['name']} can't be made: {message}. Check pod_template.")
    slow = [event for event in events if re.match("Pulling|Failed(?!Scheduling)", event.get("reason", ""))]
    return Pending(f"its pod is starting on the node {node}. {_latest(slow)}".strip(), holding=1)


def container_of(pod: Manifest) -> Manifest:
    return next((one for one in pod["status"].get("containerStatuses", []) if one["name"] == CONTAINER), {})


def _condition(thing: Manifest, kind: str, status: str = "True") -> Manifest:
    conditions: list[Manifest] = thing.get("status", {}).get("conditions") or []
    return next((one for one in conditions if (one["type"], one["status"]) == (kind, status)), {})


def _latest(events: Sequence[Manifest]) -> str:
    def when(event: Manifest) -> Any:
        return event.get("lastTimestamp") or event.get("eventTime") or ""

    # Each try at making a pod gives it another name, which would make the same reason look new.
    return re.sub(r'pods "[^"]+"', "the pod", sorted(events, key=when)[-1].get("message", "")) if events else ""
