import json
import pathlib
import shutil
import signal

import pyarrow as pa
import pytest

from airflow_llm_provider.errors import EngineError, InvalidInput, StorageError, TooManyErrors, WouldMixResults
from tests.support.jobs import Bench, wait_for


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def done(bench):
    """A finished job of three parts in two shards."""
    bench.prompts = bench.write(400, "a.parquet") + bench.write(50, "b.parquet")
    bench.run()
    bench.fake.forget()
    return bench


def refused(bench, said, **arguments):
    before, starts = snapshot(bench.destination), bench.fake.starts
    with pytest.raises(WouldMixResults, match=said):
        bench.run(**arguments)
    assert (snapshot(bench.destination), bench.fake.starts) == (before, starts)


def test_after_sigkill_another_machine_repeats_only_what_was_in_flight(bench):
    prompts = bench.write([f"{'wait WAIT' if number % 10 == 0 else 'row'} {number}" for number in range(500)])
    with bench.running(max_concurrency=8) as task:
        wait_for(lambda: len(bench.fake.requests) == 458)
        wait_for(lambda: "450 of them in the journal" in bench.cli("status", "out").stdout)
        task.send_signal(signal.SIGKILL)
    other = Bench(bench.folder / "other")
    shutil.copytree(bench.source, other.source)
    shutil.copytree(bench.destination, other.destination)
    (other.fake.folder / "go").touch()
    assert other.run()["new_rows"] == len(other.fake.requests) == 50
    other.assert_answered(prompts)
    assert not list(other.destination.glob("_journal/*"))


def test_what_changes_no_answer_reuses_everything_and_starts_no_engine(done):
    done.write(done.prompts[:400], "a.parquet", compression="gzip", row_group_size=7)
    options = {"gpu_memory_utilization": 0.5, "replicas": 2, "tensor_parallel": 2, "max_model_len": 99}
    for arguments in (
        {"max_concurrency": 3, "overwrite": True},
        {"engine": done.fake.engine(options)},
        {"engine": done.fake.engine({"runtime": {"kind": "remote", "url": "http://127.0.0.1:9"}})},
        {"prompt": "${prompt}", "sampling": {"temperature": 0, "max_tokens": "1024"}},
        {"prompt": lambda row: row["prompt"]},
    ):
        assert done.run(**arguments)["new_rows"] == 0
    assert done.fake.starts == 1
    assert done.manifest["engine_version"] == "0.0.fake"
    done.assert_answered(done.prompts)


def test_a_changed_job_is_refused_with_the_difference_named(done):
    for said, options in {
        "engine.model was 'fake/model', and is now 'other'": {"model": "other"},
        "revision was not there, and is now 'v2'": {"revision": "v2"},
        "engine.dtype": {"dtype": "float16"},
        "engine.args": {"args": ["--seed", "1"]},
    }.items():
        refused(done, said, engine=done.fake.engine(options))
    refused(done, r"sampling.temperature was 0.0, and is now 0.5", sampling={"temperature": 0.5}, overwrite="inputs")
    refused(done, "mode was", mode="completion")
    refused(done, r"prompt was not there, and is now 'Say \$", prompt="Say ${prompt}", overwrite="inputs")
    refused(done, "system was", system="Be brief.")
    refused(done, "columns.prompt", keep_columns=[])


def test_overwrite_true_redoes_a_changed_job_and_leaves_other_files_alone(done):
    (done.destination / "_notes.txt").write_text("mine")
    assert done.run(prompt="SAY new ${prompt}", overwrite=True)["new_rows"] == 450
    assert [row["llm_response"] for row in done.rows] == [f"new {prompt}" for prompt in done.prompts]
    assert (done.destination / "_notes.txt").read_text() == "mine"


def test_an_overwrite_that_cant_start_costs_no_result(done):
    with pytest.raises(EngineError):
        done.run(engine=done.fake.engine({"model": "typo"}, die_saying="no such model"), overwrite=True)
    assert not done.succeeded
    assert done.run()["new_rows"] == 0
    done.assert_answered(done.prompts)


