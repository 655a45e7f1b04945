"""``airflow-llm``: the same jobs without a scheduler."""

from airflow_llm_provider.cli.main import main

__all__ = ["main"]
