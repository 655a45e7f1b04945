"""The one validated job, which the operator, the hooks and the command line share."""

from airflow_llm_provider.job.engine import engine_conn_ids, parse_engine
from airflow_llm_provider.job.job import Job, Questions, parse_jobs

__all__ = ["Job", "Questions", "engine_conn_ids", "parse_engine", "parse_jobs"]
