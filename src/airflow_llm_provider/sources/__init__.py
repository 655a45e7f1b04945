"""A source gives a job its rows, as named shards that are read as streams of Arrow batches."""

from airflow_llm_provider.sources.derived import Chunks, Joined
from airflow_llm_provider.sources.lake import Delta, Iceberg
from airflow_llm_provider.sources.media import Documents, Recordings
from airflow_llm_provider.sources.sql import SQL

__all__ = ["SQL", "Chunks", "Delta", "Documents", "Iceberg", "Joined", "Recordings"]
