"""The Messages API: bodies and replies without a connection, and whole runs against a stand-in."""

import copy
import json

import pytest
from aiohttp import web

from airflow_llm_provider.errors import EngineRefused, InvalidJob, Overloaded, RowFailed
from airflow_llm_provider.protocols.anthropic.bodies import request_body
from airflow_llm_provider.protocols.anthropic.prefixes import SharedPrefixes
from airflow_llm_provider.protocols.anthropic.replies import read_message
from airflow_llm_provider.types import Login, Request
from tests.support.anthropic_requests import CALLED, THOUGHTS, WEATHER, WITH_FILES, WITH_TOOLS
from tests.support.services import serving

KEY = "sk-ant-0123456789abcdef"
USAGE = {"input_tokens": 5, "cache_creation_input_tokens": 100, "cache_read_input_tokens": 1000, "output_tokens": 7}
USES = [
    {"type": "tool_use", "id": it.id, "name": it.name, "input": json.loads(it.arguments)} for it in CALLED.tool_calls
]


def text(words):
    return {"type": "text", "text": words}


def message(*content, stop_reason="end_turn", **more):
    return {"type": "message", "model": "m-1", "content": content, "stop_reason": stop_reason, "usage": USAGE, **more}


def refusal(kind, said):
    return {"type": "error", "error": {"type": kind, "message": said}}


def read(reply):
    return read_message(json.dumps(reply).encode(), {}, {})


def run(bench, service, path="", **arguments):
    engine = service.engine(conn_id="llm") | {"kind": "anthropic"}
    return bench.run({"llm": Login(conn_id="llm", host=service.url + path, password=KEY)}, engine=engine, **arguments)


def test_an_answer_with_thinking_and_calls_goes_back_as_it_came():
    answer = read(message(*THOUGHTS, *USES, stop_reason="tool_use"))
    assert (answer.message, answer.reasoning, answer.finish_reason) == (CALLED.message, "hm", "tool_calls")
    assert (answer.prompt_tokens, answer.cached_tokens, answer.completion_tokens) == (1105, 1000, 7)
    results = [
        {"type": "tool_result", "tool_use_id": a, "content": [text(b)]} for a, b in [("a", "Snow"), ("b", "Sun")]
    ]
    assert request_body("m", WITH_TOOLS) == {
        "model": "m",
        "system": [text("Be brief.")],
        "messages": [
            {"role": "user", "content": [text("Oslo or Rome?")]},
            {"role": "assistant", "content": [*THOUGHTS, *USES]},
            {"role": "user", "content": results},
        ],
        "max_tokens": 99,
        "tools": [{"name": "weather", "description": "Looks", "input_schema": WEATHER}],
        "tool_choice": {"type": "auto"},
        "thinking": {"type": "adaptive", "display": "summarized"},
        "output_config": {"effort": "low"},
    }


def test_files_are_inline_and_a_schema_is_closed_and_tells_the_rules_that_anthropic_refuses():
    body = request_body("m", WITH_FILES)
    image, document, _ = body["messages"][0]["content"]
    assert image == {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    assert (document["type"], document["source"]["data"]) == ("document", "BBBB")
    schema = body["output_config"]["format"]["schema"]
    assert (schema["additionalProperties"], schema["required"]) == (False, ["city"])
    assert schema["properties"]["city"].keys() == {"type", "description"}
    assert '{"maxLength": 9}' in schema["properties"]["city"]["description"]
    assert (body["tools"][0]["input_schema"], body["stop_sequences"]) == (schema, ["END"])


@pytest.mark.parametrize(
    "turn",
    [
        {"role": "system", "content": "Alone"},
        {"role": "narrator", "content": "a"},
        {"role": "user", "content": [{"type": "input_audio", "input_audio": {}}]},
        {"role": "user", "content": {"a": 1}},
        {"role": "user", "content": [{"type": ["text"]}, 3]},
        {"role": "assistant", "content": "a", "tool_calls": [{"function": {"name": "f", "arguments": "{"}}]},
        {"role": "assistant", "content": "a", "tool_calls": 3},
    ],
)
def test_a_turn_that_the_api_cant_take_is_its_rows_error(turn):
    with pytest.raises(RowFailed) as failed:
        request_body("m", Request("chat", [turn], {"max_tokens": 1}))
    assert failed.value.error.kind == "invalid_input"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (message(text("a"), text("b"), stop_reason="stop_sequence"), ("ab", "stop", None)),
        (message(), ("", "stop", None)),
        (message(text("a"), USES[0], stop_reason="max_tokens"), ("a", "length", None)),
        (message(text("a"), stop_reason="model_context_window_exceeded"), ("a", "length", None)),
        (message(THOUGHTS[0]), ("", "stop", "invalid_output")),
        (message(text("a"), stop_reason="refusal", stop_details={"explanation": "No"}), ("a", None, "rejected")),
        (message(text("a"), stop_reason="pause_turn"), (None, None, "invalid_output")),
        (message(USES[0], stop_reason="schema_enforcement_failed"), (None, None, "invalid_output")),
    ],
)
def test_each_ending_is_an_answer_or_an_error_and_is_counted(reply, expected):
    it = read(reply)
    assert (it.text, it.finish_reason, it.error and it.error.kind) == expected
    assert (it.prompt_tokens, it.completion_tokens, it.tool_calls, it.model) == (1105, 7, None, "m-1")


