"""What the release c152d28 stored opens whole, and nothing in it is paid for twice. `make_c152d28.py` describes it."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import WouldMixResults
from airflow_llm_provider.evals import Eval, evaluate
from tests.stored import cases_c152d28 as cases
from tests.stored.cases_c152d28 import CASES
from tests.stored.support import assert_holds, assert_same_result, assert_same_rows, copy, unpack, write


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The unpacked archive, which the tests only read."""
    return unpack("c152d28", tmp_path_factory.mktemp("stored"))


@pytest.fixture(autouse=True)
def paid_for(stored, fake, running_engine, monkeypatch):
    """Return the prompts that this test has sent so far, to an engine that it started or to the remote one."""
    remote, url = running_engine
    monkeypatch.setenv("AIRFLOW_CONN_PROXY", json.dumps({"conn_type": "http", "host": url}))
    copy(stored / "common")
    (remote.folder / "requests").unlink(missing_ok=True)
    fake.let_go()
    remote.let_go()
    return lambda: sorted(fake.prompts + remote.prompts)


@pytest.mark.parametrize("name", cases.FINISHED | cases.CACHES)
def test_a_finished_destination_is_whole_and_starts_no_engine(name, stored, fake, paid_for):
    copy(stored / "disk" / name)
    CASES[name].run()
    assert (paid_for(), fake.starts) == ([], [])
    assert_same_result("out", stored / "disk" / name / "out")


@pytest.mark.parametrize("name", cases.ON_S3)
def test_so_is_one_whose_stamps_all_match(name, stored, fake, lake):
    lake.upload(stored / "s3" / name, name)
    assert CASES[name].run(f"s3://lake/{name}/")["new_rows"] == 0
    assert fake.starts == []
    assert_same_result(lake.download(f"{name}/out", Path("out")), stored / "s3" / name / "out")


@pytest.mark.parametrize("name", cases.UNFINISHED)
def test_an_unfinished_destination_asks_only_for_what_is_missing(name, stored, paid_for, output_of):
    copy(stored / "disk" / name)
    assert name == "preview" or not output_of("status", "out").startswith("Finished")
    CASES[name].run()
    assert paid_for() == list(CASES[name].missing)
    assert_same_result("out", stored / "resumed" / name / "out")
    assert output_of("status", "out").startswith("Finished")


def test_steps_that_were_replayed_once_lose_only_the_calls_of_an_erased_row(stored, paid_for, output_of):
    copy(stored / "disk/steps")
    CASES["steps"].run()
    assert "1 row(s) in" in output_of("forget", "out", "--where", "text=two", "--yes")
    write("in/a.parquet", {"text": ["one"]})
    assert (CASES["steps"].run()["rows"], paid_for()) == (3, [])


def test_a_preview_that_is_run_again_gives_the_same_rows(stored):
    copy(stored / "disk/preview")
    CASES["preview"].run(preview=2)
    expected = pq.read_table(stored / "disk/preview/out/_preview")
    assert pq.read_table("out/_preview").select(expected.column_names).equals(expected)


@pytest.mark.parametrize("name", cases.CACHES)
def test_a_cache_answers_a_new_destination(name, stored, fake, paid_for):
    copy(stored / "disk" / name)
    shutil.rmtree("out")
    CASES[name].run(answer_cache_days=30)
    assert (paid_for(), fake.starts) == ([], [])
    assert_same_rows("out", stored / "disk" / name / "out")


@pytest.mark.parametrize("name", ["model_in_a_folder", "model_on_the_hub", "remote_model"])
def test_the_same_model_is_asked_for_a_new_shard_alone(name, stored, fake, paid_for):
    copy(stored / "disk" / name)
    write("in/c.parquet", {"prompt": ["new"]})
    assert CASES[name].run()["rows"] == 5
    assert paid_for() == ["new"]
    assert name != "model_on_the_hub" or f"--revision {cases.COMMIT}" in " ".join(fake.starts[0]["argv"])


@pytest.mark.parametrize("name", ["steps", "ask_again", "images_by_path", "samples", "prompt_function"])
def test_overwrite_pays_for_no_answer_that_is_stored(name, stored, fake):
    copy(stored / "disk" / name)
    CASES[name].run(overwrite=True)
    assert fake.starts == []
    assert_same_rows("out", stored / "disk" / name / "out")


def test_other_weights_are_refused_and_cost_no_result(stored):
    copy(stored / "disk/model_in_a_folder")
    write("model/model.safetensors", bytes(range(250)) * 5020)
    with pytest.raises(WouldMixResults):
        CASES["model_in_a_folder"].run()
    assert_same_rows("out", stored / "disk/model_in_a_folder/out")


def test_an_edited_instruction_is_refused_and_costs_no_result(stored):
    copy(stored / "disk/prompt_function")
    with pytest.raises(WouldMixResults):
        CASES["prompt_function"].run(prompt=lambda row: f"Into Dutch: {row['text']}")
    assert_same_rows("out", stored / "disk/prompt_function/out")


def test_a_new_night_of_an_eval_finds_its_baseline_and_its_trend(stored):
    """The first stored night passed, the second was accepted, and the third regressed."""
    copy(stored / "nights")
    cases.length.calls.clear()
    night = {"results": "history/answers/2026-03-01", "destination": "history/evals/2026-03-04", "as_of": "2026-03-04"}
    assert_holds(
        evaluate(Eval(**cases.EVAL, **night)),
        {
            "verdict": "passed",
            "notes": [],
            "baseline": {"destination": str(Path.cwd() / "history/evals/2026-03-02")},
            "scores": {"final_number": {"score": 0.9, "comparison": {"better": 12, "worse": 0}}},
        },
    )
    assert len(cases.length.calls) == 80, "The function scores the new night's 80 rows, and not the baseline's again."
    report = Path("history/evals/2026-03-04/_report.html").read_text()
    assert [day for day in cases.NIGHTS if day not in report] == []


OWN = [{"name": name, **benchmark} for name, benchmark in cases.BENCHMARKS.items()]


def test_a_suite_that_is_run_again_pays_nothing(stored, paid_for):
    copy(stored / "nights")
    assert cases.run_suite("2026-03-01", OWN)["verdict"] == "passed"
    assert paid_for() == []
    for name in cases.BENCHMARKS:
        found, expected = (Path(each, "history/suites/2026-03-01", name) for each in (".", stored / "nights"))
        assert_same_rows(found / "_answers", expected / "_answers")
        scores = pq.read_table(expected / "scores.parquet")
        assert pq.read_table(found / "scores.parquet").select(scores.column_names).equals(scores)


def test_a_new_night_of_a_suite_finds_each_benchmarks_baseline(stored):
    copy(stored / "nights")
    summary = cases.run_suite("2026-03-02", [*OWN, cases.HARNESS_TASK])
    compared = {"verdict": "passed", "pairing": {"paired": 40}}
    assert_holds(summary["benchmarks"], dict.fromkeys([*cases.BENCHMARKS, "quiz"], compared))
