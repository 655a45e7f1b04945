"""No eval takes a preview or an unfinished destination for a whole result."""

import json
from pathlib import Path

import pytest
from airflow.sdk import Asset

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.evals import Eval, evaluate
from airflow_llm_provider.hooks import EngineHook
from airflow_llm_provider.operators import EvaluateOperator


@pytest.fixture
def answer(nights):
    def run(name, **options):
        job = {"source": nights.quiz("sums")["source"], "prompt": "${said}", "destination": nights.folder / name}
        return EngineHook(nights.engine).run(**job, **options)

    return run


def arguments(nights, day, results, **options):
    places = {"destination": nights.folder / f"evals/{day}", "history": nights.folder / "evals"}
    return {"results": results, "as_of": f"2026-03-0{day}", "scorer": "exact", "expected": "gold", **places, **options}


def test_an_eval_of_a_preview_replaces_nothing_joins_no_history_and_sends_no_event(nights, answer):
    whole, preview = answer("answers"), answer("answers", preview=5)
    first = evaluate(Eval(**arguments(nights, 1, whole)))
    for day in (1, 2):
        task = EvaluateOperator(task_id="score", outlets=[Asset("scores")], **arguments(nights, day, preview))
        summary = task.execute({})
        assert (summary["rows"], summary["preview"], summary["baseline"], task.outlets) == (5, True, None, [])
    assert summary["destination"] == str(nights.folder / "evals/2/_preview")
    third = evaluate(Eval(**arguments(nights, 3, whole)))
    assert (third["baseline"]["destination"], third["pairing"]["paired"]) == (first["destination"], 20)
    with pytest.raises(InvalidJob, match="scored a preview"):
        evaluate(Eval(**arguments(nights, 3, whole, baseline=summary)))

    # Release 0.1 wrote such an eval among the others.
    for path in Path(summary["destination"]).iterdir():
        path.rename(path.parents[1] / path.name)
    assert json.loads((nights.folder / "evals/2/_summary.json").read_text())["rows"] == 5
    assert evaluate(Eval(**arguments(nights, 3, whole)))["baseline"] == third["baseline"]


def test_a_suite_refuses_a_preview_as_a_source(nights, answer):
    benchmark = nights.quiz("again", source=answer("answers", preview=5), column_prefix="again_")
    with pytest.raises(InvalidJob, match="Benchmark again: Its source is a preview"):
        nights.run(1, [benchmark])


@pytest.mark.parametrize("path", ["all/one", "all", "all/*/*.parquet", "all/one/part-00000000-000000.parquet"])
def test_an_unfinished_destination_is_refused_however_it_is_named(nights, answer, path):
    answer("all/one")
    (nights.folder / "all/one/_SUCCESS").unlink()
    with pytest.raises(InvalidInput, match="hasn't finished"):
        evaluate(Eval(**arguments(nights, 1, nights.folder / path)))
