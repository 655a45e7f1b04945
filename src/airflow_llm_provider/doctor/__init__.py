"""Proves on the user's own machines that no engine outlives its task: it starts one, kills the task, and looks."""

import asyncio
import contextlib
import inspect
import json
import logging
import pickle
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

from airflow_llm_provider.doctor.aftermath import Aftermath
from airflow_llm_provider.doctor.report import Report
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import Job
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.runtimes.local import guardian
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Login, Request

log = logging.getLogger(__name__)

# The task needs our modules' folders. In PYTHONPATH they would reach the engine too, and hide its own packages.
_TASK = f"import sys; sys.path[:] = sys.argv[1:]; from {__name__}.task import main; main()"


async def doctor(jobs: Sequence[Job], logins: Mapping[str, Login], patience: float) -> Report:
    """Check the first replica of the jobs' engine. Their sources and destinations are not touched.

    :param patience: The seconds after the kill within which everything must be back.
    """
    engine, modes = jobs[0].engine, [job.make_mode() for job in jobs]
    weights = await off_loop(engine.runtime.identify, Deployment(engine, logins))
    deployment = Deployment(engine, logins, weights, frozenset(job.mode for job in jobs), [it.sampling for it in modes])
    report = Report(engine)
    async with _task(deployment, [probe for mode in modes for probe in mode.probes()]) as (task, seen):
        if "error" in seen:
            report.add(False, f"The engine didn't answer. {seen['error']}")
            return report
        report.engine_version = seen["version"]
        report.add(True, f"The engine answered a short request, {seen['seconds']:.0f} s after the task began.")
        if not seen["owned"]:
            report.add(None, "This runtime starts nothing, so there is nothing that a kill could leave behind.")
            return report
        children = await off_loop(guardian.family, set(), task.pid)
        log.info("Killing the task with SIGKILL.")
        task.kill()
        aftermath = Aftermath(deployment, report, time.monotonic(), patience)
        await off_loop(task.wait)
    await aftermath.examine(children, seen["place"], seen["nodes"])
    return report


@contextlib.asynccontextmanager
async def _task(
    deployment: Deployment, probes: Sequence[Request]
) -> AsyncIterator[tuple["subprocess.Popen[bytes]", dict[str, Any]]]:
    """Start the task, and give it with its first word. It gets its secrets through a pipe."""
    given = _pickled(deployment, probes)
    task = subprocess.Popen(  # noqa: ASYNC220
        [sys.executable, "-P", "-c", _TASK, *sys.path],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        start_new_session=True,
        bufsize=0,
    )
    assert task.stdin
    assert task.stdout
    try:
        await off_loop(task.stdin.write, given)
        said = await off_loop(task.stdout.readline)
        yield task, json.loads(said) if said else {"error": "Its task failed, as the log above shows."}
    finally:
        task.stdin.close()
        await asyncio.shield(off_loop(task.wait))
        task.stdout.close()


def _pickled(deployment: Deployment, probes: Sequence[Request]) -> bytes:
    """The files of the engine's and the runtime's classes come first, since a Dag file can't be imported by name."""
    classes = type(deployment.engine), type(deployment.engine.runtime)
    try:
        files = {one.__module__: inspect.getfile(one) for one in classes}
        return pickle.dumps(files) + pickle.dumps((deployment, probes))
    except (pickle.PicklingError, AttributeError, TypeError) as error:
        raise InvalidJob(
            f"The doctor can't pass the engine to a task of its own: {error}. Define the classes and functions that "
            "the engine and its runtime use at the top level of their files."
        ) from None
