"""What an engine holds on its machine, and what is left of that later. Everything here blocks."""

import contextlib
import os
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from airflow_llm_provider.runtimes.local import guardian
from airflow_llm_provider.runtimes.local.daemon import Daemon
from airflow_llm_provider.runtimes.local.devices import Lease
from airflow_llm_provider.runtimes.local.state import Lock, private_folder

#: Plain values, which can be sent to another machine.
Traces = Mapping[str, Any]


def processes_of(guardian_pid: int, scratch: Path) -> set[guardian.Identity]:
    """Find an engine's guardian, all that descends from it, and all that has inherited the engine's mark."""
    own = {process for process in guardian.processes() if process[0] == guardian_pid}
    return guardian.family(own | guardian.marked(scratch))


def is_frozen(guardian_pid: int) -> bool:
    """Say whether a process below this guardian is stopped, or in a wait that nothing can interrupt."""
    for pid, _ in guardian.family(set(), guardian_pid):
        with contextlib.suppress(OSError, IndexError):
            if Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[0] in b"TtD":
                return True
    return False


def take_traces(lease: Lease, processes: set[guardian.Identity], container: str | None) -> Traces:
    uuids, numbers = {device.uuid for device in lease.devices} - {""}, set(map(str, lease.numbers))
    gpus = _gpus() if lease.accelerator == "gpu" else {}
    return {
        "namespace": _namespace(),
        "processes": sorted(processes),
        "container": container,
        "accelerator": lease.accelerator,
        "leases": {device.uuid: lock.read() for device, lock in zip(lease.devices, lease.locks, strict=False)},
        # A cluster names the devices that it grants by their numbers alone.
        "gpus": {uuid: gpu for uuid, gpu in gpus.items() if (uuid in uuids if uuids else gpu["index"] in numbers)},
    }


def what_is_left(traces: Traces) -> Traces:
    """The processes are None if they were in another pod, or can't be seen from here for a like reason."""
    visible = traces["namespace"] == _namespace()
    return {
        "processes": describe(guardian.family(set(map(tuple, traces["processes"])))) if visible else None,
        "container": bool(traces["container"]) and Daemon("this machine").has_container(traces["container"]),
        "leases": [uuid for uuid, holder in traces["leases"].items() if _is_held(uuid, holder)],
        "gpus": {uuid: gpu for uuid, gpu in _gpus().items() if uuid in traces["gpus"]} if traces["gpus"] else {},
    }


def clear(traces: Traces) -> None:
    """End what is left."""
    if traces["namespace"] == _namespace():
        guardian.end_all(set(map(tuple, traces["processes"])), None, grace=0)
    guardian.sweep(private_folder())


def describe(processes: set[guardian.Identity]) -> Sequence[str]:
    """Give each process's id and name. Its command line may hold what a bug report shouldn't."""
    names = dict.fromkeys(sorted(pid for pid, _ in processes), "")
    for pid in names:
        with contextlib.suppress(OSError):
            names[pid] = f" ({Path(f'/proc/{pid}/comm').read_text().strip()})"
    return [f"{pid}{name}" for pid, name in names.items()]


def _namespace() -> str:
    with contextlib.suppress(OSError):
        return os.readlink("/proc/self/ns/pid") + os.uname().nodename
    return ""


def _is_held(uuid: str, holder: str) -> bool:
    """Another task may have taken the device since, which shows as well as a free lock that it came back."""
    with Lock(uuid) as lock:
        return lock.read() == holder and (not lock.take() or os.path.exists(holder.partition("\n")[2]))


def _gpus() -> dict[str, dict[str, Any]]:
    """Ask nvidia-smi, which a pod with GPUs has too. GKE mounts it in a folder of its own."""
    command = ["nvidia-smi", "--query-gpu=uuid,index,memory.used,driver_version,name", "--format=csv,noheader,nounits"]
    env = {**os.environ, "PATH": os.pathsep.join([*os.get_exec_path(), "/usr/local/nvidia/bin"])}
    try:
        said = subprocess.run(command, env=env, capture_output=True, text=True, timeout=60, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return {}
    rows = (row for line in said.splitlines() if len(row := line.split(", ", 4)) == 5 and row[2].isdecimal())
    return {
        uuid: {"index": index, "used": int(used), "driver": driver, "name": name}
        for uuid, index, used, driver, name in rows
    }
