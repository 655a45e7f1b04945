"""A task's jobs: one, or those that ``jobs`` lists or names. A job may read what another writes."""

import graphlib
import re
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job.job import Job
from airflow_llm_provider.job.limits import LIMITS
from airflow_llm_provider.job.options import Mark
from airflow_llm_provider.modes import MODES, Mode
from airflow_llm_provider.options import check_keys

T = TypeVar("T")

# A job's summary is an XCom under the job's name, beside those of Airflow and of this provider.
_RESERVED_NAMES = {"return_value", "report", "plans", "destination", "skipmixin_key"}


def parse_jobs(arguments: Mapping[str, Any], labels: Sequence[str] = ()) -> list[Job]:
    """Return the jobs that a task's arguments describe.

    :param labels: What an error calls each entry of ``jobs``, in place of its number.
    """
    check_keys(arguments, [*Job.model_fields, "jobs"], "job")
    shared = {name: value for name, value in arguments.items() if name != "jobs"}
    entries = arguments.get("jobs")
    if entries is None:
        return [Job.parse(shared)]
    if not isinstance(entries, list | tuple | Mapping) or not entries:
        raise InvalidJob(
            "jobs must be a list of one or more mappings of a job's arguments, or a mapping of names to them."
        )
    jobs = []
    named = entries.items() if isinstance(entries, Mapping) else [(None, entry) for entry in entries]
    names = [entry.get("mode", shared.get("mode")) for _, entry in named if isinstance(entry, Mapping)]
    modes = [MODES.get(str(name or "chat"), Mode) for name in names]
    for number, (name, entry) in enumerate(named, 1):
        try:
            check_keys(entry, Job.model_fields, "job")
            job = _parse_entry(_shared_with(modes[number - 1], modes, shared), entry)
            jobs.append(job.named(_checked(name) if isinstance(entries, Mapping) else None))
        except InvalidJob as error:
            which = f"{number} of {len(entries)}" if name is None else repr(name)
            raise InvalidJob(f"{labels[number - 1] if labels else f'Job {which}'}: {error}") from None
    destinations = [job.destination for job in jobs]
    if twice := next((folder for folder in destinations if destinations.count(folder) > 1), None):
        raise InvalidJob(f"Two jobs have the destination {twice}. Give each its own.")
    upstream_jobs(jobs)
    return jobs


def shaped(entries: object, values: Sequence[T]) -> T | list[T] | dict[str, T]:
    """Give each job's value the shape that ``jobs`` has: a mapping, a list, or without ``jobs`` the one value."""
    if isinstance(entries, Mapping):
        return dict(zip(entries, values, strict=True))
    return list(values) if entries else values[0]


def upstream_jobs(jobs: Sequence[Job]) -> dict[int, list[int]]:
    """Say for each job, by position, whose results it reads. Each comes after those in the mapping."""
    upstream = {
        number: [other for other, writer in enumerate(jobs) if other != number and reads(job, writer)]
        for number, job in enumerate(jobs)
    }
    try:
        return {number: upstream[number] for number in graphlib.TopologicalSorter(upstream).static_order()}
    except graphlib.CycleError as error:
        circle = ", then ".join(jobs[number].label for number in error.args[1])
        raise InvalidJob(f"These jobs read each other's results, so none can begin: {circle}.") from None


def reads(job: Job, writer: Job) -> bool:
    if writer.preview and not job.preview:  # A preview leaves the real results alone.
        return False
    return any(_may_overlap(source, writer.destination) for source in job.source_urls)


def _may_overlap(source: str, destination: str) -> bool:
    """Whether a file, folder or glob can reach the files in a folder. Hidden folders below a source aren't read."""
    patterns, folders = source.split("/"), destination.split("/")
    for number, folder in enumerate(folders):
        if number == len(patterns) or patterns[number] == "**":
            return not any(name.startswith(("_", ".")) for name in folders[number:])
        pattern = re.sub(r"\\\[.*?\\\]|\\\?", ".", re.escape(patterns[number])).replace(r"\*", ".*")
        if patterns[number] != folder and not re.fullmatch(pattern, folder):
            return False
    return True


def _parse_entry(shared: Mapping[str, Any], entry: Mapping[str, Any]) -> Job:
    if "engine" in entry:
        raise InvalidJob("All jobs share the task's engine. Use another task for another engine.")
    if limit := next((name for name in LIMITS if name in entry), None):
        raise InvalidJob(f"All jobs share the task's {limit}. Set it beside jobs, and not in one of them.")
    merged = {name: {**(shared.get(name) or {}), **(entry.get(name) or {})} for name in Job.marked(Mark.MERGED)}
    return Job.parse({**shared, **entry, **merged})


def _shared_with(mode: type[Mode], modes: list[type[Mode]], shared: Mapping[str, Any]) -> dict[str, Any]:
    """Leave out what only the other jobs' modes take. What none of them takes stays, and so is refused."""
    theirs = {name for other in modes for name in other.arguments} - mode.arguments
    kept = {name: value for name, value in shared.items() if name not in theirs}
    if isinstance(sampling := shared.get("sampling"), Mapping):
        kept["sampling"] = {
            name: value
            for name, value in sampling.items()
            if mode.takes_sampling(name) or not any(other.takes_sampling(name) for other in modes)
        }
    return kept


def _checked(name: object) -> str:
    if not isinstance(name, str) or not name.strip() or len(name) > 200:
        raise InvalidJob("A job's name must be text of at most 200 characters. In a job file, put it in quotes.")
    if name in _RESERVED_NAMES or name.startswith("_"):
        raise InvalidJob(
            f"The task's own XComs use {', '.join(sorted(_RESERVED_NAMES))} and '_...'. Choose another name."
        )
    return name
