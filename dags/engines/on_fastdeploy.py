"""FastDeploy's Triton server in its makers' container, with an exported model."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import FastDeploy
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Docker

with DAG("summarise_with_fastdeploy", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=FastDeploy(
            model="/models/qwen2.5-7b-static",
            tokenizer="Qwen/Qwen2.5-7B-Instruct",
            batch_size=64,
            block_bs=16,
            runtime=Docker(),
        ),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
