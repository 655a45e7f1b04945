"""A job, with all that the stages of its run share."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NoReturn, TypeVar

import pyarrow as pa

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.plan import Plan
from airflow_llm_provider.errors import JobsFailed, Paused, ProviderError
from airflow_llm_provider.job import Job
from airflow_llm_provider.modes import Mode
from airflow_llm_provider.modes.prompts.reader import columns_named
from airflow_llm_provider.planning.fingerprint import PromptStamp
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.sources.opening import AnySource
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import Login, RunInfo

if TYPE_CHECKING:
    from airflow_llm_provider.planning.reading import RenderedPart


log = logging.getLogger(__name__)

T = TypeVar("T")


class JobContext:
    def __init__(self, job: Job, logins: Mapping[str, Login], run: RunInfo | None = None) -> None:
        self.job, self._logins, self.run = job, logins, run or RunInfo.new()
        self.prompt = PromptStamp(job)
        self.inputs = Storage(logins.get(job.source_conn_id or ""))
        self._results = Storage(logins.get(job.destination_conn_id or ""))
        for url in job.source_urls:
            self.inputs.check(url)
        self._results.check(job.destination)
        self.source = AnySource(self.inputs, job.source, job.csv, columns_named(job), logins)
        self.destination = Destination(self._results, job.folder)
        #: Planning sets this, unless the job is skipped for want of rows.
        self.plan: Plan | None = None
        #: For each worker, the rows of the parts that it had left to make when the job was planned.
        self.rows_left: list[int] = []
        #: Planning sets this to the numbers of the shards that have rows left to answer. Only its own task knows them.
        self.pending_shards: set[int] | None = None
        #: Planning renders the first part to check it, and leaves it here for the worker.
        self.first_part: RenderedPart | None = None
        #: Planning sets this to what the runtime says of the model's weights.
        self.weights: str | None = None
        #: The jobs of the same task whose results this one reads.
        self.upstream: list[JobContext] = []
        self.failure: ProviderError | None = None
        self.ended = asyncio.Event()
        self._modes: list[Mode] = []

    def mode(self, schema: pa.Schema) -> Mode:
        self._modes.append(mode := self.job.make_mode(schema, self.inputs))
        return mode

    def deployment(self) -> Deployment:
        return Deployment(self.job.engine, self._logins, self.plan.weights if self.plan else self.weights)

    def follow(self, upstream: list[JobContext]) -> None:
        """Read these jobs' results. A preview reads those of their previews."""
        self.upstream = upstream
        if previews := {other.job.destination: other.job.folder for other in upstream if other.job.preview}:
            urls = [previews.get(url, url) for url in self.job.source_urls]
            self.source = AnySource(self.inputs, urls, self.job.csv, columns_named(self.job), self._logins)

    async def watch_prompt_function(self) -> NoReturn:
        """Fail once the job's prompt function has been working on one row for ``stall_timeout``."""
        seen, since, limit = None, 0.0, self.job.stall_timeout
        while True:
            await asyncio.sleep(min(1, limit / 4))
            if (row := next((mode.rendering for mode in self._modes if mode.rendering), None)) is not seen:
                seen, since = row, time.monotonic()
            elif row and time.monotonic() - since > limit:
                raise ProviderError(
                    f"The prompt function has not returned for stall_timeout, {limit:g} s, on the row {row}. "
                    "Finished rows are kept. Mend the function, or raise stall_timeout if it is only slow."
                )

    @contextlib.contextmanager
    def keeping_failure(self) -> Iterator[None]:
        """Keep this job's failure for ``raise_failures``, so that the task's other jobs can still run."""
        try:
            yield
        except ProviderError as error:
            self.failure = error
            if not isinstance(error, Paused):
                log.info("There is a failure in %s: %s", self.job.label, str(error).partition("\n")[0])
        finally:  # Threads that the run has left behind stop retrying.
            self.inputs.give_up()
            self._results.give_up()
            self.ended.set()


async def watched(contexts: Sequence[JobContext], work: Awaitable[T]) -> T:
    """Await work that renders these jobs' prompts, which a prompt function could hold up for ever."""
    return await first_of(work, *(each.watch_prompt_function() for each in contexts if callable(each.job.prompt)))


def raise_failures(contexts: Sequence[JobContext]) -> None:
    failures = {context: context.failure for context in contexts if context.failure}
    if len(contexts) == len(failures) == 1:
        raise failures.popitem()[1]
    if failures:
        listed = "".join(f"\n- {each.job.name or each.job.folder}: {error}" for each, error in failures.items())
        reasons = {each.job.folder: str(error) for each, error in failures.items()}
        combined = JobsFailed(f"{len(failures)} of {len(contexts)} jobs failed:{listed}", reasons)
        combined.retryable = any(error.retryable for error in failures.values())
        raise combined
