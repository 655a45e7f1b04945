"""Airflow's UI shows the stored Dag and a task's rendered fields. Neither may hold a runtime's secrets."""

from airflow.sdk import DAG
from airflow.serialization.helpers import serialize_template_field
from airflow.serialization.serialized_objects import LazyDeserializedDAG

from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.operators import BatchInferenceOperator


def test_an_engine_that_is_written_as_a_mapping_hides_its_env():
    inner = {"kind": "process", "env": {"HF": "s3cret-{{ ds }}"}}
    engine = {"kind": "vllm", "model": "a/b", "runtime": {"kind": "ssh", "ssh_conn_id": "box", "runtime": inner}}
    with DAG("night") as dag:
        task = BatchInferenceOperator(task_id="one", engine=engine, source="in", destination="out")
        BatchInferenceOperator.partial(task_id="many", engine=engine, source="in").expand(destination=["a", "b"])
    stored = str(LazyDeserializedDAG.from_dag(dag).data)
    task.render_template_fields({"ds": "monday"})
    shown = stored + str(serialize_template_field(task.engine, "engine"))
    assert (shown.count("a/b"), shown.count("s3cret")) == (3, 0)
    assert parse_engine(task.engine).runtime.runtime.env == {"HF": "s3cret-monday"}
