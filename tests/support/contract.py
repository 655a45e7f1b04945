"""What every engine does, seen through the public hook. A new engine is one row in FAKE or REAL."""

import contextlib
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from airflow_llm_provider.engines import (
    MII,
    TGI,
    Anthropic,
    AzureML,
    Engine,
    FastDeploy,
    JetStream,
    LlamaCpp,
    OpenAICompatible,
    SGLang,
)
from airflow_llm_provider.hooks.engine import EngineHook
from airflow_llm_provider.models.tokenizer import load_tokenizer
from airflow_llm_provider.runtimes import Process, Remote
from airflow_llm_provider.types import Endpoint
from tests.support.clients import BOS, save_tokenizer
from tests.support.jobs import alive
from tests.support.real import CHAT_MODEL, VENVS, real_transformers, real_vllm

SUPPORT = Path(__file__).parent
STANDINS = SUPPORT / "standins"
GGUF = VENVS / "llamacpp" / "model.gguf"
# Leaves a core for the test itself.
ONE_THREAD = {"LLAMA_ARG_THREADS": "1"}

# More than most engines here have room for. Each has a number of its own, and a length unlike its neighbours'.
# All fit JetStream's smallest bucket: in its mock engine, the end of a longer prompt stays in the slot.
PROMPTS = [f"{number:02d}" + " a" * (number % 6 + 1) for number in range(24)]
TOO_LONG = "word " * 20_000


def repeats(prompt, answer):
    return answer.text.startswith(prompt[:2])


def counts_as_we_do(prompt, answer):
    """This also holds our own tokenizer and chat template to those of real engines."""
    tokenizer = load_tokenizer(Endpoint(url="", tokenizer=CHAT_MODEL))
    ours = tokenizer.encode(tokenizer.render([{"role": "user", "content": prompt}], {}), add_special_tokens=False)
    return answer.prompt_tokens == len(ours) and bool(answer.text)


def doubles_the_sum(prompt, answer):
    """What JetStream's mock engine does with a prompt's tokens."""
    return answer.text.startswith(chr(2 * (BOS + sum(map(ord, prompt)))))


@dataclass
class Case:
    engine: Engine
    fits: Callable = repeats
    mode: str = "completion"
    #: For a remote engine: starts its server, which is the test's own.
    start: Callable = lambda: None


class OwnServer:
    """A server on loopback that the test starts, for the engines that are only ever remote."""

    def __init__(self, stack, command, env=None):
        with socket.socket() as free:
            free.bind(("127.0.0.1", 0))
            port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._stack, self._env, self._command = stack, env, [str(word).format(port=port) for word in command]

    def start(self):
        process = self._stack.enter_context(subprocess.Popen(self._command, env=self._env))
        self._stack.callback(process.terminate)


def _fake(script):
    return Process(command=[sys.executable, str(SUPPORT / script)], trusted_network=True)


def _tgi(folder, stack):
    limits = {"max_concurrent_requests": 4, "max_input_tokens": 100, "max_total_tokens": 200}
    return Case(TGI(model=folder, runtime=_fake("fake_tgi.py"), **limits), mode="chat")


def _mii(folder, stack):
    env = {"DS_ACCELERATOR": "cpu", "PYTHONPATH": str(STANDINS / "mii")}
    runtime = Process(venv=VENVS / "mii", env=env, trusted_network=True)
    engine = MII(model=CHAT_MODEL, max_length=256, max_ragged_sequence_count=4, startup_timeout=500, runtime=runtime)
    return Case(engine, counts_as_we_do, "chat")


def _jetstream(folder, stack):
    env = {"JAX_PLATFORMS": "cpu", "TPU_SKIP_MDS_QUERY": "1", "NO_GCE_CHECK": "true"}
    command = ["python", "-O", str(STANDINS / "jetstream_server.py")]
    runtime = Process(venv=VENVS / "jetstream", command=command, env=env, trusted_network=True)
    engine = JetStream(model=save_tokenizer(folder), server="own", max_prefill_length=32, runtime=runtime)
    return Case(engine, doubles_the_sum)


def triton(folder):
    return FastDeploy(
        model=save_tokenizer(folder),
        model_repository=str(STANDINS / "triton"),
        batch_size=2,
        max_cached_tasks=4,
        max_seq_len=256,
        args=["--allow-gpu-metrics", "false"],
        runtime=Process(venv=VENVS / "triton", trusted_network=True),
    )


