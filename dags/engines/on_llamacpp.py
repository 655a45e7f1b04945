"""llama.cpp's server with a quantised model, on a GPU or without one."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import LlamaCpp
from airflow_llm_provider.operators import BatchInferenceOperator

with DAG("summarise_with_llamacpp", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=LlamaCpp(model="/models/qwen2.5-7b-instruct-q4_k_m.gguf", slots=16),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
