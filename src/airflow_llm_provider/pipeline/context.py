"""A job with its stores open."""

from __future__ import annotations

from collections.abc import Mapping

from airflow_llm_provider.job import Job
from airflow_llm_provider.pipeline.prompts.stamp import PromptStamp
from airflow_llm_provider.pipeline.results.destination import Destination
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Login


class Context:
    def __init__(self, job: Job, logins: Mapping[str, Login]) -> None:
        self.job = job
        self.prompt = PromptStamp(job)
        self.source = Storage(logins.get(job.source_conn_id or ""))
        results = self._results = Storage(logins.get(job.destination_conn_id or ""))
        for url in job.source:
            self.source.check(url)
        results.check(job.destination)
        self.destination = Destination(results, job.folder)

    def give_up(self) -> None:
        """End the retries of threads that the run has left behind."""
        self.source.give_up()
        self._results.give_up()
