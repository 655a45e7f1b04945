"""A row runs again on its stored answers, with no engine."""

import asyncio
import contextlib
import itertools

import pyarrow as pa
import pytest

from airflow_llm_provider.checkpoint.row_asker import RowAsker
from airflow_llm_provider.dispatch.queue import RequestGroup, RequestQueue
from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.job import InferenceOptions
from airflow_llm_provider.modes.asker import WouldAsk
from airflow_llm_provider.testing import run_steps
from airflow_llm_provider.types import Answer, EngineInfo, RowError, ToolCall


class Stored:
    """Holds a destination's calls in memory."""

    samples, tokenizer = 1, None

    def __init__(self):
        self.calls, self.cached, self.sent = {}, [], []

    def key(self, requests, sample):
        return requests[0].digest(b"" if requests[0].deterministic else str(sample).encode())

    def may_hold(self, request, key, row_id):
        return (key, row_id) in self.calls

    def find(self, wanted, keep=True):
        return [self.calls.get((key, row_id)) for _, key, row_id in wanted]

    def add_call(self, request, key, row_id, answer):
        self.calls[key, row_id] = answer

    def lasting_id(self, row_id):
        return row_id

    def adopt(self, request, key, answer):
        """It holds no answer of a cancelled batch."""

    def add_to_cache(self, request, key, answer):
        self.cached.append(request.mode)

    def run(self, text="one two", *, replay=False, **arguments):
        """Answer a row, with an engine whose context holds four words."""
        job = InferenceOptions.parse({"engine": VLLM(model="m"), "mode": "completion", **arguments})
        mode = job.make_mode(pa.schema({"prompt": pa.string()}))

        def reply():
            queued = queue.waiting.pop()
            self.sent.append(prompt := queued.request.prompt)
            if queued.request.mode == "count_tokens":
                queued.resolve(Answer(prompt_tokens=len(prompt.split())))
            elif len(prompt.split()) > 4:
                queued.resolve(Answer(error=RowError("too_long", "Too long.")))
            else:
                queued.resolve(Answer(text=prompt.upper()))

        queue = RequestQueue(job.limits(mode), reply)
        queue.engine = EngineInfo(context_length=4)
        asker = RowAsker(None if replay else RequestGroup(queue), self, "a:0", 0)
        return asyncio.run(mode.answer(mode.prepare({"prompt": text})[0], asker))


async def in_pieces(row, llm):
    try:
        return (await llm(row["prompt"])).text
    except RowFailed:
        return "|".join([(await llm(piece)).text for piece in await llm.split(row["prompt"], 3)])


@pytest.mark.parametrize("job", [{"steps": in_pieces}, {"truncate_column": "prompt", "sampling": {"max_tokens": 1}}])
def test_a_row_that_met_an_error_is_replayed_and_only_a_replay_uses_the_error(job):
    stored, text = Stored(), "a b c d e f"
    first = stored.run(text, **job)
    assert first.text.startswith("A B C")
    stored.sent.clear()
    assert (stored.run(text, **job, replay=True), stored.sent) == (first, [])
    assert (stored.run(text, **job), stored.sent) == (first, [text])


@pytest.mark.parametrize("mode", ["completion", "count_tokens", "once"])
def test_a_function_can_t_catch_that_an_answer_isn_t_stored(mode):
    async def stubborn(row, llm):
        calls = {"completion": llm, "count_tokens": lambda text: llm.split(text, 5), "once": lambda x: llm.once(len, x)}
        with contextlib.suppress(BaseException):
            await calls[mode]("new")
        return "went on"

    with pytest.raises(WouldAsk) as raised:
        Stored().run(steps=stubborn, replay=True)
    assert (raised.value.request.mode, "new" in raised.value.request.prompt) == (mode, True)


def test_once_saves_each_result_for_its_row_and_caches_none():
    stored, numbers = Stored(), itertools.count()

    def ticket(name):
        return (name, next(numbers))

    async def ticket_later(name):
        return ticket(name)

    async def steps(row, llm):
        return str([await llm.once(function, "x") for function in (ticket, ticket, ticket_later)])

    assert stored.run(steps=steps).text == "[['x', 0], ['x', 1], ['x', 2]]"
    assert stored.run(steps=steps) == stored.run(steps=steps, replay=True)
    assert (next(numbers), stored.cached) == (3, [])
    assert stored.run("another row in its place", steps=steps).text == "[['x', 4], ['x', 5], ['x', 6]]"


def test_a_lambda_in_once_is_known_by_the_values_that_it_takes():
    stored, words = Stored(), ["a", "b"]

    async def steps(row, llm):
        async def shout(word):
            return await llm.once(lambda: word.upper())

        return "".join([await shout(word) for word in words])

    assert stored.run(steps=steps).text == "AB"
    words.reverse()
    assert stored.run(steps=steps, replay=True).text == "BA"


def test_an_exception_in_once_is_retried_and_then_is_unavailable():
    tries = []

    def look_up(name):
        tries.append(name)
        if name == "odd":
            return object()
        if name == "down" or len(tries) == 1:
            raise KeyError(name)
        return name

    async def steps(row, llm):
        return await llm.once(look_up, row["name"])

    flaky, down, odd = run_steps(steps, [{"name": name} for name in ("flaky", "down", "odd")], [], max_attempts=2)
    assert tries == ["flaky", "flaky", "down", "down", "odd"]
    assert (flaky["llm_response"], flaky["llm_calls"]) == ("flaky", 0)
    assert (down["llm_error"]["kind"], odd["llm_error"]["kind"]) == ("unavailable", "step_failed")
    assert "raise KeyError(name)" in down["llm_error"]["message"]


def test_an_answer_goes_back_into_the_chat_whole():
    async def steps(row, llm):
        chat = [{"role": "user", "content": "Hi"}]
        return await llm([*chat, await llm(chat)])

    signed = Answer(tool_calls=[ToolCall("1", "find", "{}", {"google": {"thought_signature": "abc"}})])
    (row,) = run_steps(steps, [{"text": ""}], [signed, "Done."])
    assert row["prompts"][1][1]["tool_calls"][0]["extra_content"] == {"google": {"thought_signature": "abc"}}
