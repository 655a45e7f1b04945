"""Suites of benchmarks with sources of their own. Those of the harness's tasks are in test_harness.py."""

import json

import pytest
from airflow.sdk import DAG, Asset

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.evals.harness.options import HarnessOptions
from airflow_llm_provider.operators import EvalSuite
from airflow_llm_provider.operators.suite import HARNESS_ARGUMENTS
from tests.support.suites import Nights


def verdicts(summary):
    return {name: each["verdict"] for name, each in summary["benchmarks"].items()}


def test_the_command_loads_the_model_once_and_a_rerun_not_at_all(bench):
    nights = Nights(bench.folder, bench.fake.engine())
    benchmarks = [nights.quiz("sums"), nights.quiz("dates", wrong=range(5), min_score=0.9)]
    (bench.folder / "suite.json").write_text(json.dumps(nights.arguments(1, benchmarks)))
    done = bench.cli("suite", "suite.json")
    assert (done.returncode, bench.fake.starts) == (3, 1)
    assert "Below the minimum: 1 of 2 benchmarks. In dates, final_number is 75.0%" in done.stderr
    summary = nights.run(1, benchmarks, on_regression="warn")
    assert (verdicts(summary), summary["raised"]) == ({"sums": "passed", "dates": "below_minimum"}, False)
    assert bench.fake.starts == 1


def test_each_benchmark_is_compared_with_the_last_night_on_which_it_passed(nights):
    first = nights.run(1, [nights.quiz("sums"), nights.quiz("dates")])
    assert "There is no baseline yet for sums, dates" in first["message"]

    second = nights.run(2, [nights.quiz("sums", wrong=range(15)), nights.quiz("dates"), nights.quiz("names")])
    assert (second["verdict"], second["raised"]) == ("regressed", True)
    assert second["message"].startswith("Regressed: 1 of 3 benchmarks. In sums, final_number fell 75.0 points")
    assert "no baseline yet for names" in second["message"]
    comparison = second["benchmarks"]["sums"]["scores"]["final_number"]["comparison"]
    assert comparison["adjusted_p_value"] == pytest.approx(2 * comparison["p_value"])
    assert sum(row["eval_change_final_number"] for row in nights.rows(2, "sums")) == -15
    assert nights.report(2).count('data-kind="worse"') == 15

    third = nights.run(3, [nights.quiz("sums"), nights.quiz("dates")])
    assert [each["baseline"]["as_of"][:10] for each in third["benchmarks"].values()] == ["2026-03-01", "2026-03-02"]
    assert third["notes"] == ["The last run had names, which this one doesn't have."]


@pytest.mark.parametrize(("change", "said"), [({"system": "Be brief."}, "in system"), ({"rows": 10}, "only 10 of")])
def test_a_changed_benchmark_is_inconclusive_until_it_is_accepted(nights, change, said):
    nights.run(1, [nights.quiz("sums")])
    for day, on_regression, verdict, raised in [
        (2, "fail", "inconclusive", True),
        (3, "accept", "inconclusive", False),
    ]:
        summary = nights.run(day, [nights.quiz("sums", **change)], on_regression=on_regression)
        assert (summary["verdict"], summary["raised"], summary["accepted"]) == (verdict, raised, not raised)
        assert said in summary["message"]
    assert nights.run(4, [nights.quiz("sums", **change)])["verdict"] == "passed"


def test_one_that_fails_to_run_is_inconclusive_and_a_regression_outranks_it(nights):
    nights.run(1, [nights.quiz("sums"), nights.quiz("dates")])
    summary = nights.run(2, [nights.quiz("sums", say="REJECT"), nights.quiz("dates")], on_regression="accept")
    assert (verdicts(summary), summary["raised"]) == ({"sums": "inconclusive", "dates": "passed"}, True)
    assert "In sums, it failed to run." in summary["message"]
    assert "bad value" in nights.report(2)
    summary = nights.run(3, [nights.quiz("sums", say="REJECT"), nights.quiz("dates", wrong=range(15))])
    assert (summary["verdict"], summary["message"].endswith("Inconclusive: sums.")) == ("regressed", True)