def test_a_function_may_load_its_data_lazily_and_a_changed_file_shows_in_the_first_part(bench):
    def fresh():
        path, loaded = str(bench.folder / "prefix"), {}
        return lambda row: loaded.setdefault("prefix", pathlib.Path(path).read_text()) + row["prompt"]

    bench.write(3)
    (bench.folder / "prefix").write_text("one")
    bench.run(prompt=fresh())
    assert bench.run(prompt=fresh())["new_rows"] == 0
    (bench.folder / "prefix").write_text("two")
    refused(bench, "gives other prompts", prompt=fresh())


def test_a_glob_that_reaches_the_destination_never_reads_results(bench):
    bench.write(3)
    job = {"source": f"{bench.folder}/**/*.parquet", "keep_columns": ["prompt"]}
    assert [bench.run(**job)["rows"] for _ in range(2)] == [3, 3]


def test_a_source_added_to_the_list_keeps_the_others_results(done):
    more = done.write(2, "../more/a.parquet")
    assert done.run(source=[done.source, done.folder / "more"])["new_rows"] == 2
    done.assert_answered(done.prompts + more)


def test_where_every_row_was_refused_a_rerun_asks_again(bench):
    prompts = bench.write(3)
    with pytest.raises(TooManyErrors):
        bench.run(engine=bench.fake.engine(context=100))
    bench.run()
    bench.assert_answered(prompts)


def test_a_changed_row_is_refused_and_then_only_that_row_is_asked(done):
    done.prompts[300] = "changed"
    done.write(done.prompts[:400], "a.parquet")
    refused(done, r'(?s)the rows of a.parquet have changed.*overwrite="inputs"')
    assert done.run(overwrite="inputs")["new_rows"] == 1
    done.assert_answered(done.prompts)
    assert done.run()["new_rows"] == 0


def test_a_vanished_or_shortened_shard_is_refused_and_then_its_rows_go(done):
    (done.source / "b.parquet").unlink()
    done.write(done.prompts[:250], "a.parquet")
    refused(done, "(?s)a.parquet have changed.*b.parquet is gone")
    done.run(overwrite="inputs")
    assert not done.fake.requests
    done.assert_answered(done.prompts[:250])


def test_a_new_shard_comes_after_the_others_whatever_its_name(done):
    new = done.write({"prompt": pa.array(["late"]).dictionary_encode()}, "0.parquet")
    assert done.run()["new_rows"] == 1
    done.assert_answered(done.prompts + new["prompt"].to_pylist())


def test_a_new_column_is_a_change_and_a_real_conflict_names_both_files(done):
    done.write({"prompt": ["c"], "extra": [1]}, "c.parquet")
    refused(done, "columns.extra was not there")
    done.write({"prompt": [1]}, "c.parquet")
    with pytest.raises(InvalidInput, match=r"a\.parquet.*c\.parquet"):
        done.run()


def test_a_rerun_asks_again_for_passing_errors_and_for_lasting_ones_if_the_engine_changed(bench):
    prompts = bench.write(["fine", "FLAKY", "one two three"])
    (bench.fake.folder / "outage").touch()
    arguments = {"max_attempts": 1, "max_error_rate": 1, "sampling": {"max_tokens": 1}}
    bench.run(engine=bench.fake.engine(context=3), **arguments)
    assert bench.errors == {1: "unavailable", 2: "too_long"}
    (bench.fake.folder / "outage").unlink()
    for options, asked in (({}, ["FLAKY"]), ({}, []), ({"max_model_len": 9}, ["one two three"])):
        bench.fake.forget()
        bench.run(engine=bench.fake.engine(options), **arguments)
        assert bench.fake.prompts == asked
    bench.assert_answered(prompts)


