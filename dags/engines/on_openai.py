"""Any running server with OpenAI's routes. Its Connection holds the URL and the key."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import OpenAICompatible
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Remote

with DAG("summarise_with_openai", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=OpenAICompatible(model="Qwen/Qwen2.5-7B-Instruct", runtime=Remote(conn_id="llm_gateway")),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
        max_concurrency=32,
    )
