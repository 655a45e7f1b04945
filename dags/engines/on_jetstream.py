"""MaxText's JetStream server on a TPU VM, with a checkpoint that was converted for it."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import JetStream
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Docker

with DAG("summarise_with_jetstream", schedule="@daily", tags=["engines"]):
    BatchInferenceOperator(
        task_id="summarise",
        engine=JetStream(
            model="meta-llama/Llama-3.1-8B-Instruct",
            hf_conn_id="huggingface",
            model_name="llama3.1-8b",
            checkpoint="gs://models/llama3.1-8b/0/items",
            tensor_parallel="auto",
            max_prefill_length=2048,
            args=["scan_layers=false", "weight_dtype=bfloat16"],
            runtime=Docker(image="registry.example.com/maxtext:1"),
        ),
        source="gs://lake/reviews/{{ ds }}/",
        destination="gs://lake/summaries/{{ ds }}/",
        prompt="Summarise in one line: ${text}",
        sampling={"max_tokens": 64},
    )
