"""Whole evals, from files to a verdict."""

import json
import math
import subprocess
import sys
from datetime import date, datetime, timedelta, timezone

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import EvalGateFailed, InvalidInput, InvalidJob
from airflow_llm_provider.evals import Eval, evaluate

TIMEOUT = {"kind": "timeout", "message": "No answer in 600 s"}


def rows(wrong=(), failed=(), count=100, **columns):
    """A batch job's results, in which question n expects n. Further columns are functions of n."""
    return [
        {
            "question": f"What is {n}?",
            "answer": str(n),
            "llm_row_id": f"q{n}",
            "llm_response": None if n in failed else f"It is {n + (n in wrong)}.",
            "llm_error": TIMEOUT if n in failed else None,
        }
        | {name: make(n) for name, make in columns.items()}
        for n in range(count)
    ]


@pytest.fixture
def night(tmp_path):
    """Score rows as the eval of a day in March. The summary gains ``raised``: the gate's error, if there was one."""

    def run(day, table, **options):
        results = tmp_path / "results.parquet"
        pq.write_table(pa.Table.from_pylist(table), results)
        spec = {
            "results": results,
            "destination": tmp_path / "evals" / str(day),
            "history": tmp_path / "evals",
            "as_of": date(2026, 3, day),
            "scorer": "final_number",
            "expected": "answer",
        }
        try:
            return evaluate(Eval.parse(spec | options), {}) | {"raised": None}
        except EvalGateFailed as error:
            return error.summary | {"raised": error}

    return run


def comparison(summary, name="final_number"):
    return summary["scores"][name]["comparison"]


def baseline_day(summary):
    return summary["baseline"] and int(summary["baseline"]["destination"].rpartition("/")[2])


def test_the_first_night_passes_and_counts_bad_answers_as_wrong_and_failed_rows_not_at_all(night):
    table = rows(failed=[0], count=10, llm_finish_reason=lambda n: "length" if n in (1, 2) else "stop")
    table[1]["llm_response"], table[3]["llm_response"] = "<think>1", " "
    table[4] |= {"llm_response": "prose", "llm_error": {"kind": "invalid_output", "message": "Not JSON"}}
    summary = night(1, table)
    assert (summary["verdict"], summary["baseline"], summary["scores"]["final_number"]["score"]) == (
        "passed",
        None,
        pytest.approx(6 / 9),
    )
    assert [summary[key] for key in ("rows", "failed", "cut_off", "empty", "invalid")] == [10, 1, 2, 1, 1]
    scored = pd.read_parquet(summary["destination"])
    assert scored["score_final_number"].fillna(-1).tolist() == [-1, 0, 1, 0, 0, 1, 1, 1, 1, 1]
    assert scored["eval_status"].tolist()[:6] == ["failed", "cut_off", "cut_off", "empty", "invalid", "answered"]


def test_a_regression_is_written_down_before_it_is_raised(night, tmp_path):
    night(1, rows(wrong=[99]))
    error = night(2, rows(wrong=range(14))[::-1])["raised"]
    assert str(error).startswith(
        "Regressed: final_number fell 13.0 points, from 99.0% to 86.0% (14 rows worse, 1 better"
    )
    assert error.report == str(tmp_path / "evals/2/_report.html")
    assert error.report in str(error)
    assert error.summary == json.loads((tmp_path / "evals/2/_summary.json").read_text())
    assert comparison(error.summary)["p_value"] == pytest.approx(2 * 16 / 2**15)
    changes = pd.read_parquet(tmp_path / "evals/2")["eval_change_final_number"]
    assert changes.value_counts().to_dict() == {0: 85, -1: 14, 1: 1}


@pytest.mark.parametrize(
    ("wrong", "options", "verdict", "words"),
    [
        (7, {}, "passed", "may be noise; 100 rows can detect a drop of 12.7 points"),
        (7, {"alpha": 0.05}, "regressed", "fell 7.0 points"),
        (10, {"tolerance": 0.1}, "passed", "within the tolerance"),
        (11, {"tolerance": 0.1}, "regressed", "fell 11.0 points"),
        (3, {"min_score": 0.97}, "passed", "may be noise"),
        (4, {"min_score": 0.97}, "below_minimum", "96.0%, under the minimum of 97.0%"),
        (8, {}, "regressed", "p = 0.00781"),
        (8, {"scorer": ["final_number", "contains"]}, "passed", "adjusted p = 0.0156"),
        (8, {"scorer": ["final_number", {"kind": "contains", "gate": False}]}, "regressed", "p = 0.00781"),
    ],
)
def test_the_gate_fails_only_what_is_significant_and_past_its_limits(night, wrong, options, verdict, words):
    night(1, rows())
    summary = night(2, rows(wrong=range(wrong)), **options)
    assert (summary["verdict"], bool(summary["raised"])) == (verdict, verdict != "passed")
    assert words in summary["message"]


