"""Looks at the worker, the cluster and the engine's machines after the kill, and then clears away what is left."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from airflow_llm_provider.doctor.report import Report, judge
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.runtimes.far import FarRuntime
from airflow_llm_provider.runtimes.far.site import Site
from airflow_llm_provider.runtimes.local import guardian, traces
from airflow_llm_provider.runtimes.local.traces import Traces
from airflow_llm_provider.threads import all_of, off_loop

log = logging.getLogger(__name__)

# On a busy cluster, another job may have taken the node.
_VISIT_SECONDS = 120


@dataclass
class Aftermath:
    deployment: Deployment
    report: Report
    killed_at: float
    patience: float

    async def examine(self, children: set[guardian.Identity], place: str | None, nodes: Sequence[Traces]) -> None:
        """:param children: The processes that the task had on the worker."""
        await all_of(self._children(children), *([self._unless_unseen(place, self._place(place))] if place else []))
        for machine in dict.fromkeys(node["machine"] for node in nodes):
            on_it = [node for node in nodes if node["machine"] == machine]
            await self._unless_unseen(machine, self._machine(machine, on_it))
        if not nodes:
            self.report.add(None, "This runtime starts its engine in its own way, so its machines weren't seen.")
        # Not after Ctrl-C, when these may be the very processes that are removing a container or a place.
        await off_loop(guardian.end_all, children, None, 0)

    async def _unless_unseen(self, name: str, look: Awaitable[None]) -> None:
        try:
            await look
        except ProviderError as error:
            self.report.add(None, f"{name} could not be looked at after the kill. {error}")

    async def _children(self, children: set[guardian.Identity]) -> None:
        if left := await self._until_none(lambda: off_loop(guardian.family, children)):
            names = ", ".join(traces.describe(left))
            self.report.add(False, f"{self._after} the kill, the task's children still ran on this worker: {names}.")
        else:
            self.report.add(True, f"{self._after} the kill, the task had no process left on this worker.")

    async def _place(self, name: str) -> None:
        runtime = self.deployment.engine.runtime
        assert isinstance(runtime, FarRuntime)
        async with runtime.fleet_for(self.deployment) as fleet:
            site: Site = fleet.sites[0]
            if await self._until_none(lambda: site.remains(name)):
                self.report.add(False, f"{self._after} the kill, the {site.noun} {name} was still there.")
                with contextlib.suppress(ProviderError):
                    await site.remove(name)
            else:
                self.report.add(True, f"{self._after} the kill, the {site.noun} {name} was gone.")

    async def _machine(self, machine: str, nodes: Sequence[Traces]) -> None:
        async with self._visit(machine) as call:
            for held in nodes:
                while True:
                    late = time.monotonic() > self.killed_at + self.patience
                    findings = list(judge(held, await call("what_is_left", traces=held)))
                    if late or all(finding.passed is not False for finding in findings):
                        break
                    await asyncio.sleep(0.5)
                self.report.findings += findings
            for held in nodes:
                await call("clear", traces=held)

    @contextlib.asynccontextmanager
    async def _visit(self, machine: str) -> AsyncIterator[Callable[..., Awaitable[Any]]]:
        """Give a way to call the functions of ``traces`` on that machine."""
        runtime = self.deployment.engine.runtime
        if not isinstance(runtime, FarRuntime):
            yield lambda function, **arguments: off_loop(getattr(traces, function), **arguments)
            return
        runtime = replace(runtime, pending_timeout=min(runtime.pending_timeout, _VISIT_SECONDS))
        async with runtime.fleet_for(self.deployment, only_on=machine) as fleet:
            yield (await fleet.tenancy("The doctor", fleet.sites[0]).place()).nodes[0].call

    async def _until_none(self, find: Callable[[], Awaitable[Any]]) -> Any:
        while (found := await find()) and time.monotonic() < self.killed_at + self.patience:
            await asyncio.sleep(0.2)
        return found

    @property
    def _after(self) -> str:
        return f"{time.monotonic() - self.killed_at:.1f} s after"
