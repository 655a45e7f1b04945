"""What the doctor has found, in words. It holds no variable, Connection, prompt or answer."""

import platform
from collections.abc import Iterator
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

from airflow_llm_provider.models.weights import is_hub_name
from airflow_llm_provider.runtimes.base import Servable
from airflow_llm_provider.runtimes.local.traces import Traces

# The driver's own use of a device varies by a few MiB. A process that has only opened it takes hundreds.
_SLACK_MIB = 64


@dataclass(frozen=True)
class Finding:
    #: None if it couldn't be checked.
    passed: bool | None
    text: str

    def __str__(self) -> str:
        verdict = {True: "ok", False: "FAILED", None: "not checked"}[self.passed]
        return f"{verdict:13}" + self.text.replace("\n", "\n" + " " * 13)


@dataclass
class Report:
    engine: Servable
    engine_version: str | None = None
    findings: list[Finding] = field(default_factory=list)

    @property
    def failures(self) -> int:
        return sum(finding.passed is False for finding in self.findings)

    def add(self, passed: bool | None, text: str) -> None:
        self.findings.append(Finding(passed, text))

    def __str__(self) -> str:
        engine, model = self.engine, str(self.engine.model)
        inner = getattr(engine.runtime, "runtime", None)
        facts = {
            "Provider": f"{version('airflow-llm-provider')}, on Python {platform.python_version()}",
            "Worker": f"{platform.system()} {platform.release()}, {platform.machine()}",
            "Engine": f"{engine.kind} {self.engine_version or ''}".strip(),
            "Model": model if is_hub_name(model) else "a folder",
            "Runtime": engine.runtime.kind + (f", with {inner.kind}" if inner else ""),
            "Replica": f"tensor_parallel={engine.tensor_parallel}, nodes={engine.nodes}",
        }
        return "\n".join([*(f"{name:13}{fact}" for name, fact in facts.items()), "", *map(str, self.findings)])


def judge(held: Traces, left: Traces) -> Iterator[Finding]:
    """Compare what an engine held on one node with what is left there."""
    on, count = f"On {held['machine']},", len(held["processes"])
    if left["processes"] is None:
        yield Finding(None, f"{on} the engine's processes can't be seen from a new place. A pod's end with it.")
    elif left["processes"]:
        yield Finding(False, f"{on} processes of the engine were still running: {', '.join(left['processes'])}.")
    else:
        yield Finding(True, f"{on} the engine's {count} processes are gone.")
    if held["container"]:
        state = "was still there" if left["container"] else "is gone"
        yield Finding(not left["container"], f"{on} the container {held['container']} {state}.")
    if held["leases"]:
        state = f"{len(left['leases'])} of them were still leased" if left["leases"] else "other tasks can lease them"
        yield Finding(not left["leases"], f"{on} the task had {len(held['leases'])} device(s), and {state}.")
    if not held["gpus"]:
        why = {"cpu": "the engine ran on the CPU", "tpu": "a TPU doesn't report it", "gpu": "nvidia-smi gives none"}
        yield Finding(None, f"{on} there is no figure for device memory, since {why[held['accelerator']]}.")
    for uuid, gpu in held["gpus"].items():
        named = f"{on} GPU {gpu['index']} ({gpu['name']}, driver {gpu['driver']})"
        yield _memory(named, held["before"].get(uuid), gpu, left["gpus"].get(uuid))


def _memory(named: str, before: Any, loaded: Any, after: Any) -> Finding:
    if not (before and after):
        return Finding(None, f"{named} was not seen both before and after, since the cluster granted another.")
    used = f"{named} had {before['used']:,} MiB in use before, {loaded['used']:,} with the engine, and "
    used += f"{after['used']:,} after the kill."
    if after["used"] > before["used"] + _SLACK_MIB:
        return Finding(False, f"{used} Unless another program has started on it, that has leaked. See nvidia-smi.")
    if loaded["used"] <= before["used"] + _SLACK_MIB:
        return Finding(False, f"{used} So the engine didn't use it. Check that it was installed for this GPU.")
    return Finding(True, used)