def test_a_regression_does_not_become_the_baseline_unless_it_is_accepted(night):
    night(1, rows())
    worse = rows(wrong=range(20))
    warned = night(2, worse, on_regression="warn")
    assert (warned["verdict"], warned["raised"]) == ("regressed", None)
    assert baseline_day(night(3, worse)) == 1
    accepted = night(3, worse, on_regression="accept")
    assert (accepted["verdict"], accepted["accepted"], accepted["raised"]) == ("regressed", True, None)
    after = night(4, worse)
    assert (after["verdict"], baseline_day(after)) == ("passed", 3)


def test_a_rerun_and_a_backfill_look_only_at_earlier_nights(night):
    for day in (5, 9):
        night(day, rows())
    assert [baseline_day(night(day, rows())) for day in (9, 7, 2, 9)] == [5, 5, None, 7]
    assert baseline_day(night(7, rows(), as_of=None)) == 5


def test_a_fixed_baseline_catches_a_slide_that_passes_each_night(night):
    first = night(1, rows())["destination"]
    assert [night(day, rows(wrong=range(4 * day - 4)))["verdict"] for day in (2, 3, 4)] == ["passed"] * 3
    assert night(4, rows(wrong=range(12)), baseline=first)["verdict"] == "regressed"


def test_a_night_with_too_many_failures_is_inconclusive_and_never_a_baseline(night):
    night(1, rows())
    summary = night(2, rows(failed=range(15)), on_regression="accept")
    assert (summary["verdict"], summary["accepted"], bool(summary["raised"])) == ("inconclusive", False, True)
    assert "the engine failed to answer 15 of 100 rows. That is more than max_failed allows, 5%" in summary["message"]
    assert (comparison(summary)["worse"], comparison(summary)["difference"]) == (0, 0)
    assert (
        night(2, rows(failed=range(15)), max_failed=0.15, destination=summary["destination"] + "/_x")["raised"] is None
    )
    assert baseline_day(night(3, rows())) == 1
    with pytest.raises(InvalidJob, match="inconclusive"):
        night(3, rows(), baseline=summary["destination"])


def test_an_outage_neither_starts_a_history_nor_counts_as_a_low_score(night):
    assert night(1, rows(failed=range(60)))["verdict"] == "inconclusive"
    assert night(1, rows(failed=range(20)), min_score=0.9)["verdict"] == "inconclusive"


def test_failed_rows_on_either_night_do_not_hide_a_regression(night):
    night(1, rows(failed=range(12)))
    summary = night(2, rows(wrong=range(50, 62), failed=[99]))
    assert summary["verdict"] == "regressed"
    assert "left out on both sides: 1 in this run and 12 in the baseline" in summary["message"]


def test_changed_missing_and_new_rows_are_named_and_left_out(night):
    night(1, rows(ds=lambda n: "2026-03-01"))
    table = rows(wrong=[1], count=101, ds=lambda n: "2026-03-02")[1:]
    table[0]["question"], table[1]["answer"] = "Another question", "7"
    summary = night(2, table)
    assert summary["pairing"] == {
        "paired": 97,
        "changed": 2,
        "missing": 1,
        "new": 1,
        "changed_ids": ["q1", "q2"],
        "missing_ids": ["q0"],
        "new_ids": ["q100"],
        "changed_columns": ["answer", "question"],
    }
    assert (summary["verdict"], comparison(summary)["worse"]) == ("passed", 0)
    assert summary["message"].endswith("Not compared: 2 changed and 1 missing.")


def test_too_few_pairs_are_inconclusive(night):
    night(1, rows())
    assert "only 70 of the baseline's 100 rows" in night(2, rows(count=70))["raised"].summary["message"]
    reworded = rows(question=lambda n: f"Say {n}")
    assert "Changed in 'question'" in str(night(2, reworded)["raised"])
    assert night(2, reworded, input_columns=[])["verdict"] == "passed"


def test_a_drop_on_too_few_rows_to_test_is_no_pass(night):
    night(1, rows(count=5))
    assert night(2, rows(count=5, wrong=range(5)))["verdict"] == "inconclusive"
    assert night(2, rows(count=5))["verdict"] == "passed"


