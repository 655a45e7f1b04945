"""A job that reads the results of another job in its task is checked early, and planned once that one has succeeded."""

from collections.abc import Sequence

import pyarrow as pa

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import upstream_jobs
from airflow_llm_provider.planning.context import JobContext


def link_jobs(contexts: Sequence[JobContext]) -> list[JobContext]:
    """Tell each job whose results it reads. Return the jobs that have such an upstream, each after its own."""
    order = upstream_jobs([context.job for context in contexts])
    for number, upstream in order.items():
        contexts[number].follow([contexts[other] for other in upstream])
    return [contexts[number] for number, upstream in order.items() if upstream]


def check_against_upstream(context: JobContext, schemas: dict[JobContext, pa.Schema]) -> None:
    """Check a job's columns against those that its upstream jobs will write, and add it to ``schemas``.

    :param schemas: The input columns of the jobs that have been checked.
    """
    job, destinations = context.job, {other.job.destination for other in context.upstream}
    if not (set(job.source_urls) <= destinations and all(schemas.get(other) for other in context.upstream)):
        return  # It reads other files too, which may have the columns.
    written = [
        ResultColumns(other.job, other.mode(schemas[other]), schemas[other]).schema for other in context.upstream
    ]
    schema = pa.schema({field.name: field for some in written for field in some}.values())
    try:
        mode = context.mode(schema)
        mode.check_columns()
        ResultColumns(job, mode, schema)
    except InvalidJob as error:
        raise InvalidJob(f"The results of {context.upstream[0].job.label} don't suit {job.label}. {error}") from None
    schemas[context] = schema
