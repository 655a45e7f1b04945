"""Whatever a server sends, a client gives an answer that can be stored, or a typed error."""

import asyncio
import base64
import contextlib
import json
import random
import tracemalloc
from array import array

import msgspec
import pyarrow as pa
import pytest
from aiohttp import web

from airflow_llm_provider.engines import TGI, VLLM, Anthropic, AzureML, LlamaCpp, OpenAICompatible, Transformers
from airflow_llm_provider.errors import EngineRefused, Overloaded, RowFailed
from airflow_llm_provider.types import Request
from tests.support.clients import chat, completion, connected, listening

pytestmark = pytest.mark.anyio

KEY = "sk-0123456789abcdefghij"
HOSTED = OpenAICompatible(model="m")
EMBED = Request("embedding", "a", {})
USAGE = {"prompt_tokens": 1, "completion_tokens": 2, "prompt_tokens_details": {"cached_tokens": 0}}
MESSAGE = {
    "content": [{"type": "thinking", "thinking": [{"type": "text", "text": "hm"}]}, {"type": "text", "text": "a"}],
    "refusal": None,
    "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": "{}"}, "extra_content": {"a": {"b": "c"}}}],
}
LOGPROBS = {"tokens": ["a", "b"], "token_logprobs": [-1, -2], "top_logprobs": [{"a": -1}, None]}
CHOICE = {"message": MESSAGE, "delta": MESSAGE, "finish_reason": "stop", "logprobs": LOGPROBS, "error": None}
REPLY = {"choices": [CHOICE], "usage": USAGE, "error": None, "count": 1}
VECTORS = {"data": [{"index": 0, "embedding": "AACAPw=="}, {"index": 1, "embedding": [1.0]}], "usage": USAGE}
DETAILS = {"finish_reason": "length", "generated_tokens": 1, "tokens": [{"text": "a", "logprob": -1}]}
BLOCKS = [{"type": "thinking", "signature": "s"}, {"type": "tool_use", "id": "c", "name": "f", "input": {"a": 1}}]
ODD = [None, True, 0, -1, 2**64 - 1, 10**400, 1e300, float("nan"), "", "\ud83d", KEY, "AAA", "é", [], [None], {}]
ODD += [{"message": KEY, "code": 429}, {"metadata": {"raw": 1}, "message": [KEY]}]


@contextlib.asynccontextmanager
async def answering(engine, reply):
    app = web.Application()
    app.add_routes([web.route("*", "/{path:.*}", reply)])
    async with listening(app) as url, connected(engine, url, api_key=KEY) as client:
        yield client


async def outcome(body, *requests):
    async def reply(_):
        return web.json_response(body)

    async with answering(HOSTED, reply) as client:
        return await client.answer(requests or [chat("a")])


def mutated(value, chance):
    if chance.random() < 0.06:
        return chance.choice(ODD)
    if isinstance(value, dict):
        return {key: mutated(inner, chance) for key, inner in value.items() if chance.random() > 0.06}
    return [mutated(inner, chance) for inner in value] if isinstance(value, list) else value


@pytest.mark.parametrize(
    ("engine", "requests", "good"),
    [
        (HOSTED, [chat("a")], REPLY),
        (HOSTED, [EMBED, EMBED], VECTORS),
        (VLLM(model="m"), [Request("loglikelihood", "a", {}, "b")], REPLY | {"usage": USAGE | {"prompt_tokens": 2}}),
        (LlamaCpp(model="m"), [Request("count_tokens", "a", {})], {"tokens": [1]}),
        (Transformers(model="m"), [chat("a")], REPLY),
        (TGI(model="m"), [completion("a", logprobs=True)], {"generated_text": "a", "details": DETAILS}),
        (Anthropic(model="m"), [chat("a")], {"content": BLOCKS, "stop_reason": "tool_use", "usage": USAGE}),
        (AzureML(model="m"), [chat("a")], {"output": "a", "error": None}),
    ],
    ids=lambda value: getattr(value, "kind", ""),
)
async def test_any_reply_gives_an_answer_or_a_typed_error_without_the_key(engine, requests, good):
    chance, seen = random.Random(12), set()

    async def reply(request):
        data = json.dumps(mutated(good, chance)).encode()
        cut = chance.randrange(len(data))
        spoilt = [data[:cut], data[:cut] + chance.randbytes(3) + data[cut:], b"[" * 5000, b"vllm:num_requests_running{"]
        data = chance.choice([data] * 12 + spoilt)
        status = chance.choice([200] * 20 + [204, 302, 400, 401, 403, 424, 429, 500, 503])
        headers = {"Retry-After": chance.choice(["1", "x", "Mon, 99 Jan 99999 00:00:00 GMT"]), "x-prompt-tokens": "1"}
        streamed = engine.kind == "transformers" and status == 200
        return web.Response(body=b"data: %b\n\n" % data if streamed else data, status=status, headers=headers)

    async with answering(engine, reply) as client:
        for number in range(200):
            if number % 10 == 0:
                await client.load()
                await client.info()
            try:
                answers = await client.answer(requests)
            except (RowFailed, EngineRefused) as failure:
                seen.add("error")
                said = f"{failure} {getattr(failure, 'error', '')} {failure.__cause__} {failure.__context__}"
            else:
                seen.add("answer")
                said = repr([msgspec.structs.replace(it, logprobs=None) for it in answers])
                assert msgspec.msgpack.encode(answers)
                assert len(answers) == len(requests)
                for it in answers:
                    pa.array([it.prompt_tokens, it.completion_tokens, it.cached_tokens], pa.int32())
                    given = it.text is not None or it.tool_calls or it.embedding or it.loglikelihoods
                    assert given or it.error or requests[0].mode == "count_tokens"
            assert KEY[:12] not in said
    assert seen == {"answer", "error"}