@pytest.mark.parametrize(
    ("kind", "said", "expected"),
    [
        ("invalid_request_error", "prompt is too long: 210000 tokens > 200000 maximum", "too_long"),
        ("invalid_request_error", "input length and `max_tokens` exceed context limit: 9 + 9 > 9", "too_long"),
        ("invalid_request_error", "Output blocked by content filtering policy", "rejected"),
        ("api_error", "Internal server error", "unavailable"),
        ("timeout_error", "Timed out", "timeout"),
        ("overloaded_error", "Overloaded", Overloaded),
        ("billing_error", "No credit", EngineRefused),
    ],
)
def test_an_error_is_known_by_its_type_without_a_status(kind, said, expected):
    verdict = read(refusal(kind, said)).verdict("url", "m")
    assert (verdict.error.kind if type(verdict) is RowFailed else type(verdict)) == expected


def test_only_what_recurs_is_marked_and_the_request_stays_as_it_was():
    prefixes = SharedPrefixes()

    def marked(system, *parts):
        turns = [{"role": "system", "content": system}, {"role": "user", "content": list(map(text, parts))}]
        before = copy.deepcopy(turns)
        prefixes.mark(body := request_body("m", Request("chat", turns, {})))
        assert turns == before
        return [it["text"] for it in (*body["system"], *body["messages"][0]["content"]) if "cache_control" in it]

    assert marked("rules", "document", "first?") == ["rules"]
    assert marked("rules", "document", "second?") == ["rules", "document"]
    assert marked("rules", "another", "second?") == ["rules"]
    assert marked("its own rules", "document", "first?") == []


@pytest.mark.parametrize("path", ["", "/v1", "/v1/messages"])
def test_a_job_with_a_schema_runs_and_one_long_row_fails_alone(bench, path):
    def claude(prompt, body, request):
        sent = request.path, request.headers["x-api-key"], request.headers["anthropic-version"]
        if sent != ("/v1/messages", KEY, "2023-06-01") or "Authorization" in request.headers:
            return web.json_response(refusal("authentication_error", "invalid x-api-key"), status=401)
        said = body["messages"][0]["content"][0]["text"]
        if said == "long":
            return web.json_response(refusal("invalid_request_error", "prompt is too long: 9 tokens > 8"), status=400)
        return message(text(json.dumps({"city": said})))

    bench.write(["Oslo", "long", "Llanfairpwllgwyngyll"])
    with serving(claude) as service:
        run(bench, service, path, system="Name it.", response_schema=WEATHER, max_error_rate=0.9)
    assert bench.errors == {1: "too_long", 2: "invalid_output"}
    assert (bench.rows[0]["llm_parsed"], bench.rows[0]["llm_prompt_tokens"]) == ({"city": "Oslo"}, 1105)
    assert all("cache_control" in body["system"][0] for body in service.bodies[1:])


def test_a_model_that_takes_no_temperature_says_what_to_set_before_any_row_is_sent(bench):
    said = refusal("invalid_request_error", "`temperature` is deprecated for this model.")
    bench.write(2)
    with serving(lambda *_: web.json_response(said, status=400)) as service:
        with pytest.raises(EngineRefused, match='"temperature": "default"'):
            run(bench, service)
        assert all("Hello" in prompt for prompt in service.prompts)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"sampling": {"reasoning_effort": "low"}}, "no temperature while it thinks"),
        ({"sampling": {"reasoning_effort": "minimal"}}, "no effort 'minimal'"),
        ({"sampling": {"response_format": {"type": "json_object"}}}, "only to a schema"),
        ({"sampling": {"seed": 1}}, "would ignore"),
    ],
)
def test_what_anthropic_would_refuse_or_ignore_is_refused_first(bench, arguments, said):
    bench.write(1)
    with serving() as service, pytest.raises(InvalidJob, match=said):
        run(bench, service, **arguments)
    assert not service.bodies


def test_a_schema_that_could_only_be_answered_with_an_empty_object_is_refused(bench):
    bench.write(1)
    with serving() as service, pytest.raises(EngineRefused, match="without named properties"):
        run(bench, service, response_schema={"type": "object", "additionalProperties": {"type": "integer"}})
    assert not service.bodies
