"""TGI in its makers' container, in two shards."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import TGI
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Docker

with DAG("summarise_with_tgi", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=TGI(
            model="Qwen/Qwen2.5-7B-Instruct",
            tensor_parallel=2,
            max_input_tokens=4000,
            max_total_tokens=4096,
            runtime=Docker(),
        ),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
