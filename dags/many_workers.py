"""Share one large job between eight GPU workers. The plan and finish tasks need no GPU."""

from datetime import timedelta

from airflow.sdk import DAG, Asset

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceGroup

with DAG("many_workers", schedule="@daily"):
    BatchInferenceGroup(
        group_id="summarise",
        workers=8,
        engine=VLLM(model="Qwen/Qwen2.5-7B-Instruct"),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
        queue="gpu",
        retries=3,
        retry_delay=timedelta(minutes=1),
        outlets=[Asset("summaries")],
    )
