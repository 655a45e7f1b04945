"""The batch operator of Airflow's common-ai provider, called as a task's retry would call it."""

import json
import os
import sys
from pathlib import Path
from types import SimpleNamespace

url, source, destination, poll_seconds = sys.argv[1:]
os.environ["AIRFLOW_HOME"] = f"{destination}/airflow"
os.environ["AIRFLOW_CONN_SERVICE"] = json.dumps({"conn_type": "pydanticai", "host": f"{url}/v1", "password": "none"})

from airflow.providers.common.ai.operators.llm_batch import LLMBatchOperator  # noqa: E402

task = LLMBatchOperator(
    task_id="answer",
    requests=Path(source).with_suffix(".txt").read_text().splitlines(),
    result_path=f"file://{destination}/results",
    llm_conn_id="service",
    model_id="openai:gpt-4o-mini",
)
task.poll_interval = int(poll_seconds)  # Its constructor takes no less than 30, which would decide its time.
ti = SimpleNamespace(dag_id="night", task_id="answer", run_id="one", map_index=-1, xcom_push=lambda *_, **__: None)
task.execute({"task_instance": ti, "ti": ti})
