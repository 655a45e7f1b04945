"""Find a source's files, and read Parquet, JSON Lines and CSV as streams of Arrow batches."""

from airflow_llm_provider.tables.hashing import digest
from airflow_llm_provider.tables.reading import describe, read_batches, read_table
from airflow_llm_provider.tables.schemas import check_fits, unify
from airflow_llm_provider.tables.shards import Layout, Shard, find_shards

__all__ = [
    "Layout",
    "Shard",
    "check_fits",
    "describe",
    "digest",
    "find_shards",
    "read_batches",
    "read_table",
    "unify",
]
