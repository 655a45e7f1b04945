"""What the release 628212e stored opens whole, and nothing in it is asked for twice. `make_628212e.py` describes it."""

import json
import shutil
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import EvalGateFailed, InvalidInput, WouldMixResults
from airflow_llm_provider.evals import Eval, evaluate
from airflow_llm_provider.hooks import EngineHook
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.planning.fingerprint import engine_stamp
from tests.stored.cases_628212e import CASES, COMMIT, EVAL, NIGHTS, ON_DISK, ON_S3, UNFINISHED, UNSERVED, length
from tests.stored.support import (
    MODEL,
    assert_holds,
    assert_same_result,
    assert_same_rows,
    copy,
    read_json,
    unpack,
    write_lines,
)
from tests.support.fake_engine import answer_to


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    """The unpacked archive, which the tests only read."""
    return unpack("628212e", tmp_path_factory.mktemp("stored"))


@pytest.fixture
def rerun(stored, fake, monkeypatch):
    """Run a case's job again, by default on a copy in the current folder, whose shards all have new stamps."""
    # Nothing listens there, so a run that needed this server would fail.
    monkeypatch.setenv("AIRFLOW_CONN_SERVER", json.dumps({"conn_type": "llm", "host": "http://127.0.0.1:9"}))
    shutil.copytree(stored / "model", "model")
    shutil.copy(stored / "photo.png", ".")
    fake.let_go()

    def rerun(name, folder=".", engine=None, **changes):
        return EngineHook(engine or CASES[name].engine).run(**CASES[name].job(folder) | changes)

    return rerun


# Two cases are only opened. A rerun would fetch an image on the web for one, and list a bucket for the other.
@pytest.mark.parametrize(
    "name", [name for name in ON_DISK if name not in (*UNFINISHED, "image_addresses", "jetstream")]
)
def test_a_finished_destination_is_whole_and_starts_no_engine(name, stored, rerun, fake):
    copy(stored / "disk" / name)
    assert rerun(name)["new_rows"] == 0
    assert fake.starts == []
    assert_same_result("out", stored / "disk" / name / "out")


@pytest.mark.parametrize("name", UNSERVED)
def test_the_digest_of_an_engines_settings_stays(name, stored):
    """The other engines show this by a refused row, which isn't asked again. A random suffix follows the digest."""
    digest = read_json(stored / "disk" / name / "out/_plan.json")["settings"].partition("-")[0]
    assert engine_stamp(parse_engine(CASES[name].engine)) == digest


@pytest.mark.parametrize("name", UNFINISHED)
def test_an_unfinished_destination_asks_only_for_what_is_missing(name, stored, rerun, fake):
    copy(stored / "disk" / name)
    rerun(name)
    assert fake.prompts == list(CASES[name].missing)
    # That release counted a row's prompt once, though each of its choices is billed for it.
    billed = {"prompt_tokens": 13} if name == "killed_loglikelihood" else {}
    assert_same_result("out", stored / "resumed" / name, **billed)


@pytest.mark.parametrize("name", ON_S3)
def test_while_the_stamps_match_a_finished_shard_is_not_read(name, stored, rerun, fake, lake):
    """Every run reads the first shard, to check the prompt. The second is read for rows to ask, or for a function."""
    lake.upload(stored / "s3" / name, name)
    lake.upload(stored / "model", "model")
    rerun(name, f"s3://lake/{name}")
    missing = list(CASES[name].missing)
    assert (fake.prompts, bool(fake.starts)) == (missing, bool(missing))
    assert lake.was_read(lake.keys(f"{name}/in/")[1]) == (bool(missing) or name == "prompt_function")
    expected = stored / "resumed" / name if missing else stored / "s3" / name / "out"
    assert_same_result(lake.download(f"{name}/out", Path("out")), expected)


@pytest.mark.parametrize("name", ON_DISK)
def test_status_counts_every_stored_row(name, stored, output_of):
    folder = stored / "disk" / name / "out"
    shown = output_of("status", folder)
    killed = {"killed": "7 of 8", "killed_embedding": "64 of 65", "killed_loglikelihood": "2 of 3"}
    done = killed.get(name) or "{0} of {0}".format(pq.read_table(folder).num_rows)
    assert shown.startswith("Not finished" if name in killed else "Finished at")
    assert f" {done} " in shown


def test_status_names_the_stored_errors(stored, output_of):
    shown = output_of("status", stored / "disk/permanent_errors/out")
    for error in ("rejected", "invalid_input", "too_long", "crashed_engine", "a.parquet:1", "bad value"):
        assert error in shown


