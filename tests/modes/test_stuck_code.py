"""The user's code can hold up neither the task nor its memory, and what a row brings is only that row's error."""

import asyncio
import random
import subprocess
import sys
import threading
import time
import urllib.error

import pyarrow as pa
import pytest
from pydantic import BaseModel, field_validator

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.job import InferenceOptions
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.testing import run_steps
from airflow_llm_provider.threads import Stop, off_loop, run_until_stopped
from airflow_llm_provider.types import Answer
from tests.support.jobs import Bench

STUCK = """
import re, sys, pydantic
from tests.support.jobs import Bench

def tidy(text):
    return re.fullmatch(r"(\\w+\\s?)+", "a" * 64 + "!") if "SAY" in text or text == "late" else text

async def steps(row, llm):
    return tidy((await llm(row["prompt"])).text and "late")

class Label(pydantic.BaseModel):
    text: str
    check = pydantic.field_validator("text")(tidy)

jobs = {"steps": steps, "prompt": lambda row: tidy(row["prompt"]), "response_schema": Label}
Bench(sys.argv[1]).run(**{sys.argv[2]: jobs[sys.argv[2]]}, stall_timeout=2)
"""


def mode_of(columns=("prompt",), **arguments):
    job = InferenceOptions.parse({"engine": VLLM(model="m"), **arguments})
    return job.make_mode(pa.schema(dict.fromkeys(columns, pa.string())))


@pytest.mark.parametrize("argument", ["steps", "prompt", "response_schema"])
def test_code_that_holds_the_gil_ends_the_task_and_its_engine_and_is_named(tmp_path, argument):
    (bench := Bench(tmp_path)).write(['SAY {"text": "late"}'])
    (tmp_path / "dag.py").write_text(STUCK)
    program = f"import runpy; runpy.run_path({str(tmp_path / 'dag.py')!r})"
    task = subprocess.run([sys.executable, "-c", program, tmp_path, argument], capture_output=True, timeout=60)
    assert task.returncode == -9
    assert f"It is at line 6 of {tmp_path}/dag.py, in tidy (`return re.fullmatch" in task.stderr.decode()
    assert bench.fake.starts == (argument != "prompt")
    bench.fake.assert_gone()


def test_a_prompt_function_or_a_validator_that_doesn_t_return_fails_the_run_and_is_named():
    over = threading.Event()

    def wait(value):
        return over.wait(60)

    class Label(BaseModel):
        text: str
        check = field_validator("text")(wait)

    rendering, checking = mode_of(prompt=wait, stall_timeout=0.3), mode_of(response_schema=Label, stall_timeout=0.3)
    rendering.rendering = "a:7"
    with pytest.raises(ProviderError, match=r"prompt function.*row a:7, at line \d+.*over.wait"):
        run_until_stopped(off_loop(rendering.prepare, {"prompt": ""}), Stop())
    with pytest.raises(ProviderError, match=r"validator of Label.*over.wait"):
        run_until_stopped(checking.check(Answer(text='{"text": ""}')), Stop())
    over.set()


def test_a_row_that_waits_or_calls_for_ever_ends_and_an_outage_is_transient():
    async def steps(row, llm):
        if row["does"] == "wait":
            await asyncio.Event().wait()
        if row["does"] == "hang in a tool":
            await llm.once(asyncio.sleep, 3600)
        while row["does"] == "call a tool":
            await llm.once(int)
        try:
            raise ConnectionRefusedError
        except OSError as error:
            raise urllib.error.URLError(error) from None

    rows = [{"does": does} for does in ("wait", "hang in a tool", "call a tool", "lose a connection")]
    errors = [row["llm_error"] for row in run_steps(steps, rows, [], stall_timeout=0.5, max_calls=5)]
    assert [error["kind"] for error in errors] == ["timeout", "timeout", "step_failed", "unavailable"]
    assert "await asyncio.Event().wait()" in errors[0]["message"]


