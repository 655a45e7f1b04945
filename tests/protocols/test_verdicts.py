"""What each error means, without a server."""

import json
import time
from email.utils import formatdate

import pytest

from airflow_llm_provider.errors import EngineRefused, Overloaded, SuspectedRefusal
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.redaction import Redactor, secret_values


def verdict(status, body, prompt="Hi", headers=()):
    request = {"model": "m", "messages": [{"role": "user", "content": prompt}]}
    found = ErrorReply.parse(status, body, dict(headers), request).verdict("http://server", "m")
    names = {SuspectedRefusal: "suspect", EngineRefused: "stop", Overloaded: "wait"}
    return names.get(type(found)) or found.error.kind


def error(message, **fields):
    return {"error": {"message": message, **fields}}


TOO_LONG = "This model's maximum context length is 8192 tokens. However, you requested 9000."


@pytest.mark.parametrize(
    ("status", "body", "expected"),
    [
        (401, "no", "stop"),
        (402, error("Insufficient credits"), "stop"),
        (429, error("You exceeded your current quota", type="insufficient_quota"), "stop"),
        (400, error("Budget has been exceeded!", type="budget_exceeded"), "stop"),
        (429, [error("You exceeded your current quota", code=429, status="RESOURCE_EXHAUSTED")], "wait"),
        (400, [error("API key not valid. Please pass a valid API key.", code=400)], "suspect"),
        (429, error("Request too large for m on tokens per min (TPM)", code="rate_limit_exceeded"), "too_long"),
        (529, error("Overloaded"), "wait"),
        (503, "The request queue is full.", "wait"),
        (503, error("The engine is currently busy and cannot accept new requests."), "wait"),
        (503, error("The engine has reached its prefill token backlog limit."), "wait"),
        (503, {"error": "server busy, please try again.  maximum pending requests exceeded"}, "wait"),
        (503, [error("The model is overloaded. Please try again later.", code=503)], "wait"),
        (200, {"error": "The model is currently loading"}, "wait"),
        (503, "down", "unavailable"),
        (403, "<html>Blocked</html>", "suspect"),
        (400, {"detail": "Server is pinned to 'other'"}, "suspect"),
        (400, error("The model m does not exist"), "suspect"),
        (400, error("Invalid 'tools': array too long. Expected an array with maximum length 128"), "rejected"),
        (400, error(TOO_LONG), "too_long"),
        (400, error("Provider returned error", metadata={"raw": TOO_LONG}), "too_long"),
        (500, error("Input text is too long, input_ids_len (9) + min_tokens(1) >= max_model_len(8)"), "too_long"),
        (500, error("Length of input token(9) exceeds the limit max_model_len(8)."), "too_long"),
        (500, error("The upstream took too long"), "unavailable"),
        (422, {"message": {"detail": [{"msg": "Extra inputs are not permitted"}]}}, "rejected"),
        (200, error("Rate limited upstream", code=429), "wait"),
        (200, error(TOO_LONG, code="400"), "too_long"),
        (200, error("no", code=402), "stop"),
        (200, error("no", code="invalid_api_key"), "stop"),
        (200, error("no", code="content_filter"), "rejected"),
        (200, {"error": "no"}, "unavailable"),
        (204, "", "unavailable"),
    ],
)
def test_the_table(status, body, expected):
    assert verdict(status, body) == expected


@pytest.mark.parametrize(
    "phrase",
    [
        "pinned to",
        "unknown model",
        "too long",
        "Request too large",
        "insufficient_quota",
        "queue is full",
        "currently busy",
        "template not found",
        "Input text is too long",
        "API key not valid",
    ],
)
@pytest.mark.parametrize("status", [400, 429, 500, 503])
def test_a_rows_own_text_changes_no_verdict(status, phrase):
    prompts = [phrase, f"Was it {phrase}?", f'He said:\n"{phrase}"\né, and left the room at once.', f"{phrase} " * 999]
    for prompt in prompts:
        for echo in (prompt, repr(prompt), json.dumps(prompt), prompt[:50].upper()):
            assert verdict(status, error(f"Bad input: {echo} (see the docs)"), prompt) == verdict(status, "Bad"), echo


def test_a_servers_own_words_count_although_the_row_has_them_too():
    prompt = "What is a maximum context length? " * 500
    assert verdict(400, error(TOO_LONG), prompt) == "too_long"
    assert verdict(400, error(f"{prompt}: {TOO_LONG}"), prompt) == "too_long"


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [({"Retry-After": "60"}, 60), ({"Retry-After": "0.5"}, 0.5), ({"Retry-After-Ms": "250", "Retry-After": "1"}, 0.25)],
)
def test_retry_after_makes_a_503_a_wait(headers, seconds):
    assert ErrorReply(503, "", "", headers=headers).verdict("url", "m").retry_after == seconds


def test_retry_after_may_be_a_date_or_nonsense():
    def seconds(value):
        return ErrorReply(429, "", "", headers={"Retry-After": value}).verdict("url", "m").retry_after

    assert 80 < seconds(formatdate(time.time() + 100, usegmt=True)) <= 100
    assert [seconds(value) for value in ("soon", "nan", "-3", "1e99")] == [None, None, 0, 600]


def test_a_secret_is_redacted_when_it_is_escaped_bare_or_cut_short():
    redactor = Redactor(["sk/0123456789+abcdef"], {"X-Auth": "Bearer t0k", "X-Site": "remote"})
    said = r"sk\/0123456789+abcdef sk%2F0123456789%2Babcdef t0k remote sk/0123456789+a"
    assert redactor.message(said) == "*** *** *** remote ***"
    assert redactor.message("...456789+abcdef SK/0123456789+ABCDEF") == "...*** ***"
    assert redactor.message("sk&#x2F;0123456789&#43;abcdef") == "sk&#x2F;***&#43;abcdef"


def test_a_models_text_keeps_a_key_that_is_an_ordinary_word():
    redactor = Redactor(["ollama"], {"X-Team": "customer-support-emea"})
    assert redactor.answer("ollama for customer-support-emea") == "ollama for customer-support-emea"


def test_which_headers_may_be_secrets():
    plain = {"X-Site": "remote", "HTTP-Referer": "https://example.com/app", "X-Title": "The nightly summaries"}
    assert secret_values(plain | {"X-Gateway-Key": "k", "X-Id": "a1b2c3d4e5f6"}) == ["k", "a1b2c3d4e5f6"]
