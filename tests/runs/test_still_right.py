"""A stored answer is right if the same model would be sent the same request, and in no other case."""

import importlib.util
import json
import logging
import os
import sys

import pytest

from airflow_llm_provider.errors import InvalidJob, Paused, PlanReplaced, TooManyErrors, WouldMixResults
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.planning import check_jobs, open_jobs, plan_jobs
from airflow_llm_provider.run import finish_shares, plan_shares, work_share
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.support.fake_engine import answer_to
from tests.support.jobs import MODEL

PNG = b"\x89PNG "


@pytest.fixture
def job(bench, fake_server):
    """Runs the job on the module's server, and keeps the prompts that the run has sent in `sent`."""

    def run(**arguments):
        fake_server.forget()
        try:
            return bench.run(**{"engine": fake_server.as_engine, **arguments})
        finally:
            run.sent = sorted(fake_server.prompts)

    yield run
    for name in ("names", "outage"):
        (fake_server.folder / name).unlink(missing_ok=True)


@pytest.fixture
def load(bench, monkeypatch):
    """Saves a module of the user's, and imports it as a new process would."""
    monkeypatch.syspath_prepend(bench.folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def load(text):
        (bench.folder / "users_dag.py").write_text(text)
        sys.modules.pop("users_dag", None)
        importlib.invalidate_caches()
        return importlib.import_module("users_dag")

    yield load
    sys.modules.pop("users_dag", None)


def refusal(job, **arguments):
    with pytest.raises(WouldMixResults) as caught:
        job(**arguments)
    assert job.sent == []
    return str(caught.value)


def test_an_edited_value_that_only_a_later_shard_uses_is_shown_and_costs_only_its_rows(bench, job, load):
    text = (
        "HINTS = {'a': 'Be kind.', 'b': %r}\nprompt = lambda row: ' '.join(map(HINTS.get, row['tags'])) + row['text']"
    )
    bench.write({"text": ["first", "second"], "tags": [["a"], ["a"]]})
    bench.write({"text": ["third", "fourth"], "tags": [["a"], ["a", "b"]]}, "b.parquet")
    job(prompt=load(text % "Be brief.").prompt)
    assert job(prompt=load(f"# A comment.\n{text % 'Be brief.'}").prompt)["new_rows"] == 0
    edited = load(text % "Be long.").prompt
    said = refusal(job, prompt=edited, overwrite="inputs")
    assert "row b.parquet:1 asked 'Be kind. Be brief.fourth'\nand would now ask 'Be kind. Be long.fourth'" in said
    job(prompt=edited, overwrite=True)
    assert job.sent == ["Be kind. Be long.fourth"]


@pytest.mark.parametrize("kind", ["prompt", "steps"])
def test_an_instruction_in_a_file_is_a_change_and_a_comment_is_none(bench, job, load, kind):
    text = f"""
from pathlib import Path
def prompt(row):
    return Path({str(bench.folder / "instruction")!r}).read_text() + row["prompt"]
async def steps(row, llm):
    return (await llm(prompt(row))).text
"""
    bench.write(["one", "two"])
    (bench.folder / "instruction").write_text("Summarise: ")
    job(**{kind: getattr(load(text), kind)})
    for comment in ("", "# A comment."):
        assert (job(**{kind: getattr(load(text + comment), kind)})["new_rows"], job.sent) == (0, [])
    (bench.folder / "instruction").write_text("Translate: ")
    function = {kind: getattr(load(text + "# A comment."), kind)}
    assert "a.parquet:0 asked 'Summarise: one'\nand would now ask 'Translate: one'" in refusal(job, **function)
    job(**function, overwrite=True)
    assert [row["llm_response"] for row in bench.rows] == [answer_to("Translate: one"), answer_to("Translate: two")]


def test_a_replay_repeats_no_side_effect_and_refuses_another_result(bench, job, load, caplog):
    caplog.set_level(logging.INFO, "airflow_llm_provider")
    text = f"""
def mail(text):
    with open({str(bench.folder / "mails")!r}, "a") as file:
        file.write("sent ")
async def steps(row, llm):
    answer = await llm(row["prompt"])
    await llm.once(mail, answer.text)
    return answer.text
"""
    bench.write(["SAY hi", "REJECT"])
    arguments = {"max_error_rate": 0.5, "answer_cache": str(bench.folder / "cache")}
    job(steps=load(text).steps, **arguments)
    job(steps=load(text).steps, **arguments)
    assert "run again on their stored answers" not in caplog.text
    job(steps=load(f"\n\nUNUSED = 1\n{text}").steps, **arguments)
    assert "run again on their stored answers" in caplog.text
    assert (job.sent, (bench.folder / "mails").read_text(), bench.errors) == ([], "sent ", {1: "rejected"})
    louder = load(text.replace("return answer.text", "return answer.text.upper()")).steps
    assert "had the result 'hi'\nand would now have 'HI'" in refusal(job, steps=louder, **arguments)


def test_calls_that_came_from_the_cache_can_be_replayed_without_it(bench, job, load):
    text = "async def steps(row, llm):\n    return (await llm(row['prompt'])).text\n"
    bench.write(2)
    job(steps=load(text).steps, answer_cache=str(bench.folder / "cache"), destination=str(bench.folder / "earlier"))
    assert job(steps=load(text).steps, answer_cache=str(bench.folder / "cache"))["reused"] == 2
    job(steps=load(f"{text}OTHER = 1").steps)
    assert job.sent == []


def test_a_mended_function_runs_its_failed_rows_again_without_overwrite(bench, job):
    bench.write({"text": ["a", "b"], "tag": ["x", None]})
    job(prompt=lambda row: row["text"] + row["tag"], max_error_rate=0.5)
    job(prompt=lambda row: row["text"] + (row["tag"] or ""))
    assert (job.sent, bench.errors) == (["b"], {})


@pytest.mark.parametrize("in_messages", [False, True])
def test_a_replaced_image_is_a_changed_input_and_a_touched_one_is_not(bench, job, in_messages):
    images = [bench.folder / name for name in ("a.png", "b.png")]
    for image in images:
        image.write_bytes(PNG + image.name.encode())
    if arguments := {} if in_messages else {"image_columns": ["image"]}:
        bench.write({"prompt": ["What is it?"] * 2, "image": list(map(str, images))})
    else:
        parts = [[{"type": "image_url", "image_url": {"url": str(image)}}] for image in images]
        bench.write({"messages": [json.dumps([{"role": "user", "content": content}]) for content in parts]})
    job(**arguments)
    os.utime(images[0], (0, 0))
    assert (job(**arguments)["new_rows"], job.sent) == (0, [])
    images[1].write_bytes(PNG + b"other")
    said = refusal(job, **arguments)
    assert all(words in said for words in ("a file that a row of a.parquet names", "a.parquet:1", 'overwrite="inputs"'))
    job(**arguments, overwrite="inputs")
    assert len(job.sent) == 1


def test_a_few_changed_bytes_of_the_weights_are_another_model(bench):
    (weights := bench.folder / "model/model.safetensors").parent.mkdir()
    weights.write_bytes(bytes(8 << 20))
    engine = bench.fake.engine({"model": str(weights.parent)})
    bench.write(1)
    bench.run(engine=engine)
    with weights.open("r+b") as file:
        file.seek(100_000)
        file.write(b"\1")
    with pytest.raises(WouldMixResults, match="revision was"):
        bench.run(engine=engine, overwrite="inputs")
    assert bench.run(engine=engine, overwrite=True)["new_rows"] == 1


def test_weights_that_change_before_the_engine_loads_them_give_no_result(bench):
    (weights := bench.folder / "model.gguf").write_text("planned")

    def prompt(row):
        weights.write_text("loaded")
        return row["prompt"]

    bench.write(1)
    with pytest.raises(InvalidJob, match="have changed since the job was planned"):
        bench.run(engine=bench.fake.engine({"model": str(weights)}), prompt=prompt)
    assert not list(bench.destination.glob("**/*.parquet")) + list(bench.destination.glob("_journal/*"))


def test_a_check_takes_a_model_that_is_not_here_for_unchanged_and_a_run_says_that_it_is_missing(bench):
    (weights := bench.folder / "model.gguf").write_text("weights")
    bench.write(1)
    arguments = {"answer_cache": str(bench.folder / "cache")}
    bench.run(engine=bench.fake.engine({"model": str(weights)}), **arguments)
    weights.unlink()
    engine = {"kind": "vllm", "model": str(weights)}
    assert check_jobs(parse_jobs(bench.job(engine=engine, **arguments)), {})[0].pending == []
    with pytest.raises(InvalidJob, match="answer_cache can't see"):  # An estimate adds its sample to the cache.
        run_until_stopped(
            plan_jobs(open_jobs(parse_jobs(bench.job(engine=engine, **arguments)), {}, writes=False)), Stop()
        )
    with pytest.raises(InvalidJob, match=r"model\.gguf can't be found from here"):
        bench.run(engine=engine, overwrite=True)
    assert bench.succeeded


def test_without_the_hub_the_engines_own_copy_says_the_commit_and_no_copy_is_refused(bench):
    bench.write(1)
    runtime = {"kind": "process", "env": {"HF_HOME": str(bench.folder / "home")}}
    jobs = parse_jobs(bench.job(engine={"kind": "vllm", "model": MODEL, "runtime": runtime}))
    with pytest.raises(InvalidJob, match=r"can't be found from here.*revision") as caught:
        run_until_stopped(plan_jobs(open_jobs(jobs, {})), Stop())
    assert caught.value.retryable
    for name, text in {"refs/main": "a" * 40, f"snapshots/{'a' * 40}/model.gguf": "weights"}.items():
        (file := bench.folder / "home/hub/models--fake--model" / name).parent.mkdir(parents=True)
        file.write_text(text)
    assert run_until_stopped(plan_jobs(open_jobs(jobs, {})), Stop())[1][0].plan.weights == "a" * 40


def test_a_model_that_only_the_workers_could_see_needs_a_revision(bench):
    bench.write(1)
    engine = {"kind": "vllm", "model": "/models/elsewhere"}
    with pytest.raises(InvalidJob, match=r"/models/elsewhere can't be found from here.*revision"):
        run_until_stopped(plan_shares(parse_jobs(bench.job(engine=engine)), {}, 2), Stop())
    assert run_until_stopped(plan_shares(parse_jobs(bench.job(engine=engine | {"revision": "1"})), {}, 2), Stop())[1]


def test_another_command_misses_the_cache_and_keeps_the_destination(bench):
    def run(quantization, destination):
        engine = bench.fake.engine({"revision": "a" * 40})
        engine["runtime"]["command"] += ["--quantization", quantization]
        cache = str(bench.folder / "cache")
        return bench.run(engine=engine, answer_cache=cache, destination=str(bench.folder / destination))["new_rows"]

    bench.write(1)
    assert [run("fp8", "one"), run("fp8", "two"), run("awq", "three"), run("awq", "one")] == [1, 0, 1, 0]


def test_a_remote_model_under_a_new_name_is_refused_with_both_names(bench, job, fake_server):
    def serve(*names):
        (fake_server.folder / "names").write_text(json.dumps(names))

    serve("m-2026-01")
    bench.write(["a", "b"])
    assert job()["models"] == ["m-2026-01"]
    serve("m-2026-01-eu", "m-2026-01")
    bench.write(["c", "d"], "b.parquet")
    assert job()["models"] == ["m-2026-01", "m-2026-01-eu"]
    serve("m-2026-02")
    bench.write(["e"], "c.parquet")
    assert "'m-2026-01', 'm-2026-01-eu', and now name it 'm-2026-02'" in refusal(job, overwrite="inputs")
    assert (job(overwrite=True)["models"], job.sent) == (["m-2026-02"], list("abcde"))
    assert job()["new_rows"] == 0


def test_the_cache_gives_no_answer_of_a_remote_model_that_has_changed(bench, job, fake_server):
    def night(name, prompts):
        (fake_server.folder / "names").write_text(json.dumps([name]))
        bench.write(prompts)
        folder = bench.folder / f"night-{len(list(bench.folder.glob('night-*')))}"
        return job(answer_cache=str(bench.folder / "cache"), destination=str(folder))["models"], job.sent

    assert night("old", ["a"]) == (["old"], ["a"])
    assert night("old", ["a", "b"]) == (["old"], ["b"])
    assert night("new", ["a", "c"]) == (["new"], ["a", "c"])
    assert night("new", ["a", "b", "c"]) == (["new"], ["b"])


def test_an_adapters_name_in_a_reply_is_no_other_model(bench, job):
    def write(prompts, name):
        bench.write({"prompt": prompts, "own": [{"adapter": "an-adapter"}] * len(prompts)}, name)

    arguments = {"sampling_column": "own", "answer_cache": str(bench.folder / "cache")}
    write(["a"], "a.parquet")
    job(**arguments)
    write(["b"], "b.parquet")
    job(**arguments)
    write(["c"], "c.parquet")
    job(**arguments, destination=str(bench.folder / "next"))
    assert job.sent == ["c"]


def test_a_paused_job_finishes_after_the_job_before_it_has_mended_a_row(bench, job, fake_server):
    bench.write(["FLAKY SAY b", *(f"SAY {number}" for number in range(19))])
    second = {"source": str(bench.destination), "destination": str(bench.folder / "next"), "column_prefix": "check_"}
    arguments = {"max_attempts": 1, "max_error_rate": 0.5, "max_concurrency": 1}
    arguments["jobs"] = [{}, second | {"prompt": "Check ${llm_response:-nothing}"}]
    (fake_server.folder / "outage").touch()
    with pytest.raises(Paused):
        job(**arguments, token_budget=120)
    (fake_server.folder / "outage").unlink()
    before = {prompt for prompt in job.sent if prompt.startswith("Check")}
    assert 1 < len(before) < 19
    assert [(one["rows"], one["failed"]) for one in job(**arguments, token_budget=120)] == [(20, 0), (20, 0)]
    assert "Check b" in job.sent
    assert before.isdisjoint(job.sent)


@pytest.mark.parametrize("prompt", ["Check ${llm_response}", "Check ${llm_response:-nothing}"])
def test_a_row_that_an_upstream_retry_has_mended_is_new_input(bench, job, fake_server, prompt):
    bench.write(["SAY a", "FLAKY SAY b"])
    second = {"source": str(bench.destination), "destination": str(bench.folder / "next"), "column_prefix": "check_"}
    arguments = {"jobs": [{}, second | {"prompt": prompt}], "max_attempts": 1, "max_error_rate": 0.5}
    (fake_server.folder / "outage").touch()
    job(**arguments)
    (fake_server.folder / "outage").unlink()
    assert [summary["failed"] for summary in job(**arguments)] == [0, 0]
    assert job.sent == ["Check b", "FLAKY SAY b"]
    bench.write(["SAY other", "FLAKY SAY b"])
    job(overwrite="inputs")
    assert "have changed" in refusal(job, **second, prompt=prompt)


def test_sampled_rows_that_were_asked_again_keep_their_answers_in_another_file(bench, job):
    arguments = {"sampling": {"temperature": 1, "max_tokens": 8}, "ask_again": {"sampling": {"max_tokens": 64}}}
    prompts = bench.write([f"NEEDS={20 * (number % 2)} row {number}" for number in range(8)])
    job(**arguments)
    before = {row["prompt"]: row["llm_response"] for row in bench.rows}
    (bench.source / "a.parquet").unlink()
    bench.write(prompts[::-1], "b.parquet")
    job(**arguments, overwrite="inputs")
    assert (job.sent, {row["prompt"]: row["llm_response"] for row in bench.rows}) == ([], before)


def test_more_room_for_asking_again_costs_only_the_rows_that_are_still_cut_off(bench, job):
    bench.write(["short", "NEEDS=100 a", "NEEDS=100 b", "NEEDS=200 c"])
    job(sampling={"max_tokens": 64})
    for most, sent in ((128, ["NEEDS=100 a", "NEEDS=100 b", "NEEDS=200 c"]), (256, ["NEEDS=200 c"]), (512, [])):
        summary = job(sampling={"max_tokens": 64}, ask_again={"sampling": {"max_tokens": most}}, overwrite=True)
        assert job.sent == sent
    assert summary["cut_off"] == 0


def test_workers_that_ran_different_versions_of_a_function_finish_nothing(bench, fake_server):
    def jobs(word):
        return parse_jobs(bench.job(engine=fake_server.as_engine, prompt=lambda row: f"{word} {row['prompt']}"))

    for name in ("a.parquet", "b.parquet"):
        bench.write(1, name)
    plans, _ = run_until_stopped(plan_shares(jobs("Old"), {}, 2), Stop())
    done = [run_until_stopped(work_share(jobs(word), {}, plans, n, 2), Stop()) for n, word in enumerate(["Old", "New"])]
    with pytest.raises(PlanReplaced, match=r"changed while its workers ran(.|\n)*'Old a.parquet row 0'"):
        run_until_stopped(finish_shares(jobs("New"), {}, plans, done), Stop())
    assert not bench.succeeded


@pytest.mark.parametrize("kind", ["prompt", "steps"])
def test_a_group_adds_nothing_to_an_earlier_runs_parts_with_a_function_edited_after_the_plan(
    bench, job, fake_server, load, kind
):
    text = "prompt = lambda row: %r + row['prompt']\nasync def steps(row, llm): return (await llm(prompt(row))).text"

    def jobs(word):
        return parse_jobs(bench.job(engine=fake_server.as_engine, **{kind: getattr(load(text % word), kind)}))

    bench.write(1)
    job(**{kind: getattr(load(text % "Old"), kind)})
    bench.write(1, "b.parquet")
    plans, _ = run_until_stopped(plan_shares(jobs("Old"), {}, 1), Stop())
    done = run_until_stopped(work_share(jobs("New"), {}, plans, 0, 1), Stop())
    with pytest.raises(PlanReplaced, match="changed while its workers ran"):
        run_until_stopped(finish_shares(jobs("New"), {}, plans, [done]), Stop())
    assert not bench.succeeded


@pytest.mark.parametrize("where", ["dag", "helper", "value"])
def test_workers_with_two_versions_of_a_function_that_has_no_stamp_finish_nothing(
    bench, fake_server, load, where, monkeypatch
):
    def jobs(word):
        (bench.folder / "users_helper.py").write_text(f"def word(): return {word if where == 'helper' else ''!r}")
        sys.modules.pop("users_helper", None)
        monkeypatch.setenv("WORD", word if where == "value" else "")
        text = "import os, random, users_helper\nWORD = os.environ['WORD']\nasync def steps(row, llm):\n"
        text += f"    return random.choice([WORD + users_helper.word() + {word if where == 'dag' else ''!r}])"
        return parse_jobs(bench.job(engine=fake_server.as_engine, steps=load(text).steps))

    for name in ("a.parquet", "b.parquet"):
        bench.write(1, name)
    plans, _ = run_until_stopped(plan_shares(jobs("Old"), {}, 2), Stop())
    done = [run_until_stopped(work_share(jobs(word), {}, plans, n, 2), Stop()) for n, word in enumerate(["Old", "New"])]
    with pytest.raises(PlanReplaced, match="had the result 'Old'"):
        run_until_stopped(finish_shares(jobs("New"), {}, plans, done), Stop())


def test_workers_with_one_version_of_a_function_that_draws_lots_are_not_replayed(bench, fake_server, load):
    def jobs():
        text = "import random\nLOTS = random.Random()\nasync def steps(row, llm): return str(LOTS.random())"
        return parse_jobs(bench.job(engine=fake_server.as_engine, steps=load(text).steps))

    for name in ("a.parquet", "b.parquet"):
        bench.write(1, name)
    plans, _ = run_until_stopped(plan_shares(jobs(), {}, 2), Stop())
    done = [run_until_stopped(work_share(jobs(), {}, plans, number, 2), Stop()) for number in range(2)]
    run_until_stopped(finish_shares(jobs(), {}, plans, done), Stop())
    assert bench.succeeded


def test_a_file_that_the_prompt_function_loads_for_a_validator_is_noted(bench, job, load):
    text = (
        "import functools, pathlib, pydantic\n"
        f"@functools.cache\ndef suffix(): return pathlib.Path({str(file := bench.folder / 'suffix')!r}).read_text()\n"
        "def prompt(row): return suffix() and row['prompt']\n"
        "class Answer(pydantic.BaseModel):\n    a: str\n"
        "    @pydantic.field_validator('a')\n    @classmethod\n    def add(cls, a): return a + suffix()\n"
    )

    def arguments(suffix):
        file.write_text(suffix)
        return {"prompt": (module := load(text)).prompt, "response_schema": module.Answer}

    bench.write(['SAY {"a": "x"}'])
    job(**arguments("old"))
    assert "judges an answer differently" in refusal(job, **arguments("new"))


def test_a_worker_that_is_retried_after_an_edit_mixes_no_two_functions_in_a_part(bench, job, fake_server, load):
    def jobs(word):
        text = f"async def steps(row, llm): return {word!r} + (await llm(row['prompt'])).text"
        arguments = {"steps": load(text).steps, "max_error_rate": 0, "max_attempts": 1}
        return parse_jobs(bench.job(engine=fake_server.as_engine, **arguments))

    bench.write(["first", "SLOW=0.5 FLAKY"])
    (fake_server.folder / "outage").touch()
    plans, _ = run_until_stopped(plan_shares(jobs("Old"), {}, 1), Stop())
    with pytest.raises(TooManyErrors):
        run_until_stopped(work_share(jobs("Old"), {}, plans, 0, 1), Stop())
    (fake_server.folder / "outage").unlink()
    done = run_until_stopped(work_share(jobs("New"), {}, plans, 0, 1), Stop())
    with pytest.raises(PlanReplaced, match="had the result 'Old"):
        run_until_stopped(finish_shares(jobs("New"), {}, plans, [done]), Stop())


def test_a_dag_file_under_another_module_name_is_the_same_job(bench, job, caplog):
    (file := bench.folder / "dag.py").write_text(
        "import enum, pydantic\n"
        "Mood = enum.Enum('Mood', {'good': 'good'})\n"
        "class Inner(pydantic.BaseModel):\n    mood: Mood\n"
        "class Answer(pydantic.BaseModel):\n    inner: Inner\n"
        "async def steps(row, llm):\n    return (await llm(row['prompt'], response_schema=Answer)).parsed\n"
    )
    bench.write(['SAY {"inner": {"mood": "good"}}'])
    caplog.set_level(logging.INFO, "airflow_llm_provider")
    for new_rows, name in ((1, "unusual_prefix_1_dag"), (0, "unusual_prefix_2_dag")):
        spec = importlib.util.spec_from_file_location(name, file)
        sys.modules[name] = dag = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(dag)
        other = {"destination": str(bench.folder / "other"), "steps": dag.steps, "output_schema": dag.Answer}
        summaries = job(jobs=[{"response_schema": dag.Answer}, other])
        del sys.modules[name]
        assert [(one["new_rows"], one["failed"]) for one in summaries] == [(new_rows, 0)] * 2
    assert "run again on their stored answers" not in caplog.text


def test_an_empty_or_cut_answer_is_counted_and_never_cached(bench, job):
    bench.write(["SAY  ", "CUT short of max_tokens", "whole"])
    for night, sent in enumerate((["CUT short of max_tokens", "SAY  ", "whole"], ["CUT short of max_tokens", "SAY  "])):
        summary = job(answer_cache=str(bench.folder / "cache"), destination=str(bench.folder / f"night-{night}"))
        assert (job.sent, summary["empty"], summary["cut_off"], summary["model"]) == (sent, 1, 1, MODEL)
