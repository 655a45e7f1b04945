"""Each night, bring a pgvector index up to date with a folder of documents."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator, PublishOperator
from airflow_llm_provider.sources import SQL, Chunks, Documents

with DAG(
    "index_documents", schedule="@daily", max_active_runs=1, params={"lake": "s3://lake"}, default_args={"retries": 2}
):
    embed = BatchInferenceOperator(
        task_id="embed",
        engine=VLLM(model="intfloat/e5-small-v2"),
        mode="embedding",
        source=Chunks(Documents("{{ params.lake }}/documents/"), tokens=480),
        prompt="passage: ${text}",
        # With one destination for all nights, only new and changed files and their neighbours are parsed.
        destination="{{ params.lake }}/document-chunks/",
        overwrite="inputs",
        max_error_rate=0.05,
    )
    PublishOperator(
        task_id="publish",
        results=embed.output,
        to=SQL(conn_id="search", table="chunks"),
        key=["path", "chunk"],
        columns={"page": "page", "text": "text", "embedding": "llm_embedding"},
        delete_missing="path",
    )
