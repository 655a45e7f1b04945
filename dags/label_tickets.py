"""Each night, label the day's tickets in PostgreSQL, and write the labels into a table beside them."""

from typing import Literal

from airflow.sdk import DAG, AssetAlias
from pydantic import BaseModel

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator, PublishOperator
from airflow_llm_provider.sources import SQL


class Label(BaseModel):
    label: Literal["billing", "delivery", "product", "other"]


with DAG("label_tickets", schedule="@daily", params={"lake": "s3://lake"}, default_args={"retries": 2}):
    label = BatchInferenceOperator(
        task_id="label",
        engine=VLLM(model="Qwen/Qwen2.5-7B-Instruct"),
        source=SQL(
            conn_id="shop",
            query="select id, body, updated_at from tickets where updated_at >= cast(:day as date) - 1",
            parameters={"day": "{{ ds }}"},
        ),
        destination="{{ params.lake }}/labels/{{ ds }}/",
        answer_cache="{{ params.lake }}/answer-cache/",
        prompt="Label this ticket: ${body}",
        response_schema=Label,
        overwrite="inputs",  # A run that is cleared queries again, and the tickets may have changed by then.
        if_empty="skip",
    )
    PublishOperator(
        task_id="publish",
        results=label.output,
        to=SQL(conn_id="shop", table="ticket_labels"),
        key="id",
        columns={"label": "llm_parsed.label"},
        version_column="updated_at",
        outlets=[AssetAlias("ticket-labels")],
    )
