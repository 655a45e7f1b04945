import json
import logging
import os
import socket
import sys

import pytest

from airflow_llm_provider.errors import EngineError, EngineRefused, InvalidJob
from airflow_llm_provider.runtimes.engine_log import EngineLog
from airflow_llm_provider.types import Login
from tests.support import fake_engine
from tests.support.jobs import MODEL, Bench, wait_for


def test_the_engine_gets_loopback_and_a_key_that_stays_out_of_sight(bench, caplog):
    caplog.set_level(logging.INFO)
    bench.write(3)
    bench.run()
    start = bench.fake.start()
    key = start["env"]["VLLM_API_KEY"]
    assert start["argv"][start["argv"].index("--host") + 1] == "127.0.0.1"
    assert len(key) >= 32
    assert "fake engine is loading, with the key ***" in caplog.text
    stored = b"".join(path.read_bytes() for path in bench.destination.rglob("*") if path.is_file())
    assert key not in json.dumps(start["argv"]) + caplog.text
    assert key.encode() not in stored


def test_the_engine_inherits_the_environment_less_airflows(bench, monkeypatch):
    private = ["AIRFLOW_CONN_DB", "AIRFLOW__CORE__FERNET_KEY", "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "AIRFLOW_VAR_X"]
    for name in [*private, "NCCL_DEBUG"]:
        monkeypatch.setenv(name, "set")
    bench.write(1)
    bench.run()
    env = bench.fake.start()["env"]
    assert (env["NCCL_DEBUG"], env["VLLM_NO_USAGE_STATS"]) == ("set", "1")
    assert not env.keys() & private


@pytest.mark.parametrize(
    ("last_line", "hint"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory", "max_model_len"),
        ("OSError: You are trying to access a gated repo.", "hf_conn_id"),
        ("OSError: a/b is not a local folder and is not a valid model identifier", "Check its name"),
        ("OSError: [Errno 98] Address already in use", "port"),
    ],
)
def test_an_engine_that_exits_while_loading_fails_at_once_with_its_words_and_a_hint(bench, last_line, hint):
    bench.write(3)
    with pytest.raises(EngineError, match="exited with status 1") as failure:
        bench.run(engine=bench.fake.engine(die_saying=last_line))
    words, _, advice = str(failure.value).partition("Hint:")
    assert last_line in words
    assert hint in advice
    assert bench.fake.starts == 1


def test_an_engine_that_never_listens_fails_at_the_deadline(bench):
    bench.write(3)
    with pytest.raises(EngineError, match=r"(?s)startup_timeout, 6 s, and nothing listens.*is loading"):
        bench.run(engine=bench.fake.engine({"startup_timeout": 6}, load_seconds=600))


@pytest.mark.parametrize(
    ("runtime", "said"),
    [
        ({}, r"'vllm' was not found.*pip install vllm"),
        ({"venv": sys.prefix}, "'vllm' was not found"),
        ({"venv": "/no/such/venv"}, "not on this worker"),
    ],
)
def test_a_missing_program_is_named_with_how_to_get_it(bench, runtime, said):
    bench.write(1)
    with pytest.raises(InvalidJob, match=said):
        bench.run(engine={"kind": "vllm", "model": MODEL, "revision": "1", "runtime": {"kind": "process", **runtime}})


def test_the_engine_is_found_in_a_venv_of_its_own(bench):
    program = bench.folder / "venv" / "bin" / "vllm"
    program.parent.mkdir(parents=True)
    program.write_text(f'#!/bin/sh\nexec {sys.executable} {fake_engine.__file__} "$@"\n')
    program.chmod(0o755)
    prompts = bench.write(2)
    runtime = {"kind": "process", "venv": str(bench.folder / "venv"), "env": bench.fake.env()}
    bench.run(engine=bench.fake.engine({"runtime": runtime, "revision": "1"}))
    bench.assert_answered(prompts)
    assert bench.fake.start()["env"]["PATH"].startswith(f"{program.parent}{os.pathsep}")


def test_megabytes_of_log_lines_about_errors_neither_block_nor_fail_a_start(bench, caplog):
    caplog.set_level(logging.INFO)
    prompts = bench.write(3)
    bench.run(engine=bench.fake.engine(chatter_lines=40_000))
    bench.assert_answered(prompts)
    assert 2000 <= caplog.text.count("harmless error") < 10_000


def test_a_progress_bar_does_not_fill_the_log(caplog):
    caplog.set_level(logging.INFO)
    bars = [f"Loading weights: {done:3}%|##  | {done}/100 [00:01<00:01, 118.48it/s]" for done in range(1, 101)]
    engine_log, failure = EngineLog("vllm", ()), bars[50] + "Traceback (most recent call last):"
    for line in (*bars, failure):
        engine_log.add(line)
    assert caplog.messages == [f"[vllm] {line}" for line in (bars[0], bars[-1], failure)]


def test_no_row_is_sent_while_health_is_503(bench):
    prompts = bench.write(20)
    bench.run(engine=bench.fake.engine(unhealthy_seconds=1.5), max_attempts=1)
    bench.assert_answered(prompts)
    assert not any(request["early"] for request in bench.fake.requests)


def test_two_tasks_at_once_get_separate_ports_and_their_own_answers(bench):
    other = Bench(bench.folder / "other")
    prompts = bench.write(["WAIT here"]), other.write(["WAIT there"])
    with bench.running() as first, other.running() as second:
        wait_for(lambda: bench.fake.requests and other.fake.requests)
        for side in (bench, other):
            (side.fake.folder / "go").touch()
        assert (first.wait(), second.wait()) == (0, 0)
    assert (bench.fake.prompts, other.fake.prompts) == prompts


def test_a_stranger_that_takes_the_port_during_the_load_is_never_asked(bench):
    bench.write(3)
    with bench.running(engine=bench.fake.engine(load_seconds=3)) as task:
        wait_for((bench.fake.folder / "loading").exists)
        argv = bench.fake.start()["argv"]
        with socket.create_server(("127.0.0.1", int(argv[argv.index("--port") + 1]))) as stranger:
            assert task.wait() == 1
            stranger.setblocking(False)
            with pytest.raises(BlockingIOError):
                stranger.accept()
    assert "Hint: A port that it needs is taken" in bench.log


def remote(model=MODEL, **runtime):
    return {"kind": "openai", "model": model, "runtime": {"kind": "remote", **runtime}}


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/chat/completions"])
def test_a_remote_server_is_used_with_its_connections_key_and_left_running(bench, suffix):
    prompts = bench.write(5)
    with bench.fake.remote(key="right-key") as url:
        login = Login(conn_id="llm", host=url + suffix, password="right-key")
        bench.run({"llm": login}, engine=remote(conn_id="llm"))
        assert bench.fake.survivors
    bench.assert_answered(prompts)


def test_a_url_needs_no_scheme_and_a_wrong_one_is_refused_at_once(bench):
    prompts = bench.write(2)
    with bench.fake.remote() as url:
        with pytest.raises(EngineRefused, match="http or https"):
            bench.run(engine=remote(url=url.replace("http", "https")))
        bench.run(engine=remote(url=url.removeprefix("http://")))
    bench.assert_answered(prompts)


@pytest.mark.parametrize("host", ["http://me:s3cret@127.0.0.1:9", "http://127.0.0.1:9?key=s3cret", "http://h:s3cret"])
def test_a_secret_in_a_connections_host_is_refused_without_being_shown(bench, host):
    bench.write(1)
    with pytest.raises(InvalidJob, match="host of the Connection") as failure:
        bench.run({"llm": Login(conn_id="llm", host=host)}, engine=remote(conn_id="llm"))
    assert "s3cret" not in str(failure.value)


@pytest.mark.parametrize(("key", "model", "said"), [("wrong-key", MODEL, "API key"), ("right-key", "typo", "'typo'")])
def test_a_wrong_key_or_model_name_stops_the_run_at_once(bench, key, model, said):
    bench.write(500)
    with bench.fake.remote(key="right-key") as url, pytest.raises(EngineRefused, match=said) as failure:
        bench.run({"llm": Login(conn_id="llm", host=url, password=key)}, engine=remote(model, conn_id="llm"))
    assert key not in str(failure.value)
    assert not failure.value.retryable
    assert not bench.fake.requests
