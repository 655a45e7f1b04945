"""Each night, summarise the reviews of a Delta table that are new, and merge the summaries into another by id."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator, PublishOperator
from airflow_llm_provider.sources import Delta

# One run at a time keeps an earlier night from being merged over a later one.
with DAG("nightly_delta", schedule="@daily", max_active_runs=1, params={"lake": "s3://lake"}):
    summarise = BatchInferenceOperator(
        task_id="summarise",
        engine=VLLM(model="Qwen/Qwen2.5-7B-Instruct"),
        source=Delta("{{ params.lake }}/reviews"),
        destination="{{ params.lake }}/nights/{{ ds }}",
        answer_cache="{{ params.lake }}/answer-cache",
        prompt="Summarise in one line: ${text}",
        keep_columns=["id"],
    )
    merge = PublishOperator(
        task_id="merge",
        results=summarise.output,
        to=Delta("{{ params.lake }}/summaries"),
        key="id",
        columns=["llm_response"],
        delete_missing=True,
    )
