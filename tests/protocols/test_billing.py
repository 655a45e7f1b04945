"""Every billed token is counted, and a reply can be read without a connection."""

import asyncio
import json

import msgspec
import pytest
from aiohttp import web

from airflow_llm_provider.dispatch.allowance import bill_for
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.dispatch.queue import Limits, RequestGroup
from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.protocols.openai import request_body
from airflow_llm_provider.protocols.openai_replies import read_completion
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.types import Request
from tests.support.clients import chat, connected, listening
from tests.support.services import serving, usual_reply

SAID = [{"message": {"content": "a"}, "finish_reason": "stop"}]
USED = {"prompt_tokens": 20, "completion_tokens": 10}


def ask(service, *requests, kind="openai", **limits):
    """Send requests through a dispatcher, and return their answers and the queue."""
    limits = {"max_concurrency": 4, "max_attempts": 2, "max_restarts": 0, "stall_timeout": 9, "row_timeout": 9} | limits

    async def main():
        engine = parse_engine(service.engine() | {"kind": kind})
        async with Dispatcher(Deployment(engine, {})) as dispatcher:
            with dispatcher.open(Limits(**limits)) as queue:
                return await asyncio.gather(*(RequestGroup(queue).ask(request) for request in requests)), queue

    return asyncio.run(main())


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (USED | {"total_tokens": 1000}, (20, 980, None)),
        (USED | {"total_tokens": 30, "completion_tokens_details": {"reasoning_tokens": 8}}, (20, 10, None)),
        (USED | {"total_tokens": 100, "completion_tokens_details": {"reasoning_tokens": 70}}, (20, 80, None)),
        (USED | {"completion_tokens_details": {"reasoning_tokens": 70}}, (20, 80, None)),
        (USED | {"total_tokens": 0}, (20, 10, None)),
        ({"prompt_tokens": 20, "total_tokens": 50}, (20, 30, None)),
        ({"total_tokens": 50}, (None, None, 50)),
        ({"input_tokens": 20, "output_tokens": 10}, (20, 10, None)),
    ],
)
def test_each_way_of_reporting_usage_comes_to_what_was_billed(usage, expected):
    request = chat("a")
    it = read_completion(json.dumps({"choices": SAID, "usage": usage}).encode(), {}, request_body("m", request))
    assert (it.prompt_tokens, it.completion_tokens, it.call_tokens) == expected
    assert bill_for([request], [it]).tokens == sum(filter(None, expected))


@pytest.mark.parametrize(
    "billed",
    [
        lambda: {"choices": [{"message": {"content": "ha"}, "finish_reason": "abort"}], "usage": USED},
        lambda: {"choices": "unreadable", "usage": USED},
        lambda: web.json_response({"error": "gone", "usage": USED}, status=500),
    ],
    ids=["broken off", "unreadable", "status 500"],
)
def test_a_reply_that_was_billed_and_holds_no_answer_counts_and_so_does_the_probe(billed):
    def reply(prompt, *_):
        return billed() if prompt == "never" or (prompt == "once" and service.prompts.count(prompt) == 1) else None

    with serving(reply) as service:
        (once, never), queue = ask(service, chat("once"), chat("never"))
    assert (once.prompt_tokens, once.completion_tokens, once.error) == (25, 12, None)
    assert (never.prompt_tokens, never.completion_tokens, never.error.kind) == (40, 20, "unavailable")
    assert queue.paid_tokens == 37 + 60 + 7 * service.prompts.count("Hello")


@pytest.mark.parametrize("usage", [{"prompt_tokens": 1000}, {"total_tokens": 1000}])
def test_embeddings_that_share_a_call_share_its_tokens(usage):
    texts = ["a" * 99, "b" * 199, "c" * 699]
    with serving(
        lambda prompt, body, _: None if prompt == "Hello" else usual_reply(body) | {"usage": usage}
    ) as service:
        answers, queue = ask(service, *(Request("embedding", text, {}) for text in texts), batch=64)
    assert [(one.prompt_tokens, one.call_tokens) for one in answers] == [(None, 100), (None, 200), (None, 700)]
    assert queue.paid_tokens == 1000 + 7


@pytest.mark.parametrize("score", [0.5, None])
def test_a_score_counts_whether_or_not_it_is_a_number(score):
    scored = {"data": [{"score": score, "probs": [score]}], "usage": {"total_tokens": 9}}
    with serving(lambda prompt, *_: None if prompt == "Hello" else scored) as service:
        answers, queue = ask(service, Request.rerank("q", "d", {}), Request("classify", "a", {}), kind="vllm")
    assert [(one.prompt_tokens, bool(one.error)) for one in answers] == [(9, score is None)] * 2
    assert queue.paid_tokens == 18 + 7


def test_what_is_in_flight_is_bounded_by_the_bytes_that_may_come_back():
    flying, most = set(), []

    async def slowly(prompt, body, _):
        flying.add(prompt)
        most.append(len(flying))
        await asyncio.sleep(0.1)
        flying.discard(prompt)

    # Each may come to 50 MB. Once short answers have shown that they don't, four times as many are sent.
    rows = [chat(str(number), max_tokens=16_000, logprobs=True, top_logprobs=20) for number in range(60)]
    with serving(slowly) as service:
        answers, _ = ask(service, *rows, max_concurrency=64)
    assert not any(answer.error for answer in answers)
    assert 6 < max(most) <= 22


@pytest.mark.anyio
async def test_a_signed_call_goes_back_whole_and_survives_the_journal():
    signed = {"google": {"thought_signature": "c2ln"}}
    call = {"id": "c", "type": "function", "function": {"name": "f", "arguments": "{}"}, "extra_content": signed}
    message = {"role": "assistant", "content": "", "tool_calls": [call], "reasoning_content": "hm"}

    async def reply(_):
        odd = message | {"reasoning_details": [10**30]}
        return web.json_response({"choices": [{"message": odd, "finish_reason": "tool_calls"}]})

    app = web.Application()
    app.add_routes([web.post("/{path:.*}", reply)])
    async with listening(app) as url, connected(VLLM(model="m"), url) as client:
        (answer,) = await client.answer([chat("a")])
    stored = msgspec.msgpack.decode(msgspec.msgpack.encode(answer), type=type(answer))
    assert stored.tool_calls[0].extra_content == signed
    assert stored.message == message | {"reasoning_details": [str(10**30)]}
