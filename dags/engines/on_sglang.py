"""SGLang in its makers' container."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import SGLang
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Docker

with DAG("summarise_with_sglang", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=SGLang(model="Qwen/Qwen2.5-7B-Instruct", context_length=8192, runtime=Docker()),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
