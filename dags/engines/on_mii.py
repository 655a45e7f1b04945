"""DeepSpeed-MII from a venv of its own, with weights in six bits."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import MII
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Docker

with DAG("summarise_with_mii", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=MII(
            model="mistralai/Mistral-7B-Instruct-v0.2",
            quantization="fp6",
            max_length=4096,
            runtime=Docker(image="registry.example.com/mii:1"),
        ),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
