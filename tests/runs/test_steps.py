"""Rows that take several steps, and ask_again."""

import asyncio
import logging
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from pydantic import BaseModel, field_validator

from airflow_llm_provider.errors import InvalidJob, ProviderError, RowFailed, WouldMixResults
from airflow_llm_provider.testing import run_steps
from airflow_llm_provider.types import Answer
from tests.support.fake_engine import answer_to
from tests.support.jobs import wait_for
from tests.support.steps import twice


def both(prompt):
    return answer_to(f"{prompt} then {answer_to(prompt)}")


class Count(BaseModel):
    words: int
    first: str


def test_a_function_s_result_is_typed_and_in_input_order(bench):
    async def count(row, llm):
        if row["prompt"].endswith("row 3"):
            return None
        if row["prompt"].endswith("row 4"):
            return {"words": "many"}
        answers = await asyncio.gather(llm(row["prompt"]), llm([{"role": "user", "content": "and " + row["prompt"]}]))
        return Count(words=len(answers), first=answers[0].text)

    prompts = bench.write(600)
    summary = bench.run(steps=count, output_schema=Count, system="Be brief.")
    rows = bench.rows
    assert [row["prompt"] for row in rows] == prompts
    assert rows[5]["llm_output"] == {"words": 2, "first": answer_to(f"Be brief.\n{prompts[5]}")}
    assert (rows[5]["llm_calls"], rows[5]["llm_completion_tokens"], rows[3]["llm_finish_reason"]) == (2, 4, "skipped")
    assert bench.errors == {4: "invalid_output"}
    assert summary["new_tokens"] == 4 * 598
    assert {request["body"]["messages"][0]["content"] for request in bench.fake.requests} == {"Be brief."}


def test_a_changed_function_is_a_changed_job_and_pays_only_for_the_calls_that_differ(bench):
    async def changed(row, llm):
        first = await llm(row["prompt"])
        return (await llm(f"{row['prompt']} else {first.text}")).text

    prompts = bench.write(20)
    bench.run(steps=twice)
    assert [row["llm_response"] for row in bench.rows] == list(map(both, prompts))
    assert bench.run(steps=twice)["new_rows"] == 0
    with pytest.raises(WouldMixResults, match=r":0 asked .*\nand would now ask 'a.parquet row 0 else answer"):
        bench.run(steps=changed)
    bench.fake.forget()
    bench.run(steps=changed, overwrite=True)
    assert sorted(bench.fake.prompts) == sorted(f"{prompt} else {answer_to(prompt)}" for prompt in prompts)


def test_a_tool_acts_once_and_its_outage_is_asked_again_and_an_edited_file_is_a_change(bench):
    sent, down = [], {"b"}
    (instruction := bench.folder / "instruction.txt").write_text("Say")

    def send(text):
        if text in down:
            raise ConnectionError("The mail server is down.")
        sent.append(text)

    async def steps(row, llm):
        answer = await llm(f"{instruction.read_text()} {row['prompt']}")
        await llm.once(send, row["prompt"])
        return answer

    bench.write(["a", "b"])
    job = {"steps": steps, "max_attempts": 1, "max_error_rate": 0.5}
    bench.run(**job)
    assert bench.errors == {1: "unavailable"}
    down.clear()
    assert [bench.run(**job)["failed"] for _ in range(2)] == [0, 0]
    assert (sent, len(bench.fake.requests), bench.fake.starts) == (["a", "b"], 2, 1)
    instruction.write_text("Shout")
    with pytest.raises(WouldMixResults, match="Shout"):
        bench.run(**job)


