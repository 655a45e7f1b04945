"""What the real Ollama's small model can't show: tools, images, and a gateway that has only OpenAI's routes."""

import json

import pytest
from aiohttp import web

from airflow_llm_provider.engines import OpenAICompatible
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.protocols.openai import request_body
from airflow_llm_provider.protocols.openai_replies import read_completion
from airflow_llm_provider.types import Request
from tests.support.clients import chat, connected, listening


@pytest.mark.anyio
async def test_a_call_of_a_tool_and_an_image_are_written_in_ollamas_own_way():
    seen, call = [], {"id": "c", "function": {"name": "f", "arguments": {"a": 1}}}

    async def page(request):
        return web.Response(text="Ollama is running")

    async def reply(request):
        seen.append(await request.json())
        return web.json_response({"message": {"content": "", "tool_calls": [call]}, "done_reason": "stop"})

    app = web.Application()
    app.add_routes([web.get("/{path:.*}", page), web.post("/api/chat", reply)])
    asked = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}]}
    async with listening(app) as url, connected(OpenAICompatible(model="m"), url) as client:
        await client.healthy()
        await client.info()
        (answer,) = await client.answer([Request("chat", [asked], {"max_tokens": 5, "reasoning_effort": "none"})])
        await client.answer([Request("chat", [answer.message, {"role": "tool", "tool_call_id": "c"}], {})])
        with pytest.raises(RowFailed, match="would ignore"):
            await client.answer([chat("a", tool_choice="required")])
    assert (answer.finish_reason, answer.tool_calls[0].arguments) == ("tool_calls", '{"a":1}')
    assert (seen[0]["messages"][0]["images"], seen[0]["options"]["num_predict"]) == (["AAAA"], 5)
    assert (seen[0]["think"], seen[0]["truncate"], seen[0]["shift"]) == (False, False, False)
    assert (seen[1]["messages"][0]["tool_calls"], seen[1]["messages"][1]["tool_name"]) == ([call], "f")


@pytest.mark.parametrize(("words", "kind"), [(400, None), (600, "too_long")])
def test_behind_a_gateway_a_prompt_with_fewer_tokens_than_words_was_cut(words, kind):
    reply = {"choices": [{"message": {"content": "a"}}], "usage": {"prompt_tokens": 512}}
    data = json.dumps(reply | {"system_fingerprint": "fp_ollama"}).encode()
    answer = read_completion(data, {}, request_body("m", chat("word " * words)))
    assert (answer.error and answer.error.kind, answer.prompt_tokens) == (kind, 512)
