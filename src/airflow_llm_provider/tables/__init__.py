"""Find a source's files, and read Parquet, JSON Lines and CSV as streams of Arrow batches."""

from airflow_llm_provider.tables.hashing import digest
from airflow_llm_provider.tables.json_lines import BATCH_FILE_COLUMNS
from airflow_llm_provider.tables.json_types import without_nulls
from airflow_llm_provider.tables.reading import describe, read_batches, read_table
from airflow_llm_provider.tables.schemas import check_fits, unify
from airflow_llm_provider.tables.shards import Layout, Shard, find_shards

__all__ = [
    "BATCH_FILE_COLUMNS",
    "Layout",
    "Shard",
    "check_fits",
    "describe",
    "digest",
    "find_shards",
    "read_batches",
    "read_table",
    "unify",
    "without_nulls",
]