def test_a_validator_that_makes_another_value_is_a_change_that_costs_no_request(bench):
    def label_with(change):
        class Label(BaseModel):
            word: str
            changed = field_validator("word")(lambda word: change(word))

        return Label

    bench.write(['SAY {"word": "Hi"}'])
    bench.run(response_schema=label_with(str.lower))
    assert bench.run(response_schema=label_with(str.casefold))["new_rows"] == 0
    with pytest.raises(WouldMixResults, match="HI"):
        bench.run(response_schema=label_with(str.upper))
    bench.run(response_schema=label_with(str.upper), overwrite=True)
    assert (bench.rows[0]["llm_parsed"], len(bench.fake.requests)) == ({"word": "HI"}, 1)


def test_a_returned_answer_that_was_cut_off_counts_as_cut_off():
    async def once(row, llm):
        return await llm(row["text"])

    (row,) = run_steps(once, [{"text": "Hi"}], [Answer(text="Hel", finish_reason="length")])
    assert (row["llm_response"], row["llm_finish_reason"]) == ("Hel", "length")


def test_rows_that_failed_before_may_all_fail_again_and_a_hung_thread_holds_nothing_up(bench):
    async def picky(row, llm):
        if row["prompt"].endswith("row 1"):
            await asyncio.to_thread(time.sleep, 3600)
        return str(1 / int(row["prompt"][-1]))

    bench.write(400)
    job = {"steps": picky, "max_error_rate": 0.2, "row_timeout": 1}
    assert bench.run(**job)["failed"] == 41
    assert bench.run(**job, engine=bench.fake.engine({"max_model_len": 99}))["failed"] == 41


VOTES = """
import asyncio, os
async def steps(row, llm):
    sampled = {"temperature": 1}
    votes = await asyncio.gather(*(llm("RANDOM " + row["prompt"], sampling=sampled) for _ in range(3)))
    joined = "|".join(vote.text for vote in votes)
    await llm(f"WAIT {joined}")
    await llm(row["prompt"] + os.environ["MOOD"])
    return joined
"""


