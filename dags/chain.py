"""One model drafts, and another checks the drafts. The first task's results are the second one's source."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator

with DAG("chain", schedule="@daily"):
    draft = BatchInferenceOperator(
        task_id="draft",
        engine=VLLM(model="Qwen/Qwen2.5-1.5B-Instruct"),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/drafts/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        column_prefix="draft_",
    )
    BatchInferenceOperator(
        task_id="check",
        engine=VLLM(model="Qwen/Qwen2.5-7B-Instruct"),
        source=draft.output,
        destination="s3://lake/checked/{{ ds }}/",
        prompt="Review: ${text}\nSummary: ${draft_response:-(none)}\nIs the summary faithful? Answer yes or no.",
        sampling={"max_tokens": 2},
        column_prefix="check_",
    )
