"""The one validated job, which the operator, the hooks and the command line share."""

from airflow_llm_provider.job.engine import parse_engine
from airflow_llm_provider.job.job import Job
from airflow_llm_provider.job.options import InferenceOptions, Mark
from airflow_llm_provider.job.task import parse_jobs, shaped, upstream_jobs

__all__ = ["InferenceOptions", "Job", "Mark", "parse_engine", "parse_jobs", "shaped", "upstream_jobs"]
