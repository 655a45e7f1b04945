"""A Claude model. Its Connection holds https://api.anthropic.com and the key."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import Anthropic
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Remote

with DAG("summarise_with_anthropic", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=Anthropic(model="claude-haiku-4-5", runtime=Remote(conn_id="anthropic")),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
