import contextlib
import os

import jsonschema
import pytest

from airflow_llm_provider.engines import TGI
from airflow_llm_provider.errors import EngineRefused, Overloaded, RowFailed
from airflow_llm_provider.types import Answer, EngineInfo, Load, TokenLogprob
from tests.support.clients import chat, completion, connected, listening, save_tokenizer
from tests.support.fake_tgi import FakeTGI, validate

pytestmark = pytest.mark.anyio
SCHEMA = {"type": "object", "properties": {"name": {"type": "string"}}}
FORMAT = {"type": "json_schema", "json_schema": {"name": "answer", "schema": SCHEMA}}
both_modes = pytest.mark.parametrize("ask", [chat, completion])


@contextlib.asynccontextmanager
async def tgi(model="org/model", **settings):
    fake = FakeTGI(**settings)
    async with listening(fake.app) as url, connected(TGI(model=model), url) as client:
        await client.info()
        yield client, fake


def sent(fake):
    return fake.seen[-1].get("parameters", fake.seen[-1])


@pytest.mark.parametrize("version", ["2.0.4", "3.3.5"])
async def test_limits_come_from_info(version, caplog):
    caplog.set_level("INFO")
    async with tgi(version=version, max_concurrent_requests=7, max_input_tokens=90) as (client, _):
        assert await client.info() == EngineInfo(version=version, context_length=200, max_requests=7)
    assert "prompts of up to 90 tokens" in caplog.text


@both_modes
async def test_an_answer_has_its_counts_and_reason(ask):
    async with tgi() as (client, _):
        assert await client.send(ask("a b c")) == Answer("a b c", "stop", 3, 3, model="fake")
        assert await client.send(ask("a b c", max_tokens=2)) == Answer("a b", "length", 3, 2, model="fake")
        assert await client.load() == Load(running=0, waiting=0, tokens=2)


async def test_a_template_that_tgi_does_not_read_is_applied_here_and_a_base_model_is_refused(tmp_path):
    base, newer = (save_tokenizer(tmp_path / name, chat_template=None) for name in ("base", "newer"))
    (tmp_path / "newer/chat_template.jinja").write_text("{{ bos_token }}Q: {{ messages[0].content }} A:")
    async with tgi(newer) as (client, fake):
        fake.has_template = False
        assert [(await client.send(chat(text))).text for text in "ab"] == ["Q: a A:", "Q: b A:"]
        assert ["messages" in body for body in fake.seen] == [True, False, False]
    async with tgi(base) as (client, fake):
        fake.has_template = False
        with pytest.raises(EngineRefused, match="has no chat template"):
            await client.send(chat("a"))


@both_modes
async def test_top_p_is_sent_only_where_it_would_neither_be_refused_nor_turn_sampling_on(ask):
    async with tgi() as (client, fake):
        for temperature, top_p, expected in [(0, 0.9, None), (0.7, 1.0, None), (0.7, 0.9, 0.9)]:
            await client.send(ask("a", temperature=temperature, top_p=top_p))
            assert sent(fake).get("top_p") == expected
            assert sent(fake).get("do_sample", temperature > 0) == (temperature > 0)


@both_modes
@pytest.mark.parametrize("stop", [["c"], ["v", "w", "x", "y", "c"]])
async def test_the_text_ends_before_a_stop_string_however_many_there_are(ask, stop):
    async with tgi() as (client, _):
        answer = await client.send(ask("a b c d", stop=stop))
    assert (answer.text, answer.finish_reason) == ("a b ", "stop")


async def test_a_schema_becomes_a_grammar_and_a_release_that_would_ignore_it_is_refused():
    async with tgi() as (client, fake):
        await client.send(completion("a", response_format=FORMAT))
        await client.send(chat("a", response_format=FORMAT))
    assert fake.seen[0]["parameters"]["grammar"] == fake.seen[1]["response_format"] == {"type": "json", "value": SCHEMA}
    async with tgi(version="2.0.4") as (client, _):
        with pytest.raises(EngineRefused, match="would ignore a response_schema"):
            await client.send(chat("a", response_format=FORMAT))


async def test_every_option_that_the_engine_accepts_is_one_that_the_router_has():
    options = {"temperature": 0.5, "top_p": 0.9, "seed": 3, "frequency_penalty": 0.1, "stop": ["z"]}
    options |= {"logprobs": True, "top_logprobs": 1, "response_format": FORMAT, "extra_body": {"seed": 4}}
    only_completion = {"top_k": 5, "repetition_penalty": 1.1}
    assert {"max_tokens", *options, *only_completion} == TGI.sampling
    async with tgi() as (client, fake):
        await client.send(chat("a", **options))
        answer = await client.send(completion("a", **options, **only_completion))
    assert sent(fake).items() >= {"seed": 4, "top_n_tokens": 1, **only_completion}.items()
    assert answer.logprobs == [TokenLogprob("a", -0.5, [TokenLogprob("a", -0.5)])]


@both_modes
@pytest.mark.parametrize(
    ("prompt", "kind"), [("word " * 101, "too_long"), ("explode", "unavailable")], ids=["long", "shard"]
)
async def test_a_long_prompt_is_lasting_and_a_failed_shard_passing(ask, prompt, kind):
    async with tgi() as (client, _):
        with pytest.raises(RowFailed) as failed:
            await client.send(ask(prompt))
    assert failed.value.error.kind == kind


async def test_a_full_router_is_overload():
    async with tgi(max_concurrent_requests=1) as (client, fake):
        fake.running = 1
        with pytest.raises(Overloaded):
            await client.send(chat("a"))


@pytest.mark.skipif("REFERENCE_DATA" not in os.environ, reason="TGI's OpenAPI document is not at hand")
@pytest.mark.parametrize("parameters", [{"temperature": 0}, {"stop": "a"}, {"max_tokens": 5}, {"details": None}])
def test_the_published_schemas_catch_a_wrong_request(parameters):
    with pytest.raises(jsonschema.ValidationError):
        validate(parameters, "GenerateParameters")


async def test_an_address_that_tgi_would_fetch_out_of_a_rows_text_is_never_sent():
    async with tgi() as (client, _):
        with pytest.raises(RowFailed, match="Markdown image"):
            await client.send(chat("See ![](http://127.0.0.1:1/a.png)"))
        assert (await client.send(chat("See http://127.0.0.1:1/a.png"))).text
