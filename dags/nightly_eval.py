"""Each night, ask a model the same questions, and fail if it has really got worse. ``make demo-eval`` runs this.

To make a lower score the new normal, trigger a run with ``on_regression`` set to ``accept``.
"""

import os
from datetime import UTC, datetime

from airflow.sdk import DAG, Param

from airflow_llm_provider.engines import Transformers
from airflow_llm_provider.operators import BatchInferenceOperator, EvaluateOperator
from airflow_llm_provider.runtimes import Process

DATA = os.environ.get("DEMO_DATA", "demo-data")
NIGHT = "{{ (dag_run.logical_date or dag_run.run_after) | ts_nodash }}"

with DAG(
    "nightly_eval",
    schedule="0 2 * * *",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    max_active_runs=1,  # Each night is compared with the one before.
    params={"max_tokens": 24, "on_regression": Param("fail", enum=["fail", "warn", "accept"])},
):
    answer = BatchInferenceOperator(
        task_id="answer",
        engine=Transformers(
            model="HuggingFaceTB/SmolLM2-135M-Instruct",
            runtime=Process(venv=os.environ.get("DEMO_ENGINE_VENV")),
        ),
        source=f"{DATA}/nightly/questions.jsonl",
        destination=f"{DATA}/nightly/answers/{NIGHT}/",
        prompt="What is the capital of ${country}? Answer in one short sentence.",
        sampling={"max_tokens": "{{ params.max_tokens }}"},
    )
    EvaluateOperator(
        task_id="score",
        results=answer.output,
        destination=f"{DATA}/nightly/evals/{NIGHT}/",
        history=f"{DATA}/nightly/evals/",
        scorer="contains",
        expected="capital",
        id_column="country",
        group_by="region",
        on_regression="{{ params.on_regression }}",
    )
