"""Hosted engines against a real LiteLLM proxy in front of llama.cpp, against real Ollama, and through tinyproxy."""

import contextlib
import json
import os
import socket
import ssl
import subprocess
from urllib.parse import urlsplit

import pytest

from airflow_llm_provider.errors import EngineError, EngineRefused
from airflow_llm_provider.types import Login
from tests.support.contract import GGUF
from tests.support.jobs import CLI, wait_for
from tests.support.real import VENVS
from tests.support.services import Service, serving

KEY = "sk-a-key-for-these-tests"
SHORT = {"max_tokens": 4}
SCHEMA = {"type": "object", "properties": {"n": {"enum": ["x"]}}, "required": ["n"], "additionalProperties": False}


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextlib.contextmanager
def started(command, port, log, **env):
    def listens():
        assert server.poll() is None, log.read_text()
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", port)) == 0

    env = {"PATH": os.environ["PATH"], "HOME": str(log.parent), **env}
    with log.open("w") as output:
        server = subprocess.Popen(list(map(str, command)), env=env, stdout=output, stderr=output, cwd=log.parent)
    try:
        wait_for(listens, 300, f"{command[0]} to listen")
        yield f"http://127.0.0.1:{port}"
    finally:
        server.terminate()
        server.wait()


@pytest.fixture(scope="module")
def litellm(tmp_path_factory):
    """Yields its URL and its log."""
    folder, engine_port, port = tmp_path_factory.mktemp("litellm"), free_port(), free_port()
    engine = [VENVS / "llamacpp/bin/llama-server", "--model", GGUF, "--host", "127.0.0.1", "--port", engine_port]
    engine += ["--ctx-size", 1024, "--parallel", 2, "--threads", 1, "--embeddings", "--pooling", "mean"]
    behind = {"model": "openai/smol", "api_base": f"http://127.0.0.1:{engine_port}/v1", "api_key": "none"}
    config = {
        "model_list": [{"model_name": "smol", "litellm_params": behind}],
        "general_settings": {"master_key": KEY},
        "router_settings": {"num_retries": 0},
        "litellm_settings": {"telemetry": False},
    }
    (folder / "config.yaml").write_text(json.dumps(config))
    # Without these, it fetches its cost map and other lists from the internet.
    lists = ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS", "AUTOROUTER_PRESETS", "BLOG_POSTS", "POLICY_TEMPLATES")
    offline = {f"LITELLM_LOCAL_{name}": "True" for name in lists} | {"HF_HUB_OFFLINE": "1"}
    proxy = [VENVS / "litellm/bin/litellm", "--config", "config.yaml", "--host", "127.0.0.1", "--port", port]
    with started(engine, engine_port, folder / "engine.log"), started(proxy, port, folder / "log", **offline) as url:
        yield url, folder / "log"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    folder, port, program = tmp_path_factory.mktemp("ollama"), free_port(), VENVS / "ollama/bin/ollama"
    env = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(folder)}
    (folder / "Modelfile").write_text(f"FROM {GGUF}\nPARAMETER num_thread 1\nPARAMETER num_ctx 512\n")
    with started([program, "serve"], port, folder / "log", **env) as url:
        subprocess.run([program, "create", "smol"], env=env, cwd=folder, check=True, capture_output=True)
        yield url


def run(bench, url, model="smol", key=KEY, kind="openai", **arguments):
    engine = {"kind": kind, "model": model, "runtime": {"kind": "remote", "conn_id": "llm"}, "startup_timeout": 120}
    return bench.run({"llm": Login(conn_id="llm", host=url, password=key)}, engine=engine, **arguments)


@pytest.mark.parametrize("path", ["", "?api-version=2024-10-21"], ids=["openai", "azure"])
def test_litellm_chats_and_embeds_on_openais_routes_and_on_azures(bench, litellm, path):
    url, log = litellm
    bench.write(["Name a cat", "Name a dog", "word " * 2000])
    run(bench, url + path, sampling=SHORT | {"temperature": "default"}, max_error_rate=0.5)
    assert bench.errors == {2: "too_long"}
    assert all(row["llm_response"] and row["llm_prompt_tokens"] for row in bench.rows[:2])
    run(bench, url + path, mode="embedding", max_error_rate=0.5, overwrite=True)
    assert bench.errors == {2: "too_long"}
    cat, dog = (row["llm_embedding"] for row in bench.rows[:2])
    assert len(cat) == 576
    assert cat != dog
    assert "/health" not in log.read_text()
    assert f"POST {'/openai/deployments/smol' if path else '/v1'}/embeddings" in log.read_text()


