"""A suite ends when its longest answer does, so the rows whose answers will be longest are sent first.

Rows get a *rank*, and the highest goes first. There are few ranks, and the rows of each are still sorted by prompt.
"""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import pyarrow.compute as pc

from airflow_llm_provider.errors import InvalidJob, NotFound
from airflow_llm_provider.evals.history import History
from airflow_llm_provider.evals.suite.spec import Planned, Suite
from airflow_llm_provider.job import Job
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login

#: A row keeps its place among those that share its prefix, unless its answer has at least this many tokens, and takes
#: longer than reading its prompt again would. An engine reads at least this many tokens while it writes one.
_SHORTEST, _READ_FOR_ONE_WRITTEN = 32, 20


@dataclass(frozen=True)
class Ranks:
    """The ranks of one job's rows."""

    by_row_id: Mapping[str, int] = field(default_factory=dict)
    of_others: int = 0

    def __call__(self, row_id: str) -> int:
        return self.by_row_id.get(row_id, self.of_others)

    @property
    def highest(self) -> int:
        return max(self.by_row_id.values(), default=self.of_others)


def longest_first(suite: Suite, plan: Sequence[Planned], logins: Mapping[str, Login]) -> list[Job]:
    """Return the suite's jobs with their ranks, and the job with the longest answer first."""
    storage = Storage(logins.get(suite.place.destination_conn_id or ""))
    past = History.read(storage, suite.place, suite=True)
    runs = [*reversed(past.earlier), *filter(None, [past.baseline]), *past.others.values()]

    def ranks_of(name: str, job: Job) -> Ranks:
        if not (limit := job.make_mode().sampling.get("max_tokens")):
            return Ranks()
        if last := next((run for run in runs if run.benchmark(name)), None):
            with contextlib.suppress(InvalidJob, NotFound):  # Its answers may have been deleted.
                return _by_lengths(storage, last.url + job.destination.removeprefix(suite.destination), job)
        return Ranks(of_others=_rank(limit if name in suite.plain_jobs else _limit_of_task(storage, job)))

    ranked = [(job, ranks_of(planned["name"], job)) for planned in plan for job in suite.jobs([planned])]
    return [job.ranked(ranks) for job, ranks in sorted(ranked, key=lambda pair: -pair[1].highest)]


def _by_lengths(storage: Storage, url: str, job: Job) -> Ranks:
    """A row's samples are sent together, so the longest of them counts."""
    names = [f"{job.column_prefix}{name}" for name in ("row_id", "completion_tokens", "prompt_tokens")]
    table = read_table(FileSource(storage, [url]), names).rename_columns(["id", "written", "read"])
    written = pc.field("written")
    table = table.filter((written >= _SHORTEST) & (written * _READ_FOR_ONE_WRITTEN >= pc.field("read")))
    longest = table.group_by("id").aggregate([("written", "max")])
    return Ranks(dict(zip(longest["id"].to_pylist(), map(_rank, longest["written_max"].to_pylist()), strict=True)))


def _limit_of_task(storage: Storage, job: Job) -> int:
    """Return the most tokens that a request of one of the harness's tasks allows."""
    samplings = read_table(FileSource(storage, job.source_urls), ["sampling"])["sampling"].unique()
    return int(max(json.loads(each)["max_tokens"] for each in samplings.to_pylist()))


def _rank(tokens: int) -> int:
    """Answers of one rank differ in length by less than half."""
    return 1 + int(2 * math.log2(tokens / _SHORTEST)) if tokens >= _SHORTEST else 0
