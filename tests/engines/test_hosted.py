"""Whole runs against stand-ins that reply as the hosted services' documentation, SDKs and users' reports say."""

import logging
import time

import pytest
from aiohttp import web

from airflow_llm_provider.errors import EngineRefused, InvalidJob
from airflow_llm_provider.types import Login
from tests.support.fake_engine import vector_of
from tests.support.services import error, serving

KEY = "sk-0123456789abcdefghij"
AZURE = "/openai/deployments/d/{}?api-version=2024-10-21"


def run(bench, service, path="", extra=(), **arguments):
    login = Login(conn_id="llm", host=service.url + path, password=KEY, extra=dict(extra))
    return bench.run({"llm": login}, engine=service.engine(conn_id="llm"), **arguments)


def reasoning_model(prompt, body, request):
    if "max_tokens" in body:
        said = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead."
        return error(400, said, code="unsupported_parameter", param="max_tokens")
    if body.get("temperature", 1) != 1:
        return error(400, "Unsupported value: 'temperature' does not support 0 with this model.")
    if body["max_completion_tokens"] < 16:
        return error(400, "Invalid 'max_completion_tokens': integer below minimum value. Expected a value >= 16.")
    if body["max_completion_tokens"] < 100:
        return error(400, "Could not finish the message because max_tokens or model output limit was reached.")
    return None


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_reasoning_model_works_without_a_temperature_and_its_rows_count_as_sampled(bench, name):
    prompts = bench.write(["same", "same", "other"])
    with serving(reasoning_model) as service:
        summary = run(bench, service, sampling={name: 500, "temperature": "default"}, max_concurrency=1)
    bench.assert_answered(prompts)
    assert summary["duplicates"] == 0
    last = {"model": "m", "messages": [{"role": "user", "content": "same"}], "max_completion_tokens": 500}
    assert last in service.bodies[-2:]
    assert sum("max_tokens" in body for body in service.bodies) <= 2
    assert service.pages == ["/v1/models"]


def test_a_reasoning_models_refusal_of_temperature_0_says_what_to_set_before_any_row_is_sent(bench):
    bench.write(3)
    with serving(reasoning_model) as service, pytest.raises(EngineRefused, match='"temperature": "default"'):
        run(bench, service)
    assert set(service.prompts) == {"Hello"}


def test_rows_with_their_own_sampling_need_not_be_served_with_the_jobs(bench):
    bench.write({"prompt": ["a"], "own": [{"temperature": 1}]})
    with serving(reasoning_model) as service:
        run(bench, service, sampling_column="own")
    bench.assert_answered(["a"])


def test_json_mode_works_where_the_prompt_must_name_it(bench):
    prompts = bench.write(["List them as JSON"])
    with serving(
        lambda prompt, *_: None if "JSON" in prompt else error(400, "Must contain the word 'json'")
    ) as service:
        run(bench, service, sampling={"response_format": {"type": "json_object"}})
    bench.assert_answered(prompts)


def test_airflows_form_hides_secret_headers():
    from airflow.api_fastapi.core_api.datamodels.connections import ConnectionResponse

    extra = '{"headers": {"X-Team": "search"}, "secret_headers": {"X-Gateway-Key": "s3cret"}}'
    unset = dict.fromkeys(("description", "host", "login", "schema", "port", "password", "team_name"))
    shown = ConnectionResponse.model_validate({"conn_id": "llm", "conn_type": "llm", "extra": extra, **unset}).extra
    assert "search" in shown
    assert "s3cret" not in shown


def test_only_an_openai_compatible_engine_takes_the_default_temperature(bench):
    with pytest.raises(InvalidJob, match="Give VLLM a number"):
        bench.run(sampling={"temperature": "default"})