@pytest.mark.parametrize(
    ("body", "failure"),
    [
        ({"choices": [None], "error": {"code": 429, "message": "slow down"}}, Overloaded),
        ({"choices": [{"message": {"content": "half"}, "error": {"code": 502, "message": "gone"}}]}, RowFailed),
        ({"choices": [{"message": {"content": None}}], "error": {"code": 429}}, Overloaded),
        ({"choices": [{}]}, RowFailed),
        ({"choices": [{"message": {"content": ""}}]}, RowFailed),
        ({"choices": [{"message": {"content": "half"}, "finish_reason": "insufficient_system_resource"}]}, RowFailed),
        ({"choices": [{"message": {"content": "half"}, "finish_reason": "abort"}]}, RowFailed),
    ],
)
async def test_a_reply_without_an_answer_is_tried_again(body, failure):
    with pytest.raises(RowFailed) as failed:
        await outcome(body)
    assert (type(failed.value), failed.value.error.kind) == (failure, "unavailable")


@pytest.mark.parametrize(
    ("message", "finish_reason", "expected"),
    [
        ({"content": None, "reasoning": "hm"}, "stop", (None, "hm", "stop", "invalid_output")),
        ({"content": "", "reasoning": "hm"}, "stop", ("", "hm", "stop", "invalid_output")),
        ({"content": None}, "tool_calls", (None, None, "tool_calls", "invalid_output")),
        ({"content": ""}, "stop", ("", None, "stop", None)),
        ({"content": ""}, "tool_calls", ("", None, "tool_calls", "invalid_output")),
        ({"content": "\n\n", "reasoning": "hm"}, "stop", ("\n\n", "hm", "stop", "invalid_output")),
        ({"content": "half"}, "MAX_TOKENS", ("half", None, "length", None)),
        ({"content": "half"}, "SAFETY", ("half", None, None, "rejected")),
        ({"content": MESSAGE["content"]}, "model_length", ("a", "hm", "length", None)),
        ({}, "content_filter: PROHIBITED_CONTENT", (None, None, None, "rejected")),
        ({"content": f"Bad key {KEY}"}, "stop", ("Bad key ***", None, "stop", None)),
    ],
)
async def test_what_a_message_comes_to(message, finish_reason, expected):
    (it,) = await outcome({"choices": [{"message": message, "finish_reason": finish_reason}]})
    assert (it.text, it.reasoning, it.finish_reason, it.error and it.error.kind) == expected


async def test_an_impossible_count_is_the_rows_error_and_a_negative_one_is_unknown():
    (answer,) = await outcome(REPLY | {"usage": {"prompt_tokens": -1, "completion_tokens": 2**64 - 1}})
    assert (answer.prompt_tokens, answer.completion_tokens, answer.error.kind) == (None, None, "invalid_output")


async def test_a_broken_vector_is_its_own_rows_error():
    whole = base64.b64encode(array("f", [1, 2, 3, 4, 5, 6]).tobytes()).decode()
    vectors = [whole, whole[:-3], whole[:16], "", [], [1.0] * 5 + [None], [1e300] * 6]
    good, *broken = await outcome({"data": [{"embedding": it} for it in vectors]}, *[EMBED] * len(vectors))
    assert good.vector == [1, 2, 3, 4, 5, 6]
    assert {(answer.embedding, answer.error.kind) for answer in broken} == {(None, "invalid_output")}


@pytest.mark.parametrize(
    ("engine", "status", "rows", "kind"),
    [
        (HOSTED, 200, 6, "invalid_output"),
        (HOSTED, 500, 6, "unavailable"),
        (Transformers(model="m"), 200, 1, "invalid_output"),
    ],
    ids=["answer", "error", "stream"],
)
async def test_replies_that_never_end_are_their_rows_errors_in_bounded_memory(engine, status, rows, kind):
    async def endless(request):
        response = web.StreamResponse(status=status)
        await response.prepare(request)
        with contextlib.suppress(ConnectionError):
            while True:
                await response.write((b" " * 60_000 + b"\n") * 8)
                await asyncio.sleep(0)
        return response

    async with answering(engine, endless) as client:
        tracemalloc.start()
        try:
            failures = await asyncio.gather(*(client.answer([chat("a")]) for _ in range(rows)), return_exceptions=True)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert {failure.error.kind for failure in failures} == {kind}
    assert peak < 5 * 64 * 2**20