def llamacpp(**options):
    return LlamaCpp(
        model=GGUF, context_length=512, slots=4, runtime=Process(venv=VENVS / "llamacpp", env=ONE_THREAD), **options
    )


def scoring_server(stack):
    # Microsoft's own command always listens on every interface, so this starts the same application directly.
    application = "azureml_inference_server_http.server.entry:app"
    command = [VENVS / "azureml/bin/gunicorn", "--bind", "127.0.0.1:{port}", application]
    return OwnServer(
        stack, command, {"AML_APP_ROOT": str(STANDINS), "AZUREML_ENTRY_SCRIPT": str(STANDINS / "score.py")}
    )


def _azureml(folder, stack):
    server = scoring_server(stack)
    return Case(AzureML(model="label", runtime=Remote(url=server.url), startup_timeout=300), start=server.start)


def _openai(folder, stack, kind=OpenAICompatible):
    where = ["--host", "127.0.0.1", "--port", "{port}", "--ctx-size", "2048", "--parallel", "4"]
    server = OwnServer(stack, [VENVS / "llamacpp/bin/llama-server", "--model", GGUF, *where], ONE_THREAD)
    engine = kind(model="any", runtime=Remote(url=server.url), startup_timeout=300)
    return Case(engine, counts_as_we_do, "chat", server.start)


#: By the engine's kind. Each is given a folder, and a stack for what must be cleaned up.
FAKE = {
    "tgi": _tgi,
    "sglang": lambda folder, _: Case(SGLang(model=folder, runtime=_fake("fake_dialects.py")), mode="chat"),
    "fastdeploy": lambda folder, _: Case(FastDeploy(model=folder, version=2, runtime=_fake("fake_dialects.py"))),
}
REAL = {
    "vllm": lambda *_: Case(real_vllm(max_num_seqs=8), counts_as_we_do, "chat"),
    "transformers": lambda *_: Case(real_transformers(), counts_as_we_do, "chat"),
    "mii": _mii,
    "jetstream": _jetstream,
    "fastdeploy": lambda folder, _: Case(triton(folder)),
    "llamacpp": lambda *_: Case(llamacpp(), counts_as_we_do, "chat"),
    "azureml": _azureml,
    "openai": _openai,
    "anthropic": lambda folder, stack: _openai(folder, stack, Anthropic),
}


def check_contract(row, folder):
    earlier = set(psutil.Process().children(recursive=True))

    def started():
        return set(psutil.Process().children(recursive=True)) - earlier

    with contextlib.ExitStack() as stack:
        case = row(folder, stack)
        options = {"mode": case.mode, "sampling": {"max_tokens": 4}}
        case.start()
        with EngineHook(case.engine).serve() as server:
            *answers, refused, last = server.generate([*PROMPTS[:-1], TOO_LONG, PROMPTS[-1]], **options)
            assert refused.text is None
            assert refused.error.kind == "too_long", refused.error
            _assert_matched(case, PROMPTS, [*answers, last])

            first = started()
            with _crash([process for process in first if _listens(process, server.url)], case.start):
                answers = server.generate(PROMPTS[:6], **options)
            _assert_matched(case, PROMPTS[:6], answers)
            second = started()
            assert second - first, "Nothing was started again."

        if isinstance(case.engine.runtime, Remote):
            assert any(_listens(process, server.url) for process in second), "A remote server must be left alone."
        else:
            assert not [process for process in first | second if alive(process.pid)]


def _assert_matched(case, prompts, answers):
    for prompt, answer in zip(prompts, answers, strict=True):
        assert answer.error is None, (prompt, answer)
        assert case.fits(prompt, answer), (prompt, answer)


@contextlib.contextmanager
def _crash(victims, then):
    """Freeze the server now and kill it in a moment, so that it dies with rows in flight."""

    def kill():
        time.sleep(0.5)
        for victim in victims:
            victim.kill()
        while any(alive(victim.pid) for victim in victims):
            time.sleep(0.01)
        then()

    assert victims
    for victim in victims:
        victim.suspend()
    killer = threading.Thread(target=kill)
    killer.start()
    try:
        yield
    finally:
        killer.join()


def _listens(process, url):
    with contextlib.suppress(psutil.NoSuchProcess):
        sockets = process.net_connections("tcp")
        return any(one.status == psutil.CONN_LISTEN and url.endswith(f":{one.laddr.port}") for one in sockets)
    return False
