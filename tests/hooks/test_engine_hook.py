"""An engine in a task of one's own."""

import contextlib
import json
import os
import signal
import time
import urllib.request

import pytest

from airflow_llm_provider.engines import OpenAICompatible
from airflow_llm_provider.errors import EngineError, InvalidJob, Stopped
from airflow_llm_provider.hooks import EngineHook
from airflow_llm_provider.hooks.remote import RemoteHook
from tests.support.fake_engine import answer_to
from tests.support.jobs import MODEL, alive


def test_one_load_serves_own_requests_prompts_and_jobs(bench):
    prompts = bench.write(5)
    with EngineHook(bench.fake.engine(stubborn=True)).serve() as server:
        body = json.dumps({"model": server.model, "prompt": "SAY hello"}).encode()
        request = urllib.request.Request(
            f"{server.url}/v1/completions", body, {"Authorization": f"Bearer {server.api_key}"}
        )
        with urllib.request.urlopen(request) as reply:
            assert json.load(reply)["choices"][0]["text"] == "hello"
        assert server.run(source=bench.source, destination=bench.destination)["rows"] == 5
        assert [answer.text for answer in server.generate(["after"])] == [answer_to("after")]
        assert server.generate([]) == []
    assert (bench.fake.starts, bench.fake.survivors) == (1, [])
    bench.assert_answered(prompts)


def test_generate_answers_in_order_within_its_bound_with_errors_as_values(bench):
    prompts = ["z SLOW=0.2", "REJECT", [{"role": "user", "content": "m"}], "${a} {{ b }}", *"fedcba"]
    answers = EngineHook(bench.fake.engine()).generate(iter(prompts), max_concurrency=2, sampling={"max_tokens": 3})
    assert answers.pop(1).error.kind == "rejected"
    assert [answer.text for answer in answers] == list(map(answer_to, ["z SLOW=0.2", "m", "${a} {{ b }}", *"fedcba"]))
    assert max(request["in_flight"] for request in bench.fake.requests) <= 2
    assert {request["body"]["max_tokens"] for request in bench.fake.requests} == {3}


def test_run_starts_an_engine_only_when_there_is_work(bench):
    prompts, hook = bench.write(3), EngineHook(bench.fake.engine())
    summaries = [hook.run(source=bench.source, destination=bench.destination) for _ in range(2)]
    assert ([summary["new_rows"] for summary in summaries], bench.fake.starts) == ([3, 0], 1)
    bench.assert_answered(prompts)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda hook: hook.generate("one prompt"), "list of prompts"),
        (lambda hook: hook.generate(["a"], samplng={}), "Did you mean 'sampling'"),
        (lambda hook: hook.run(engine=hook.engine, source="a", destination="b"), "has its engine already"),
    ],
)
def test_a_wrong_call_is_refused_before_the_model_loads(bench, call, message):
    with pytest.raises(InvalidJob, match=message):
        call(EngineHook(bench.fake.engine()))
    assert bench.fake.starts == 0


def test_a_failed_start_raises_with_the_engines_last_words(bench):
    with pytest.raises(EngineError, match="no such weights"):
        EngineHook(bench.fake.engine(die_saying="no such weights")).generate(["a"])


def test_an_exception_in_the_block_stops_the_engine_and_comes_out_as_itself(bench):
    with pytest.raises(KeyError), EngineHook(bench.fake.engine()).serve():
        raise KeyError
    assert bench.fake.survivors == []


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(60)


def test_sigterm_raises_in_the_block_and_the_handler_is_put_back(bench):
    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Stopped), EngineHook(bench.fake.engine()).serve():
        terminate()
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_swallowed_sigterm_still_ends_the_engine_and_the_task(bench):
    def swallow():
        with EngineHook(bench.fake.engine()).serve() as server:
            with contextlib.suppress(Exception):
                terminate()
            bench.fake.assert_gone()
            with pytest.raises(Stopped):
                server.generate(["a"])

    with pytest.raises(Stopped):
        swallow()
    assert bench.fake.starts == 1


def test_a_remote_engine_takes_its_address_and_key_from_a_connection_and_is_left_running(bench, monkeypatch):
    with bench.fake.remote(key="the-key") as url:
        monkeypatch.setenv("AIRFLOW_CONN_SERVER", json.dumps({"conn_type": "llm", "host": url, "password": "the-key"}))
        (answer,) = EngineHook(OpenAICompatible(model=MODEL, runtime=RemoteHook("server").get_conn())).generate(["a"])
        assert answer.text == answer_to("a")
        assert alive(bench.fake.start()["pid"])
