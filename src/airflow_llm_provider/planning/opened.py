"""A job with its source and its destination opened, before anything has been read."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from airflow_llm_provider.checkpoint.destination import COPIES, Destination
from airflow_llm_provider.job import Job, upstream_jobs
from airflow_llm_provider.memory import give_large_buffers_back
from airflow_llm_provider.modes import Mode
from airflow_llm_provider.modes.prompts.reader import columns_named
from airflow_llm_provider.modes.user_code import code_stamp
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.sources.base import Source
from airflow_llm_provider.sources.opening import Surroundings, open_source
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.types import Login, RunInfo

Logins = Mapping[str, Login]


@dataclass(frozen=True, eq=False, kw_only=True)
class OpenJob:
    job: Job
    logins: Logins
    run: RunInfo
    source: Source
    destination: Destination
    #: The source's store, and the destination's.
    inputs: Storage
    outputs: Storage
    #: The stamp of the user's code. It is taken before any row runs, since that code may change its own values.
    code: str
    #: The jobs of the same task whose results this one reads.
    upstream: tuple[OpenJob, ...]
    #: False for a check or an estimate, which leaves the destination as it is.
    writes: bool
    #: A source that is slow to count sets this when it has found a row to ask, and is nearly done.
    nearly_described: threading.Event

    def mode(self, schema: pa.Schema) -> Mode:
        return self.job.make_mode(schema, self.inputs)


def open_jobs(jobs: Sequence[Job], logins: Logins, run: RunInfo | None = None, *, writes: bool = True) -> list[OpenJob]:
    """Open a task's jobs. They share their stores, so that an outage is waited out once for them all."""
    give_large_buffers_back()
    run, opened = run or RunInfo.new(), dict[int, OpenJob]()
    conn_ids = {conn_id for job in jobs for conn_id in (job.source_conn_id, job.destination_conn_id)}
    stores = {conn_id: Storage(logins.get(conn_id or "")) for conn_id in conn_ids}
    for number, upstream in upstream_jobs(jobs).items():
        job, others = jobs[number], tuple(opened[other] for other in upstream)
        inputs, outputs = stores[job.source_conn_id], stores[job.destination_conn_id]
        for url in job.source_urls:
            inputs.check(url)
        outputs.check(job.destination)
        nearly_described = threading.Event()
        surroundings = Surroundings(
            storage=inputs,
            logins=logins,
            csv=job.csv,
            columns=columns_named(job),
            copies=join(job.folder, COPIES),
            copies_storage=outputs,
            scratch_only=not writes,
            first_rows=job.preview,
            tokenizer=Deployment(job.engine, logins, job.engine.revision).endpoint(),
            previews={other.job.destination: other.job.folder for other in others if other.job.preview},
            nearly_described=nearly_described.set,
        )
        opened[number] = OpenJob(
            job=job,
            logins=logins,
            run=run,
            source=open_source(job.source, surroundings),
            destination=Destination(outputs, job.folder),
            inputs=inputs,
            outputs=outputs,
            code=code_stamp(job),
            upstream=others,
            writes=writes,
            nearly_described=nearly_described,
        )
    return [opened[number] for number in range(len(jobs))]
