"""A source gives a job its rows, as named shards that are read as streams of Arrow batches."""

from airflow_llm_provider.sources.lake import Delta, Iceberg
from airflow_llm_provider.sources.sql import SQL

__all__ = ["SQL", "Delta", "Iceberg"]