@pytest.mark.parametrize(
    ("wrong", "said"), [({"model": "typo"}, "doesn't serve 'typo'"), ({"key": "sk-no"}, "API key")]
)
def test_litellm_refuses_a_wrong_model_or_key_at_once(bench, litellm, wrong, said):
    bench.write(1)
    with pytest.raises(EngineRefused, match=said):
        run(bench, litellm[0], sampling=SHORT, **wrong)


def test_ollama_follows_a_schema_and_names_what_it_cant_serve(bench, ollama, caplog):
    bench.write(["Name a cat"])
    run(bench, ollama, response_schema=SCHEMA, sampling={"max_completion_tokens": 40})
    assert bench.rows[0]["llm_parsed"] == {"n": "x"}
    assert "seems to ignore" not in caplog.text
    with pytest.raises(EngineRefused, match="doesn't serve 'typo'"):
        run(bench, ollama, "typo", overwrite=True)
    run(bench, ollama, mode="embedding", overwrite=True)
    assert len(bench.rows[0]["llm_embedding"]) == 576


def test_ollama_cuts_no_prompt_in_any_mode(bench, ollama):
    long = "word " * 2000
    turns = [("user", long), ("assistant", "Yes"), ("user", "Name a cat")]
    bench.write(["Name a cat", long, json.dumps([{"role": role, "content": text} for role, text in turns])])
    for mode, sampling in {"chat": SHORT | {"top_logprobs": 2}, "completion": SHORT, "embedding": {}}.items():
        run(bench, ollama, mode=mode, sampling=sampling, max_error_rate=0.9, overwrite=True)
        assert bench.errors == {1: "too_long", 2: "too_long"}, mode
        assert bench.rows[0]["llm_prompt_tokens"]
        assert mode != "chat" or len(bench.rows[0]["llm_logprobs"][0]["top"]) == 2


def test_litellm_answers_on_anthropics_route(bench, litellm):
    bench.write(["Name a cat", "word " * 2000])
    run(bench, litellm[0], kind="anthropic", system="Be brief.", sampling=SHORT, max_error_rate=0.5)
    assert bench.errors == {1: "too_long"}
    assert bench.rows[0]["llm_response"]
    assert bench.rows[0]["llm_prompt_tokens"] > bench.rows[0]["llm_completion_tokens"] > 0


@pytest.fixture
def tinyproxy(tmp_path):
    port = free_port()
    (tmp_path / "proxy.conf").write_text(f"Port {port}\nListen 127.0.0.1\nBasicAuth me proxy-password\nLogLevel Info\n")
    with started(["tinyproxy", "-d", "-c", "proxy.conf"], port, tmp_path / "proxy.log") as url:
        yield url


@pytest.fixture
def private_tls(tmp_path):
    """A server's context, whose certificate comes from the authority in ca.pem."""
    new = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 2"
    for options in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=critical,keyCertSign",
        "-subj /CN=server -keyout server.key -out server.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(f"{new} {options}".split(), cwd=tmp_path, check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tmp_path / "server.pem", tmp_path / "server.key")
    return context


def test_a_server_with_a_private_authority_is_reached_through_the_environments_proxy(bench, tinyproxy, private_tls):
    def command(**variables):
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HTTPS_PROXY": tinyproxy.replace("//", "//me:proxy-password@"), **variables}
        return subprocess.run([CLI, "run", job], env=env, capture_output=True, text=True)

    prompts = bench.write(5)
    with Service().running(private_tls) as service:
        job = bench.job_file(engine=service.engine(proxy="env", requests_per_minute=600))
        untrusted, trusted = command(), command(SSL_CERT_FILE=str(bench.folder / "ca.pem"))
    assert "SSL_CERT_FILE" in untrusted.stderr
    assert "proxy-password" not in untrusted.stderr + trusted.stderr + json.dumps(bench.manifest)
    bench.assert_answered(prompts)
    assert f"CONNECT {urlsplit(service.url).netloc}" in (bench.folder / "proxy.log").read_text()


def test_a_proxys_connection_gives_its_password_and_a_wrong_one_is_named(bench, tinyproxy, private_tls):
    def through(service, password):
        proxy = Login(conn_id="proxy", host=tinyproxy, login="me", password=password)
        logins = {"proxy": proxy, "llm": Login(conn_id="llm", host=service.url, password=KEY)}
        return bench.run(logins, engine=service.engine(conn_id="llm", proxy="proxy"))

    prompts, seen = bench.write(5), set()
    with Service().running(private_tls) as service, pytest.raises(EngineError, match="proxy refused") as failure:
        through(service, "not-this-one")
    assert "not-this-one" not in str(failure.value)
    with serving(
        lambda _, body, it: seen.add((it.headers["Authorization"], "tinyproxy" in it.headers["Via"]))
    ) as plain:
        through(plain, "proxy-password")
    bench.assert_answered(prompts)
    assert seen == {(f"Bearer {KEY}", True)}