def test_a_changed_job_is_refused_and_costs_no_result(stored, rerun):
    copy(stored / "disk/finished")
    with pytest.raises(WouldMixResults, match="max_tokens"):
        rerun("finished", sampling={"max_tokens": 8})
    with pytest.raises(WouldMixResults, match="prompt"):
        rerun("finished", prompt="Say ${prompt}")
    assert_same_rows("out", stored / "disk/finished/out")


def test_a_changed_shard_is_refused_and_then_asked_for_alone(stored, rerun, fake):
    copy(stored / "disk/csv")
    Path("in/b.csv").write_text("id,text,note\n03,Changed,x\n")
    with pytest.raises(WouldMixResults, match=r"b\.csv"):
        rerun("csv")
    assert rerun("csv", overwrite="inputs")["rows"] == 3
    assert fake.prompts == ["03: Changed (x)"]


def test_a_new_shard_is_asked_for_alone_and_takes_a_number_that_was_never_used(stored, rerun, fake):
    copy(stored / "disk/removed_shard")
    write_lines(Path("in/0.jsonl"), [{"prompt": "new"}])
    assert rerun("removed_shard")["rows"] == 5
    assert fake.prompts == ["new"]
    assert pq.read_table("out/part-00000003-000000.parquet")["llm_response"].to_pylist() == [answer_to("new")]


def test_a_model_on_the_hub_stays_at_its_commit(stored, rerun, fake):
    copy(stored / "disk/model_on_the_hub")
    write_lines(Path("in/c.jsonl"), [{"prompt": "new"}])
    rerun("model_on_the_hub")
    assert fake.prompts == ["new"]
    assert f"--revision {COMMIT}" in " ".join(fake.starts[0]["argv"])


def test_permanent_errors_are_asked_again_once_the_engines_options_change(stored, rerun, fake):
    copy(stored / "disk/completion")
    rerun("completion", engine=VLLM(model=MODEL, max_model_len=8192))
    assert fake.prompts == ["Q: REJECT\nA:"]


def score(day, answers_of, **changes):
    arguments = {"results": f"history/answers/{answers_of}", "destination": f"history/evals/{day}", "as_of": day}
    return evaluate(Eval(**EVAL | arguments | changes))


def test_a_new_night_finds_its_baseline_and_its_trend(stored):
    """The first stored night passed, the second was accepted, and the third regressed."""
    shutil.copytree(stored / "history", "history")
    length.calls.clear()
    summary = score("2026-03-04", answers_of="2026-03-01")
    assert_holds(
        summary,
        {
            "verdict": "passed",
            "baseline": {"destination": str(Path.cwd() / "history/evals/2026-03-02")},
            "pairing": {"paired": 40},
            "scores": {"final_number": {"score": 0.9, "comparison": {"better": 12, "worse": 0}}},
        },
    )
    assert summary["notes"] == [], "No scorer has changed since the baseline."
    assert len(length.calls) == 80, "The function scores the new night's 80 rows, and not the baseline's again."
    report = Path("history/evals/2026-03-04/_report.html").read_text()
    assert [day for day in NIGHTS if day not in report] == []


def test_a_stored_night_is_a_fixed_baseline(stored):
    shutil.copytree(stored / "history", "history")
    with pytest.raises(EvalGateFailed) as failure:
        score("2026-03-04", answers_of="2026-03-02", baseline="history/evals/2026-03-01", history=None)
    comparison = {"better": 0, "worse": 12}
    assert_holds(
        failure.value.summary, {"verdict": "regressed", "scores": {"final_number": {"comparison": comparison}}}
    )


def test_a_stored_night_that_is_scored_again_keeps_its_place_and_its_figures(stored):
    shutil.copytree(stored / "history", "history")
    score("2026-03-03", answers_of="2026-03-03", as_of=None, on_regression="warn")

    def figures(folder):
        text = Path(folder, "history/evals/2026-03-03/_summary.json").read_text()
        summary = json.loads(text, parse_float=lambda number: round(float(number), 9))
        free = ("format_version", "message", "results", "destination", "report", "baseline")
        return {key: value for key, value in summary.items() if key not in free}

    assert_holds(figures("."), figures(stored))
    found, expected = (pq.read_table(Path(each, "history/evals/2026-03-03/scores.parquet")) for each in (".", stored))
    assert found.select(expected.column_names).equals(expected)


def test_an_eval_knows_that_a_killed_job_has_not_finished(stored):
    with pytest.raises(InvalidInput, match="_SUCCESS"):
        evaluate(Eval(results=stored / "disk/killed/out", destination="scores", scorer="exact", expected="text"))
