"""A task of your own, which asks a question and then runs a whole job with the answer, on one load of the model."""

from airflow.sdk import DAG, task

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.hooks import EngineHook, StorageHook


@task
def label(ds=None):
    source = f"s3://lake/tickets/{ds}/"
    sample = next(StorageHook().read_batches(source))["subject"].to_pylist()[:50]
    with EngineHook(VLLM(model="Qwen/Qwen2.5-7B-Instruct")).serve() as server:
        (topics,) = server.generate([f"Name five topics that cover these tickets, with commas: {sample}"])
        if topics.error:
            raise RuntimeError(topics.error.message)
        return server.run(
            source=source,
            destination=f"s3://lake/topics/{ds}/",
            prompt="Which of ${topics} fits this ticket best? ${subject}",
            prompt_vars={"topics": topics.text},
            overwrite=True,  # A retry may come up with other topics.
        )


with DAG("own_task", schedule="@daily"):
    label()
