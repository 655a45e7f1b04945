"""What SGLang, FastDeploy 2 and llama.cpp do differently from other servers with OpenAI's routes."""

import asyncio

import pytest
from aiohttp import web

from airflow_llm_provider.engines import VLLM, FastDeploy, LlamaCpp, SGLang
from airflow_llm_provider.errors import Overloaded
from airflow_llm_provider.runtimes import Remote
from airflow_llm_provider.types import EngineInfo, Load
from tests.support.clients import chat, completion, connected, listening
from tests.support.fake_dialects import FakeFastDeploy2, FakeSGLang

pytestmark = pytest.mark.anyio


async def test_sglang_tells_its_version_limit_and_load():
    async with listening(FakeSGLang().app) as url, connected(SGLang(model="m"), url) as client:
        assert await client.info() == EngineInfo(version="1.0.1", context_length=100)
        assert await client.load() == Load(running=3, waiting=2, cache_usage=0.25, tokens=70)


async def test_sglangs_full_queue_is_overload_although_its_status_is_503():
    fake = FakeSGLang()
    fake.running = 4
    async with listening(fake.app) as url, connected(SGLang(model="m"), url) as client:
        with pytest.raises(Overloaded):
            await client.send(chat("a", top_k=0))
    assert fake.seen[0]["top_k"] == -1


async def test_fastdeploy_2_is_greedy_at_temperature_0_and_loses_the_stop_string():
    fake = FakeFastDeploy2()
    async with listening(fake.app) as url, connected(FastDeploy(model="m", version=2), url) as client:
        assert (await client.send(chat("a b c", stop=["c"]))).text == "a b "
        await client.send(chat("a", temperature=0.7))
    assert [body.get("top_p") for body in fake.seen] == [0, None]


async def test_fastdeploy_2_is_unhealthy_when_it_says_304():
    fake = FakeFastDeploy2()
    async with listening(fake.app) as url, connected(FastDeploy(model="m", version=2), url) as client:
        assert await client.healthy()
        fake.broken = True
        assert not await client.healthy()


async def test_a_remote_fastdeploy_has_gauges_only_where_metrics_url_says():
    async def page(request):
        return web.Response(text="fastdeploy:num_requests_running 5.0\nfastdeploy:num_requests_waiting 1.0\n")

    metrics = web.Application()
    metrics.add_routes([web.get("/metrics", page)])
    async with listening(FakeFastDeploy2().app) as url, listening(metrics) as other:
        for metrics_url, load in [(None, None), (f"{other}/metrics", Load(running=5, waiting=1, tokens=0))]:
            engine = FastDeploy(model="m", version=2, runtime=Remote(url=url), metrics_url=metrics_url)
            async with connected(engine, url) as client:
                assert await client.load() == load


async def test_no_idle_connection_holds_one_of_llamacpps_threads():
    kept = []

    async def page(request):
        kept.append(request.keep_alive)
        return web.Response(text="llamacpp:requests_processing 2\nllamacpp:requests_deferred 1\n")

    app = web.Application()
    app.add_routes([web.get("/metrics", page)])
    async with listening(app) as url, connected(LlamaCpp(model="m"), url) as client:
        assert await client.load() == Load(running=2, waiting=1, tokens=0)
    assert kept == [False]


async def test_vllm_on_a_cpu_never_has_the_rows_of_two_adapters_in_flight():
    flying, together = [], []

    async def reply(request):
        flying.append(name := (await request.json())["model"])
        together.append(list(flying))
        await asyncio.sleep(0.05)
        flying.remove(name)
        return web.json_response({"choices": [{"text": name, "finish_reason": "stop"}]})

    app, engine = web.Application(), VLLM(model="m", adapters={"a": "/a"})
    app.add_routes([web.post("/v1/completions", reply)])
    async with listening(app) as url, connected(engine, url, accelerator="cpu") as client:
        rows = [completion("x", **own) for own in ({}, {}, {"adapter": "a"}, {"adapter": "a"}, {})]
        await asyncio.gather(*map(client.send, rows))
    assert together == [["m"], ["m", "m"], ["a"], ["a", "a"], ["m"]]
