"""Which model is asked, and which one says that it has answered."""

import pytest
from aiohttp import web

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import InvalidJob, ProviderError
from airflow_llm_provider.types import Request
from tests.support.clients import chat, completion, connected, listening
from tests.support.fake_engine import Behaviour, Engine


@pytest.mark.anyio
@pytest.mark.parametrize(("launched", "expected"), [(False, ["m-01", "m-02"] * 3), (True, [None] * 6)])
async def test_in_every_mode_an_answer_has_the_name_that_a_remote_server_gave(tmp_path, launched, expected):
    app, engine = web.Application(), Engine(Behaviour(str(tmp_path), names=["m-01", "m-02"]), "m")
    engine.load()
    app.add_routes([web.post("/{path:.*}", engine.complete)])
    requests = [chat("a"), completion("a"), Request("embedding", "a", {}), Request("classify", "a", {})]
    requests += [Request.rerank("a", "b", {}), Request("loglikelihood", [1], {}, [2])]
    async with listening(app) as url, connected(VLLM(model="m"), url, launched=launched) as client:
        assert [(await client.answer([request]))[0].model for request in requests] == expected


@pytest.mark.parametrize("name", ["model", "messages", "truncate_prompt_tokens", "n", "stream"])
def test_a_jobs_extra_body_cant_replace_the_model_the_prompt_or_the_form_of_the_reply(bench, name):
    bench.write(1)
    with pytest.raises(InvalidJob, match=f"extra_body holds {name}, which would"):
        bench.run(sampling={"extra_body": {name: 2}})
    assert bench.fake.starts == 0


def test_nor_can_a_rows_own_or_a_steps_call(bench):
    async def steps(row, llm):
        return (await llm("Hi", sampling={"extra_body": {"model": "an-adapter"}})).text

    bench.write({"prompt": ["a", "b"], "own": ['{"extra_body": {"model": "an-adapter"}}', '{"extra_body": {"n": 1}}']})
    bench.run(sampling_column="own", max_error_rate=1)
    assert bench.errors == {0: "invalid_input"}
    with pytest.raises(ProviderError, match="extra_body holds model"):
        bench.run(steps=steps, prompt=None, overwrite=True)
    assert bench.fake.prompts == ["b"]