def test_two_jobs_can_share_a_semaphore():
    one_at_a_time = asyncio.Semaphore()

    async def steps(row, llm):
        async def ask(text):
            async with one_at_a_time:
                return (await llm(text)).text

        return "".join(await asyncio.gather(ask("a"), ask("b")))

    for _ in range(2):
        assert run_steps(steps, [{"text": ""}], ["1", "2"])[0]["llm_response"] == "12"


@pytest.mark.parametrize("after_a_call", [False, True])
def test_the_prompts_that_rows_hold_at_once_are_bounded_in_bytes(after_a_call):
    held, most = set(), []

    class Slow(Asker):
        async def follow_up(self, request, check=None):
            await asyncio.sleep(0.05)
            return Answer(text="yes")

    async def steps(row, llm):
        if after_a_call:
            await llm("What shall I ask?")
        held.add(row["prompt"])
        most.append(len(held))
        await asyncio.gather(*(llm(document) for _ in range(10)))
        held.remove(row["prompt"])

    async def run_all():
        return await asyncio.gather(*(mode.answer(mode.prepare({"prompt": n})[0], Slow(None)) for n in range(100)))

    document, mode = "x" * (1 << 20), mode_of(steps=steps, mode="completion")
    assert {answer.finish_reason for answer in asyncio.run(run_all())} == {"skipped"}
    assert 2 < max(most) < 15


def test_a_fault_outside_the_user_s_code_is_no_row_s_error():
    class Faulty(VLLM):
        def check_sampling(self, mode, sampling):
            if "seed" in sampling:
                raise TypeError("a fault of the engine's class")

    async def steps(row, llm):
        try:
            return await llm("Hi", sampling={"seed": 1})
        except Exception:
            return "hidden"

    mode = mode_of(engine=Faulty(model="m"), steps=steps)
    with pytest.raises(TypeError, match="a fault"):
        asyncio.run(mode.answer(mode.prepare({"prompt": ""})[0], Asker(None)))
    with pytest.raises(TypeError, match="a fault"):
        mode_of(("prompt", "own"), engine=Faulty(model="m"), sampling_column="own").prepare(
            {"prompt": "Hi", "own": {"seed": 1}}
        )


KEYS = ["role", "content", "from", "value", "type", "url", "image_url", "bytes", "path", "messages", "model", "tools"]
KEYS += ["stop", "extra_body", "response_format", "json_schema", "seed", "n", "logprobs", "adapter", "tool_choice", 1]
SCALARS = [None, True, 1, -1.5, float("nan"), 10**30, "", "user", "\ud800", b"\xff", "[{", '{"n": 1e999}', time, {1}]


def any_value(chance, depth=3):
    kind = chance.randrange(3) if depth else 0
    if kind == 1:
        return [any_value(chance, depth - 1) for _ in range(chance.randrange(3))]
    if kind == 2:
        return {chance.choice(KEYS): any_value(chance, depth - 1) for _ in range(chance.randrange(3))}
    return chance.choice(SCALARS)


def test_whatever_a_row_holds_gives_a_request_or_that_row_s_error():
    chance = random.Random(1)
    modes = [
        mode_of("ab", prompt=lambda row: row["a"], system="Be brief."),
        mode_of("ab", prompt=lambda row: [{"role": "user", "content": row["a"]}], image_columns="b"),
        mode_of("ab", prompt=lambda row: "Hi", sampling_column="a"),
        mode_of("ab", prompt=lambda row: row["a"], mode="completion"),
        mode_of("ab", prompt=lambda row: row["a"], mode="classify"),
        mode_of("ab", prompt="${a}"),
        mode_of("ab", prompt="Say ${a}"),
        mode_of("ab", prompt=lambda row: "Hi", mode="loglikelihood", choices_column="a"),
        mode_of(("custom_id", "url", "body")),
    ]
    kinds = set()
    for _ in range(1500):
        value = any_value(chance)
        row = {"a": value, "b": "a.png", "custom_id": "", "url": "/v1/chat/completions", "body": value}
        for mode in modes:
            (one,) = mode.prepare(row)
            kinds.add((one.error and one.error.kind) if isinstance(one, Answer) else type(one.requests[0].digest(b"")))
    assert kinds == {bytes, "invalid_input", None}