def test_mistral_gets_the_seed_under_its_name_and_a_server_without_base64_is_not_asked_for_it(bench):
    def strict(prompt, body, request):
        unknown = sorted(body.keys() & {"seed", "max_completion_tokens", "encoding_format"})
        detail = [{"type": "extra_forbidden", "loc": ["body", name], "msg": "Not permitted"} for name in unknown]
        return web.json_response({"object": "error", "message": {"detail": detail}}, status=422) if unknown else None

    prompts = bench.write(3)
    with serving(strict) as service:
        run(bench, service, sampling={"seed": 7, "max_completion_tokens": 50})
        bench.assert_answered(prompts)
        assert (service.bodies[-1]["random_seed"], service.bodies[-1]["max_tokens"]) == (7, 50)
        assert run(bench, service, mode="embedding", overwrite=True)["failed"] == 0


def test_a_row_that_speaks_of_max_tokens_renames_nothing(bench):
    prompts = bench.write(["a: max_tokens is unsupported", "b"])
    with serving(lambda prompt, *_: error(400, f"Bad: {prompt}") if ":" in prompt else None) as service:
        run(bench, service, max_concurrency=1)
    bench.assert_answered(prompts, but=[0])
    assert "max_tokens" in service.bodies[-1]


@pytest.mark.parametrize(
    ("given", "mode", "asked"),
    [
        ("?api-version=2024-10-21", "chat", "/openai/deployments/m/chat/completions?api-version=2024-10-21"),
        (AZURE.format("chat/completions"), "chat", AZURE.format("chat/completions")),
        (AZURE.format("embeddings"), "embedding", AZURE.format("embeddings")),
        ("/openai/v1/", "chat", "/openai/v1/chat/completions"),
        ("/v1beta/openai/", "embedding", "/v1beta/openai/embeddings"),
        ("/api/v1", "chat", "/api/v1/chat/completions"),
    ],
)
def test_each_services_url_leads_to_its_route_in_the_jobs_mode(bench, given, mode, asked):
    seen = set()
    bench.write(2)
    with serving(lambda _, body, request: seen.add((request.path_qs, request.headers.get("api-key")))) as service:
        assert run(bench, service, given, mode=mode)["failed"] == 0
    assert seen == {(asked, KEY if "?" in given else None)}


def test_geminis_vectors_have_no_index_0_and_no_usage(bench):
    def gemini(prompt, body, request):
        texts = enumerate(body["input"])
        return {"data": [{"embedding": vector_of(text)} | ({"index": n} if n else {}) for n, text in texts]}

    prompts = bench.write(5)
    with serving(gemini) as service:
        run(bench, service, mode="embedding")
    assert [row["llm_embedding"] for row in bench.rows] == list(map(vector_of, prompts))


def test_a_server_that_ignores_response_format_is_named_at_the_start(bench, caplog):
    json_reply = {"choices": [{"message": {"content": "{}"}}]}
    bench.write(1)
    for ignores in (False, True):
        with serving(lambda prompt, *_, ignores=ignores: None if ignores and prompt == "Hello" else json_reply) as it:
            run(bench, it, response_schema={"type": "object"}, destination=str(bench.folder / str(ignores)))
        assert ("seems to ignore response_format" in caplog.text) == ignores


def test_a_row_that_is_forbidden_echoed_or_too_large_fails_alone_and_is_sent_once(bench):
    replies = {
        "flagged": lambda: error(403, "Your input was flagged", code=403),
        "It is pinned to the wall": lambda: error(400, "Bad: It is pinned to the wall"),
        "a big one": lambda: error(429, "Request too large for m on tokens per min (TPM)", {"Retry-After": "60"}),
    }
    prompts = bench.write([*replies, "fine"])
    with serving(lambda prompt, *_: replies[prompt]() if prompt in replies else None) as service:
        run(bench, service, max_error_rate=0.9)
    assert bench.errors == {0: "rejected", 1: "rejected", 2: "too_long"}
    assert sorted(prompt for prompt in service.prompts if prompt != "Hello") == sorted(prompts)


@pytest.mark.parametrize(
    ("status", "code", "cause"),
    [
        (402, None, "no credit"),
        (429, "insufficient_quota", "no credit"),
        (403, None, "API key"),
        (401, None, "API key"),
    ],
)
def test_a_key_that_stops_working_stops_the_run_and_the_rerun_finishes(bench, status, code, cause):
    prompts = bench.write(40)
    with serving(lambda *_: error(status, f"No, {KEY}", code=code) if len(service.bodies) > 10 else None) as service:
        with pytest.raises(EngineRefused, match=cause) as failure:
            run(bench, service, max_concurrency=2)
        assert KEY not in str(failure.value)
        assert len(service.bodies) < 16
        service.reply = lambda *_: None
        run(bench, service)
    bench.assert_answered(prompts)


