"""Summarise each day's reviews through OpenAI's batch API, at half the price, without holding a worker meanwhile."""

from datetime import datetime

from airflow.sdk import DAG

from airflow_llm_provider.engines import OpenAICompatible
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import BatchAPI

with DAG("half_price", schedule="@daily", start_date=datetime(2026, 1, 1), params={"lake": "s3://lake"}):
    BatchInferenceOperator(
        task_id="summarise",
        engine=OpenAICompatible(model="gpt-4.1-mini", runtime=BatchAPI(conn_id="openai")),
        source="{{ params.lake }}/reviews/{{ ds }}/",
        destination="{{ params.lake }}/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 100},
        deferrable=True,
        retries=3,
    )
