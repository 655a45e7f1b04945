"""Each night, transcribe the day's calls, and summarise each."""

from airflow.sdk import DAG

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.sources import Joined, Recordings

with DAG("summarise_calls", schedule="@daily", params={"lake": "s3://lake"}, default_args={"retries": 2}):
    hear = BatchInferenceOperator(
        task_id="hear",
        engine=VLLM(model="openai/whisper-small"),
        mode="transcription",
        source=Recordings("{{ params.lake }}/calls/{{ ds }}/"),
        destination="{{ params.lake }}/transcripts/{{ ds }}/",
        sampling={"language": "en"},
        if_empty="skip",
    )
    BatchInferenceOperator(
        task_id="summarise",
        engine=VLLM(model="Qwen/Qwen2.5-7B-Instruct"),
        source=Joined(hear.output, by="path"),
        destination="{{ params.lake }}/summaries/{{ ds }}/",
        prompt="Summarise this call in three sentences:\n\n${text}",
    )