def test_a_503_with_retry_after_is_waited_for_and_costs_no_attempt(bench, caplog):
    times = []

    def busy(prompt, *_):
        times.append(time.monotonic())
        return error(503, "Back soon", {"Retry-After": "5"}) if len(times) == 2 else None

    prompts = bench.write(1)
    with serving(busy) as service:
        run(bench, service, max_attempts=1)
    bench.assert_answered(prompts)
    assert times[2] - times[1] > 4.9
    assert "requests wait for 5 s. It says: HTTP 503: Back soon" in caplog.text


def test_an_outage_that_no_page_shows_is_waited_for(bench, caplog):
    def down(prompt, *_):
        over = len(service.bodies) == 1 or "Waiting for it to answer again" in caplog.text
        return None if over else error(502, "No upstream")

    prompts = bench.write(20)
    with serving(down) as service:
        run(bench, service, max_attempts=3)
    bench.assert_answered(prompts)


def test_no_secret_that_a_server_repeats_is_logged_or_stored(bench, caplog):
    caplog.set_level(logging.DEBUG)
    sent = {}

    def repeats(prompt, body, request):
        sent.update(request.headers)
        said = f"{request.headers['Authorization']} {request.headers['X-Own']} at {request.headers['X-Site']}"
        refusal = {"choices": [{"message": {"refusal": said}}]}
        return {"error": {"error": {"message": said}}, "refusal": refusal, "junk": [said]}.get(prompt)

    bench.write(["error", "refusal", "junk", "fine"])
    extra = {"headers": {"X-Site": "remote", "X-Number": 7, "X-Token": "abc"}, "secret_headers": {"X-Own": "hush"}}
    with serving(repeats) as service:
        run(bench, service, extra=extra, max_attempts=1, max_error_rate=0.9)
    assert all("*** *** at remote" in row["llm_error"]["message"] for row in bench.rows[:3])
    stored = [path.read_text() for path in bench.destination.glob("_*.*")]
    assert not [text for text in (caplog.text, *stored) if KEY in text or "hush" in text]
    assert (sent["X-Number"], sent["X-Own"]) == ("7", "hush")
    assert "may show X-Token of the Connection 'llm'" in caplog.text


@pytest.mark.parametrize("headers", [["a"], {"X-Key": "s3cret\nb"}, {"X-Key": {"a": "s3cret"}}, {"X-Key: s3cret": ""}])
def test_a_header_that_cant_be_sent_is_refused_without_its_value(bench, headers):
    bench.write(1)
    with serving() as service, pytest.raises(InvalidJob, match="headers of the Connection 'llm'") as failure:
        run(bench, service, extra={"headers": headers})
    assert "s3cret" not in str(failure.value)


def test_a_service_gets_four_stop_strings_and_the_text_is_cut_at_all_five(bench):
    def reply(prompt, body, _):
        said = {"choices": [{"message": {"content": "one 5 two"}, "finish_reason": "length"}]}
        return error(400, "Invalid 'stop': array too long.") if len(body["stop"]) > 4 else said

    bench.write(1)
    with serving(reply) as service:
        run(bench, service, sampling={"stop": list("12345")})
    assert (bench.rows[0]["llm_response"], bench.rows[0]["llm_finish_reason"]) == ("one ", "stop")


def test_a_page_that_stands_in_for_a_server_that_has_worked_is_waited_out(bench, caplog):
    down_since = []

    def down(prompt, *_):
        if "Waiting for it to answer again" in caplog.text:
            down_since.append(time.monotonic())
        over = len(service.bodies) == 1 or (down_since and down_since[-1] - down_since[0] > 7)
        return None if over else web.Response(text="<h1>Back soon</h1>")

    prompts = bench.write(20)
    with serving(down) as service:
        run(bench, service, max_attempts=3)
    bench.assert_answered(prompts)
