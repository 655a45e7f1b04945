"""An existing Azure ML online endpoint. Its Connection holds the scoring URL and the key."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import AzureML
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Remote

with DAG("summarise_with_azureml", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=AzureML(model="phi-3-mini", deployment="blue", runtime=Remote(conn_id="azureml_endpoint")),
        source="s3://lake/reviews/{{ ds }}/",
        destination="s3://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
        max_concurrency=16,
    )