def test_a_job_that_never_got_an_answer_can_be_changed_freely(bench):
    prompts = bench.write(3)
    with pytest.raises(EngineError):
        bench.run(engine=bench.fake.engine({"model": "typo"}, die_saying="no such model"))
    bench.run()
    bench.assert_answered(prompts)


def test_a_missing_damaged_or_late_part_is_made_again(done):
    other = Bench(done.folder / "other")
    other.write(400)
    other.run(prompt="another job ${prompt}")
    first, second, third = sorted(done.destination.glob("*.parquet"))
    shutil.copy(other.destination / first.name, first)
    second.write_bytes(second.read_bytes()[:100])
    third.unlink()
    assert "parts have changed since" in done.cli("status", "out").stdout
    done.run()
    done.assert_answered(done.prompts)


def test_results_without_their_plan_are_not_adopted(done):
    (done.destination / "_plan.json").unlink()
    refused(done, "_plan.json")


def test_a_later_format_is_refused_and_not_misread(done):
    plan = done.destination / "_plan.json"
    plan.write_text(json.dumps(json.loads(plan.read_text()) | {"format_version": 99}))
    with pytest.raises(InvalidInput, match="Upgrade"):
        done.run()


def test_a_zombie_stops_once_the_plan_is_another_runs(bench):
    prompts = bench.write(["WAIT"])
    other = Bench(bench.folder / "other")
    (other.fake.folder / "go").touch()
    with bench.running(prompt="zombie ${prompt}") as zombie:
        wait_for(lambda: bench.fake.requests)
        bench.run(engine=other.fake.engine())
        (bench.fake.folder / "go").touch()
        assert zombie.wait() == 1
    assert "was replaced while this run worked" in bench.log
    bench.assert_answered(prompts)


def test_success_is_withdrawn_before_a_part_changes(done):
    done.write(["WAIT"], "c.parquet")
    with done.running():
        wait_for(lambda: done.fake.requests)
        assert not done.succeeded


def test_a_shard_that_changes_during_the_run_fails_it(bench):
    for name in "abcdefg":
        bench.write(1, f"{name}.parquet")

    def rewrite_the_last_shard(row):
        if row["prompt"].startswith("b"):
            bench.write(2, "g.parquet")
        return row["prompt"]

    with pytest.raises(StorageError, match=r"g\.parquet. The file changed"):
        bench.run(prompt=rewrite_the_last_shard)
    assert not bench.succeeded


def test_a_new_checkpoint_in_the_same_folder_is_a_changed_model(bench):
    weights = bench.folder / "model" / "model.safetensors"
    weights.parent.mkdir()
    weights.write_bytes(b"a" * 100_000)
    engine = bench.fake.engine({"model": str(weights.parent)})
    bench.write(2)
    bench.run(engine=engine)
    weights.write_bytes(b"a" * 100_000)
    assert bench.run(engine=engine)["new_rows"] == 0
    weights.write_bytes(b"b" * 100_000)
    refused(bench, "revision was", engine=engine)


def test_a_hub_model_stays_at_the_commit_that_the_destination_first_used(bench, monkeypatch):
    monkeypatch.setenv("HF_HUB_CACHE", str(bench.folder / "hub"))
    cached = bench.folder / "hub" / "models--fake--model"

    def run_with_main_at(commit, shard):
        for name, text in {"refs/main": commit, f"snapshots/{commit}/config.json": "{}"}.items():
            (cached / name).parent.mkdir(parents=True, exist_ok=True)
            (cached / name).write_text(text)
        bench.write(1, shard)
        assert bench.cli("run", bench.job_file()).returncode == 0
        argv = bench.fake.start(bench.fake.starts - 1)["argv"]
        return argv[argv.index("--revision") + 1]

    assert run_with_main_at("a" * 40, "a.parquet") == "a" * 40
    assert run_with_main_at("b" * 40, "b.parquet") == "a" * 40
    shutil.rmtree(bench.destination)
    assert run_with_main_at("b" * 40, "c.parquet") == "b" * 40