def test_a_kill_in_the_middle_of_a_row_repeats_no_finished_call(bench, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_JOURNAL_SECONDS", "0.2")
    monkeypatch.setenv("MOOD", " one")
    monkeypatch.chdir(bench.folder)
    (bench.folder / "votes.py").write_text(VOTES)
    bench.write(["same", "same"])
    with bench.running(steps="votes:steps") as task:
        wait_for(lambda: sum("WAIT" in prompt for prompt in bench.fake.prompts) == 2)
        time.sleep(1.5)
        task.send_signal(signal.SIGKILL)
    before = {prompt.removeprefix("WAIT ") for prompt in bench.fake.prompts if "WAIT" in prompt}
    bench.fake.assert_gone()
    bench.fake.forget()
    (bench.fake.folder / "go").touch()
    monkeypatch.setenv("MOOD", " two")
    assert bench.cli("run", bench.job_file(steps="votes:steps")).returncode == 0
    assert not any("RANDOM" in prompt for prompt in bench.fake.prompts)
    assert {row["llm_response"] for row in bench.rows} == before
    assert len({vote for joined in before for vote in joined.split("|")}) == 6
    assert "same two" in bench.fake.prompts


def test_repeats_of_a_seeded_call_get_their_own_seeds_and_come_from_the_cache_next_time(bench):
    async def votes(row, llm):
        return " ".join([(await llm("RANDOM", sampling={"temperature": 1, "seed": 7})).text for _ in range(3)])

    bench.write(1)
    job = {"steps": votes, "samples": 2, "answer_cache": str(bench.folder / "cache")}
    job["engine"] = bench.fake.engine({"revision": "a" * 40})
    bench.run(**job)
    assert sorted(request["body"]["seed"] for request in bench.fake.requests) == [7, 8, 9, 10, 11, 12]
    first = [row["llm_response"] for row in bench.rows]
    bench.destination = bench.folder / "second"
    assert (bench.run(**job)["reused"], bench.fake.starts) == (2, 1)
    assert [row["llm_response"] for row in bench.rows] == first


def test_whatever_a_function_does_wrong_is_its_row_s_error(bench):
    async def wayward(row, llm):
        what = row["prompt"]
        if what == "raise":
            return row["missing"]
        if what == "exit":
            sys.exit(3)
        while what == "endless":
            try:
                await llm("again")
            except (Exception, asyncio.CancelledError):
                continue
        if what == "never":
            await asyncio.sleep(600)
        if what == "caught":
            try:
                await llm("REJECT")
            except RowFailed as failure:
                return failure.error.kind
        return {"a": 1} if what == "mapping" else (await llm(what)).text

    bench.write(["raise", "exit", "endless", "never", "mapping", "REJECT", "caught", "SLOW=3"])
    bench.run(steps=wayward, max_error_rate=1, max_calls=5, row_timeout=4)
    assert list(bench.errors.values()) == ["step_failed"] * 3 + ["timeout", "step_failed", "rejected"]
    messages = [row["llm_error"]["message"] for row in bench.rows[:6]]
    assert "KeyError at line" in messages[0]
    assert 'return row["missing"]' in messages[0]
    assert "max_calls" in messages[2]
    assert "output_schema" in messages[4]
    assert [row["llm_response"] for row in bench.rows[6:]] == ["rejected", answer_to("SLOW=3")]


def test_a_function_that_blocks_is_named_and_fails_the_task_with_its_work_saved(bench, caplog):
    async def blocking(row, llm):
        answer = await llm(row["prompt"])
        if row["prompt"] == "SLOW=1" and not (bench.folder / "mended").exists():
            time.sleep(8)  # noqa: ASYNC251
        return answer.text

    prompts = bench.write(["a", "SLOW=1", "SLOW=2"])
    with caplog.at_level(logging.WARNING), pytest.raises(ProviderError, match=r"row a.parquet:1, at line \d+.*sleep"):
        bench.run(steps=blocking, stall_timeout=4)
    assert "blocks all other rows, on the row a.parquet:1" in caplog.text
    (bench.folder / "mended").touch()
    bench.run(steps=blocking)
    bench.assert_answered(prompts)
    assert (len(bench.fake.requests), bench.fake.starts) == (3, 1)


def test_rows_that_a_stop_interrupts_have_no_error(bench, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    prompts = bench.write([f"WAIT {number}" for number in range(200)])
    with bench.running(steps="tests.support.steps:twice") as task:
        wait_for(lambda: bench.fake.requests)
        task.terminate()
        assert task.wait() == 143
    assert "step_failed" not in bench.log
    (bench.fake.folder / "go").touch()
    bench.run(steps=twice)
    assert [row["llm_response"] for row in bench.rows] == list(map(both, prompts))


def test_a_function_that_can_never_work_is_refused_before_the_engine_starts(bench):
    async def misspelt(row, llm):
        return await llm(row["promt"])

    bench.write(20_000)
    with pytest.raises(InvalidJob, match="must be an async function"):
        bench.run(steps=lambda row, llm: "")
    with pytest.raises(InvalidJob, match=r"(?s)same way.*KeyError.*promt"):
        bench.run(steps=misspelt)
    with pytest.raises(InvalidJob, match="prompt would be ignored"):
        bench.run(steps=twice, prompt="${prompt}")
    assert bench.fake.starts == 0


def test_a_row_s_later_calls_go_to_the_replica_that_has_its_prefix(bench):
    bench.write(400)
    with bench.fake.remote(delay=0.02) as one, bench.fake.remote(delay=0.05) as other:
        bench.run(
            steps=twice,
            engine={"kind": "vllm", "model": "fake/model", "runtime": {"kind": "remote", "url": [one, other]}},
        )
    replicas = {}
    for request in bench.fake.requests:
        replicas.setdefault(request["prompt"].partition(" then ")[0], set()).add(request["start"])
    assert Counter(map(len, replicas.values()))[1] >= 380
    assert len(set.union(*replicas.values())) == 2


TEXT = "\n\n".join(" ".join(f"Sentence {p} {s} has six words." for s in range(p % 7 + 1)) for p in range(60))


@pytest.mark.parametrize(("tokens", "overlap"), [(50, 0), (50, 12), (5, 2), (1, 0), (10_000, 0)])
def test_split_cuts_at_natural_breaks_within_the_limit(tokens, overlap):
    async def pieces(row, llm):
        return await llm.split(row["text"], tokens, overlap)

    (row,) = run_steps(pieces, [{"text": TEXT}], [], output_schema={"type": "array", "items": {"type": "string"}})
    found = row["llm_output"]
    assert max(len(piece.split()) for piece in found) <= tokens
    if not overlap:
        assert "".join(found) == TEXT
    if tokens == 50:
        assert all(piece.rstrip().endswith(".") for piece in found)
        assert len(found) < 2 * len(TEXT.split()) / (tokens - overlap)
    if overlap == 12:
        assert all(" ".join(after.split()[:6]) in " ".join(before.split()) for before, after in zip(found, found[1:]))  # noqa: B905, RUF007


def test_split_counts_with_the_engine(bench):
    async def pieces(row, llm):
        return str(max(len(piece.split()) for piece in await llm.split(row["prompt"], 40)))

    bench.write([TEXT])
    bench.run(steps=pieces)
    assert 30 < int(bench.rows[0]["llm_response"]) <= 40
    assert bench.rows[0]["llm_calls"] == 0


def test_a_function_can_be_tested_against_a_script():
    async def repair(row, llm):
        try:
            return (await llm(row["text"], response_schema=Count)).parsed
        except RowFailed as failure:
            return (await llm(f"Mend {failure.answer.text}", response_schema=Count)).parsed

    (row,) = run_steps(repair, [{"text": "Hi"}], ["no", {"words": 1, "first": "Hi"}], output_schema=Count)
    assert (row["llm_output"], row["llm_calls"]) == ({"words": 1, "first": "Hi"}, 2)
    assert row["prompts"][1] == [{"role": "user", "content": "Mend no"}]
    with pytest.raises(AssertionError, match="used up"):
        run_steps(repair, [{"text": "Hi"}], ["no"])


def test_ask_again_added_to_a_finished_job_asks_only_for_the_rows_that_were_cut_off(bench):
    prompts = bench.write([f"NEEDS=30 {number}" if number % 50 == 0 else f"row {number}" for number in range(1000)])
    job = {"sampling": {"max_tokens": 20}}
    assert bench.run(**job)["cut_off"] == 20
    bench.fake.forget()
    again = {"when": ["length"], "sampling": {"max_tokens": 40}}
    with pytest.raises(WouldMixResults, match="ask_again"):
        bench.run(**job, ask_again=again)
    assert bench.run(**job, ask_again=again, overwrite=True)["cut_off"] == 0
    assert [request["body"]["max_tokens"] for request in bench.fake.requests] == [40] * 20
    bench.assert_answered(prompts)
    assert (bench.run(**job, overwrite=True)["cut_off"], len(bench.fake.requests)) == (20, 20)
    with pytest.raises(InvalidJob, match="would repeat the same request"):
        bench.run(**job, ask_again={"when": "length"})


def test_ask_again_tells_the_model_what_its_validators_found(bench):
    class Even(BaseModel):
        number: int

        @field_validator("number")
        @classmethod
        def is_even(cls, number):
            if number % 2:
                raise ValueError('it must be even, as in ECHO={"number": 4}')
            return number

    bench.write(['ECHO={"number": 2}', 'ECHO={"number": 3}'])
    bench.run(response_schema=Even)
    assert bench.errors == {1: "invalid_output"}
    bench.fake.forget()
    bench.run(response_schema=Even, ask_again={}, overwrite=True)
    assert [row["llm_parsed"]["number"] for row in bench.rows] == [2, 4]
    (request,) = bench.fake.requests
    assert [message["role"] for message in request["body"]["messages"]] == ["user", "assistant", "user"]