def test_a_changed_scorer_is_not_mistaken_for_a_changed_model(night):
    night(1, rows(), scorer={"kind": "contains", "name": "right"})
    summary = night(2, rows(), scorer={"kind": "exact", "name": "right"})
    assert (summary["verdict"], summary["scores"]["right"]["score"]) == ("passed", 0)
    assert "scored again" in summary["notes"][0]


def test_a_baseline_that_no_gated_scorer_can_score_is_inconclusive(night):
    night(1, rows())
    summary = night(2, rows(ok=lambda n: True), scorer={"kind": "column", "column": "ok"})
    assert summary["verdict"] == "inconclusive"


def test_a_function_is_called_again_for_only_a_few_of_the_baselines_rows(night):
    calls = []

    def length(response):
        calls.append(response)
        return len(response)

    scorer = {"function": length, "higher_is_better": False}
    night(1, rows(), scorer=scorer)
    summary = night(2, rows(llm_response=lambda n: "Well, let me see" + "." * n), scorer=scorer)
    assert (len(calls), summary["verdict"], comparison(summary, "length")["worse"]) == (220, "regressed", 100)


def test_a_function_whose_helper_was_edited_is_not_mistaken_for_a_changed_model(night):
    limits = {"longest": 20}

    def short(response):
        return len(response) <= limits["longest"]

    night(1, rows(), scorer=short)
    limits["longest"] = 8
    summary = night(2, rows(), scorer=short)
    assert (summary["verdict"], comparison(summary, "short")["baseline_score"]) == ("passed", 0.1)
    assert "scored again" in summary["notes"][0]


def test_two_systems_in_one_table_are_compared_by_their_own_columns(night):
    table = [{"id": n, "old": True, "new": n > 20} for n in range(100)]
    options = {"id_column": "id", "expected": None}
    night(1, table, scorer={"kind": "column", "column": "old"}, **options)
    assert night(2, table, scorer={"kind": "column", "column": "new"}, **options)["verdict"] == "regressed"


def test_a_judges_failures_are_the_engines_and_its_verdicts_no_change_of_question(night):
    def judged(failed):
        return rows(
            judge_row_id=str,
            judge_parsed=lambda n: None if n in failed else {"correct": True},
            judge_error=lambda n: TIMEOUT if n in failed else None,
        )

    scorer = {"kind": "column", "column": "judge_parsed.correct"}
    night(1, judged(()), scorer=scorer)
    summary = night(2, judged(range(15)), scorer=scorer)
    assert (summary["verdict"], summary["failed"], summary["pairing"]["paired"]) == ("inconclusive", 15, 100)


def test_samples_of_one_question_are_one_observation(night):
    def sampled(wrong):
        return [row | {"llm_sample": sample} for row in rows(wrong) for sample in range(5)]

    night(1, sampled(()))
    summary = night(2, sampled(range(4)))
    assert (summary["rows"], summary["questions"], summary["verdict"]) == (500, 100, "passed")
    assert comparison(summary)["p_value"] == 0.125


def test_rows_of_one_source_are_one_observation_and_groups_get_their_own_intervals(night):
    columns = {"source": lambda n: n // 10, "topic": lambda n: None if n >= 50 else "small"}
    night(1, rows(**columns))
    plain = night(2, rows(wrong=range(20), **columns), group_by="topic")
    clustered = night(2, rows(wrong=range(20), **columns), cluster_by="source")
    assert (plain["verdict"], clustered["verdict"], clustered["clusters"]) == ("regressed", "passed", 10)
    assert clustered["scores"]["final_number"]["low"] < plain["scores"]["final_number"]["low"] - 0.1
    small, other = (plain["groups"]["topic"][name] for name in ("small", "(none)"))
    assert (small["rows"], comparison(small)["difference"], comparison(other)["difference"]) == (50, -0.4, 0)
    assert small["scores"]["final_number"]["low"] == pytest.approx(0.4618, abs=1e-4)


def test_perplexity_is_over_all_tokens_and_a_rise_is_the_regression(night):
    def texts(loss, tokens=1):
        return rows(
            failed=[0],
            llm_completion_tokens=lambda n: n * tokens or None,
            llm_loglikelihoods=lambda n: [-n * loss - n % 3] if n else None,
        )

    first = night(1, texts(2), scorer="perplexity")["scores"]["perplexity"]
    assert (first["score"], first["unscored"]) == (pytest.approx(math.exp(2 + 99 / 4950)), 0)
    risen = night(2, texts(2.1), scorer="perplexity")
    assert (risen["verdict"], comparison(risen, "perplexity")["worse"]) == ("regressed", 99)
    assert comparison(risen, "perplexity")["difference"] == pytest.approx(first["score"] * (math.exp(0.1) - 1))
    assert comparison(night(2, texts(2, tokens=2), scorer="perplexity"), "perplexity")["difference"] == 0
    assert night(2, texts(1.9), scorer="perplexity")["verdict"] == "passed"
    assert night(2, texts(2), scorer={"kind": "perplexity", "max_score": 7})["verdict"] == "below_minimum"


def test_any_table_will_do_and_a_csv_pairs_with_jsonl(tmp_path):
    table = [{"id": n, "question": f"q{n}", "gold": n, "output": f"{n}", "seconds": n} for n in range(30)]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, table)))
    lines = [f"{n};q{n};{n};{n + (n < 10)};0.{n}" for n in range(30)]
    (tmp_path / "b.csv").write_text("\r\n".join(["ID;Question; Gold ;Output;Seconds", *lines]))
    spec = {"scorer": "exact", "expected": "gold", "id_column": "id", "response_column": "output"}
    first = evaluate(Eval.parse(spec | {"results": tmp_path / "a.jsonl", "destination": tmp_path / "a"}))
    with pytest.raises(EvalGateFailed, match="10 rows worse, 0 better"):
        evaluate(Eval.parse(spec | {"results": tmp_path / "b.csv", "destination": tmp_path / "b", "baseline": first}))


