"""The scorer and the gate against GSM8K's published model solutions. The folder REFERENCE_DATA holds `data/`."""

import os
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import EvalGateFailed
from airflow_llm_provider.evals import Eval, evaluate

__test__ = bool(os.environ.get("REFERENCE_DATA") or os.environ.get("CI", "").lower() in ("true", "1"))


def score(system, destination, **options):
    spec = {
        "results": Path(os.environ["REFERENCE_DATA"], "data/gsm8k-model-solutions.jsonl"),
        "destination": destination,
        "scorer": "final_number",
        "expected": "ground_truth",
        "id_column": "question",
        "response_column": f"{system}.solution",
    }
    return evaluate(Eval.parse(spec | options))


@pytest.mark.parametrize(
    ("system", "right"),
    [("6b_finetuning", 286), ("6b_verification", 515), ("175b_finetuning", 458), ("175b_verification", 742)],
)
def test_final_number_agrees_with_every_published_flag(tmp_path, system, right):
    assert score(system, tmp_path)["scores"]["final_number"]["score"] == right / 1319
    rows = pq.read_table(tmp_path).to_pylist()
    assert [row["score_final_number"] for row in rows] == [row[system]["is_correct"] for row in rows]


def test_the_gate_finds_the_known_regression(tmp_path):
    baseline = score("6b_verification", tmp_path / "before")
    with pytest.raises(EvalGateFailed) as failure:
        score("175b_finetuning", tmp_path / "after", baseline=baseline)
    comparison = failure.value.summary["scores"]["final_number"]["comparison"]
    assert (comparison["worse"], comparison["better"], round(comparison["p_value"], 5)) == (209, 152, 0.00315)
