"""Transformers' own server, with a model that is small enough for a CPU."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import Transformers
from airflow_llm_provider.operators import BatchInferenceOperator

with DAG("summarise_with_transformers", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=Transformers(model="HuggingFaceTB/SmolLM2-135M-Instruct"),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