@pytest.mark.parametrize("name", ["Gold Answer", " gold answer", "gold_answer", "Gold-Answer", "META.gold_answer"])
def test_a_column_is_found_whatever_its_letter_case_and_word_breaks(night, name):
    table = rows(wrong=range(25), **{"Gold Answer": str, "meta": lambda n: {"Gold Answer": n}})
    assert night(1, table, expected=name)["scores"]["final_number"]["score"] == 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"expected": "anser"}, "Did you mean 'answer'"),
        ({"expected": None}, "needs `expected`"),
        ({"id_column": "same"}, "'same' repeats"),
        ({"id_column": "llm_error"}, "Row 1 .* has no 'llm_error'"),
        ({"tolerence": 1}, "Did you mean 'tolerance'"),
        ({"alpha": 5}, "alpha"),
        ({"as_of": "03/01/2026"}, "isn't a date"),
        ({"scorer": ["exact", "exact"]}, "2 scorers are called 'exact'"),
        ({"scorer": []}, "scorer"),
        ({"baseline": "nowhere"}, "no finished eval"),
        ({"destination": "evals"}, "both the destination and the history"),
        ({"results": ".", "destination": "scored"}, "among the results"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(night, tmp_path, monkeypatch, options, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InvalidJob, match=message):
        night(1, rows(same=lambda n: "x"), **options)
    assert [path.name for path in tmp_path.iterdir()] == ["results.parquet"]


def test_results_of_an_unfinished_batch_job_are_refused(night, tmp_path):
    (tmp_path / "_plan.json").write_text("{}")
    with pytest.raises(InvalidInput, match="hasn't finished"):
        night(1, rows(), results=tmp_path, destination=tmp_path / "_eval")


def test_a_damaged_night_in_the_history_is_named(night, tmp_path):
    night(1, rows())
    (tmp_path / "evals/1/_summary.json").write_text("{")
    with pytest.raises(InvalidInput, match=r"evals/1/_summary\.json"):
        night(2, rows())


@pytest.mark.parametrize(
    "as_of",
    ["2026-03-01", 20260301, "2026-03-01T00:00:00Z", datetime(2026, 3, 1, 2, tzinfo=timezone(timedelta(hours=2)))],
)
def test_a_date_means_the_same_however_it_is_spelt(as_of):
    spec = Eval.parse({"results": "a", "destination": "b", "scorer": "f1", "as_of": as_of})
    assert spec.as_of.isoformat() == "2026-03-01T00:00:00+00:00"


def test_without_scipy_the_error_names_the_extra():
    code = """
import sys; sys.modules["scipy"] = None
from airflow_llm_provider.evals import Eval, evaluate
evaluate(Eval.parse({"results": "a", "destination": "b", "scorer": "f1"}))
"""
    assert (
        "airflow-llm-provider[evals]"
        in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
    )


@pytest.mark.parametrize(
    ("own", "verdict"),
    [({"tolerance": 0.2}, "passed"), ({"tolerance": 0.2, "min_score": 0.9}, "below_minimum"), ({}, "regressed")],
)
def test_a_scorers_own_limits_override_the_evals(night, own, verdict):
    night(1, rows())
    assert night(2, rows(wrong=range(15)), scorer={"kind": "final_number", **own}, min_score=0.5)["verdict"] == verdict
