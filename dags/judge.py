"""Have a second model judge answers that no rule can score, and gate on its verdicts.

The score is model-judged, and its name says so. It moves when the judge does: pin the judge's ``revision``, and read
some of its reasons before you trust it. The questions have the columns `id`, `question` and `reference`.
"""

from datetime import UTC, datetime

from airflow.sdk import DAG

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator, EvaluateOperator

LAKE = "s3://lake/support"
NIGHT = "{{ (dag_run.logical_date or dag_run.run_after) | ts_nodash }}"
VERDICT = {
    "type": "object",
    "properties": {"reason": {"type": "string"}, "correct": {"type": "boolean"}},
    "required": ["reason", "correct"],
    "additionalProperties": False,
}


def ask_the_judge(row: dict) -> str | None:
    if not row["llm_response"]:
        return None  # The row is skipped, and so is wrong.
    return (
        f"<question>{row['question']}</question>\n<reference>{row['reference']}</reference>\n"
        f"<answer>{row['llm_response']}</answer>\n\n"
        "Does the answer agree with the reference? Give your reason and then your verdict, as JSON."
    )


with DAG("judge", schedule="0 3 * * *", start_date=datetime(2026, 1, 1, tzinfo=UTC), max_active_runs=1):
    answer = BatchInferenceOperator(
        task_id="answer",
        engine=VLLM(model="Qwen/Qwen2.5-7B-Instruct"),
        source=f"{LAKE}/questions/",
        destination=f"{LAKE}/answers/{NIGHT}/",
        prompt="${question}",
    )
    judge = BatchInferenceOperator(
        task_id="judge",
        engine=VLLM(model="Qwen/Qwen2.5-32B-Instruct"),
        source=answer.output,
        destination=f"{LAKE}/verdicts/{NIGHT}/",
        prompt=ask_the_judge,
        response_schema=VERDICT,
        column_prefix="judge_",
    )
    EvaluateOperator(
        task_id="score",
        results=judge.output,
        destination=f"{LAKE}/evals/{NIGHT}/",
        history=f"{LAKE}/evals/",
        scorer={"kind": "column", "column": "judge_parsed.correct", "name": "model_judged_correct"},
        expected="reference",
        id_column="id",
    )
