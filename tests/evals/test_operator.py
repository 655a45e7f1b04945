"""The operator, rendered and executed with no database."""

import inspect
import json
import runpy

import pytest
from airflow.sdk import DAG

from airflow_llm_provider import errors
from airflow_llm_provider.evals import Eval
from airflow_llm_provider.operators import BatchInferenceOperator, EvaluateOperator
from airflow_llm_provider.operators.base import AirflowFailException
from tests.support.airflow import REPOSITORY


def execute(day, **arguments):
    with DAG("night"):
        task = EvaluateOperator(task_id="score", **arguments)
    task.render_template_fields({"ds": day})
    return task.execute({})


def test_the_operator_takes_every_key_of_an_eval():
    assert inspect.signature(EvaluateOperator.__init__).parameters.keys() >= Eval.model_fields.keys()


def test_a_batch_jobs_summary_is_scored_and_a_regression_fails_without_a_retry(bench):
    bench.write([f"SAY {number}" for number in range(20)])
    arguments = {
        "destination": bench.folder / "evals/{{ ds }}",
        "history": bench.folder / "evals",
        "as_of": "{{ ds }}",
        "scorer": "final_number",
        "expected": "prompt",
        "group_by": "prompt",
        "baseline": "{{ None }}",
    }
    summary = execute("2026-03-01", results=BatchInferenceOperator(task_id="a", **bench.job()).execute({}), **arguments)
    assert (summary["verdict"], summary["scores"]["final_number"]["score"]) == ("passed", 1)
    assert "groups" not in summary

    worse = BatchInferenceOperator(task_id="a", **bench.job(prompt="${prompt}.5", overwrite=True)).execute({})
    with pytest.raises(AirflowFailException, match="20 rows worse") as failure:
        execute("2026-03-02", results=worse, **arguments)
    assert isinstance(failure.value, errors.EvalGateFailed)
    assert type(failure.value).__name__ == "EvalGateFailed"
    assert failure.value.report == str(bench.folder / "evals/2026-03-02/_report.html")


def test_a_mistake_fails_without_a_retry(tmp_path):
    with pytest.raises(AirflowFailException, match="Did you mean 'exact'"):
        execute("2026-03-01", results=tmp_path, destination=tmp_path / "eval", scorer="exat")


def test_the_example_judge_scores_its_verdicts_and_counts_what_it_could_not_judge(bench):
    example = runpy.run_path(str(REPOSITORY / "dags/judge.py"))
    judge, score = example["judge"], example["judge"].downstream_list[0]
    # The fake engine says whatever follows SAY, so the judge's verdict rides on the end of its prompt.
    verdicts = [json.dumps({"reason": "", "correct": correct}) for correct in (True, True, False)] + ["no JSON", None]
    rows = [
        {"id": n, "question": f"q{n}", "reference": "r", "llm_response": verdict and "a", "verdict": verdict}
        for n, verdict in enumerate(verdicts)
    ]
    (bench.folder / "answers.jsonl").write_text("\n".join(map(json.dumps, rows)))
    job = bench.job(
        source=bench.folder / "answers.jsonl",
        prompt=lambda row: (asked := judge.prompt(row)) and f"{asked} SAY {row['verdict']}",
        response_schema=judge.response_schema,
        column_prefix=judge.column_prefix,
        max_error_rate=0.5,
    )
    summary = execute(
        "2026-03-01",
        results=BatchInferenceOperator(task_id="judge", **job).execute({}),
        destination=bench.folder / "eval",
        **{name: getattr(score, name) for name in ("scorer", "expected", "id_column")},
    )
    assert (summary["scores"]["model_judged_correct"]["score"], summary["invalid"], summary["empty"]) == (0.4, 1, 1)
