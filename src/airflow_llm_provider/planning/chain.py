"""A job that reads the results of another job in its task is checked early, and planned once that one has succeeded."""

from collections.abc import Sequence

import pyarrow as pa

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import Job, upstream_jobs
from airflow_llm_provider.planning.opened import OpenJob
from airflow_llm_provider.planning.planned import PlannedJob


def refuse_chains(jobs: Sequence[Job]) -> None:
    for number, upstream in upstream_jobs(jobs).items():
        if upstream:
            raise InvalidJob(
                f"A group plans all its jobs at once, but {jobs[number].label} reads the results of "
                f"{jobs[upstream[0]].label}. Put it in a second group, or run both in one BatchInferenceOperator."
            )


def check_chains(opened: Sequence[OpenJob], planned: Sequence[PlannedJob | None]) -> None:
    """Check each job's columns against those that its upstream jobs will write."""
    written = {one.job.destination: one.columns.schema for one in planned if one and one.plan.schema}
    for number in upstream_jobs([one.job for one in opened]):
        job, upstream = opened[number].job, [other.job for other in opened[number].upstream]
        folders = [other.destination for other in upstream]
        # A job that reads other files too may find its columns there.
        if isinstance(job.source, list) and set(job.source) <= set(folders) <= written.keys():
            schema = pa.schema({field.name: field for folder in folders for field in written[folder]}.values())
            try:
                (mode := opened[number].mode(schema)).check_columns()
                written[job.destination] = ResultColumns(job, mode, schema).schema
            except InvalidJob as error:
                raise InvalidJob(f"The results of {upstream[0].label} don't suit {job.label}. {error}") from None