def test_one_that_can_t_be_scored_leaves_the_others_their_verdicts(nights):
    summary = nights.run(1, [nights.quiz("sums", cluster_by="llm_reasoning"), nights.quiz("dates")])
    assert verdicts(summary) == {"sums": "inconclusive", "dates": "passed"}
    assert "In sums, it can't be scored. Row 1" in summary["message"]


def test_a_slow_slide_is_caught_against_a_release_and_an_ungated_baseline_is_only_shown(nights):
    nights.run(1, [nights.quiz("sums")])
    nights.run(2, [nights.quiz("sums", wrong=range(6))])
    benchmarks, release = [nights.quiz("sums", wrong=range(12)), nights.quiz("names")], nights.folder / "evals/1"
    summary = nights.run(3, benchmarks, baselines={"release": release})
    assert "In sums, against release, final_number fell 60.0 points" in summary["message"]
    assert summary["notes"] == ["names: It isn't compared with release, which has no result for names."]
    summary = nights.run(3, benchmarks, baselines={"release": {"destination": release, "gate": False}})
    against = summary["benchmarks"]["sums"]["baselines"]["release"]
    assert (summary["verdict"], against["scores"]["final_number"]["comparison"]["worse"]) == ("passed", 12)
    assert 'data-label="release"' in nights.report(3)
    assert "The baseline has no result for names," in nights.run(3, benchmarks, baseline=release)["message"]


@pytest.mark.parametrize(
    ("own", "shared", "message"),
    [
        ({"source": "nowhere/"}, {}, "no file in"),
        ({"expected": "golf"}, {}, "Benchmark sums: .*Did you mean 'gold'"),
        ({"expected": None}, {}, "needs `expected`"),
        ({"scorer": {"kind": "exact", "aggregate": "pass@4"}}, {}, "at least 4 samples"),
        ({"scorer": "exat"}, {}, "Benchmark sums: .*Did you mean 'exact'"),
        ({"sampling": {"temprature": 1}}, {}, "Benchmark sums: .*Did you mean 'temperature'"),
        ({"id_column": "said", "wrong": range(2)}, {}, "Benchmark sums: .*'said' repeats"),
        ({"group_by": "gold", "rows": 501}, {}, "Benchmark sums: 'gold' has 501 values"),
        ({"name": "../up"}, {}, "can't name a benchmark's folder"),
        ({"name": "Dates"}, {}, "Two benchmarks are called"),
        ({}, {"limit": 5}, "limit is for the harness's tasks"),
        ({}, {"baselines": {"release": "nowhere/"}}, "no finished eval"),
    ],
)
def test_a_mistake_is_refused_before_the_model_loads(bench, own, shared, message):
    nights = Nights(bench.folder, bench.fake.engine())
    with pytest.raises(InvalidJob, match=message):
        nights.run(1, [nights.quiz(**{"name": "sums"} | own), nights.quiz("dates")], **shared)
    assert bench.fake.starts == 0


def test_only_the_task_that_answers_gets_the_accelerator():
    with DAG("night", default_args={"destination_conn_id": "lake"}) as dag:
        suite = EvalSuite(
            group_id="all",
            engine=VLLM(model="a/b"),
            benchmarks=[{"name": "a", "prompt": "{{ stays }}", "source": "{{ ds }}"}],
            destination="out/{{ ds }}",
            system="{{ stays }}",
            queue="gpu",
            retries=2,
            outlets=[Asset("scores")],
        )
    tasks = [dag.get_task(f"all.{name}") for name in ("prepare", "answer", "score")]
    assert [(x.queue, x.retries, len(x.outlets)) for x in tasks] == [
        ("default", 2, 0),
        ("gpu", 2, 0),
        ("default", 2, 1),
    ]
    assert suite.output.operator is tasks[2]
    tasks[0].render_template_fields({"ds": "today"})
    assert tasks[0].benchmarks == [{"name": "a", "prompt": "{{ stays }}", "source": "today"}]
    assert tasks[0].suite == [{"destination": "out/today", "system": "{{ stays }}", "destination_conn_id": "lake"}]
    assert {"task", *HARNESS_ARGUMENTS} == HarnessOptions.model_fields.keys()
