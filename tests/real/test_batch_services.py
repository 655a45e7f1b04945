"""The batch clients on OGX, a real server with both batch APIs, and the fake service under the services' own SDKs."""

import json
import os
import subprocess
import urllib.request

import pytest
from aiohttp import web

from tests.support.fake_batches import FakeBatches, prompt_of
from tests.support.fake_engine import answer_to, vector_of
from tests.support.jobs import wait_for
from tests.support.real import VENVS
from tests.support.services import Service, error
from tests.support.stores import free_ports


class Model(Service):
    """What OGX passes the requests on to."""

    def __init__(self):
        super().__init__(self.answer)

    async def _page(self, request):
        return web.json_response({"data": [{"id": name, "object": "model"} for name in ("m", "embed")]})

    def answer(self, _, body, request):
        named, prompt = {"id": f"reply-{len(self.bodies)}", "model": body["model"], "created": 0}, prompt_of(body)
        if "input" in body:
            data = [{"object": "embedding", "index": 0, "embedding": vector_of(prompt)}]
            return named | {"object": "list", "data": data, "usage": {"prompt_tokens": 5, "total_tokens": 5}}
        if prompt == "bad":
            return error(400, "This row is refused.")
        if request.path.endswith("/messages"):
            message = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": answer_to(prompt)}]}
            return named | message | {"stop_reason": "end_turn", "usage": {"input_tokens": 5, "output_tokens": 2}}
        choice = {"index": 0, "message": {"role": "assistant", "content": answer_to(prompt)}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
        return named | {"object": "chat.completion", "choices": [choice], "usage": usage}


def config(folder, port, model_url):
    def inline(kind, **options):
        return [{"provider_id": "own", "provider_type": f"inline::{kind}", "config": options}]

    def table(name):
        return {"table_name": name, "backend": "sql_default"}

    return {
        "version": 2,
        "distro_name": "test",
        "apis": ["inference", "files", "batches", "messages"],
        "server": {"host": "127.0.0.1", "port": port},
        "providers": {
            "inference": [
                {"provider_id": "v", "provider_type": "remote::vllm", "config": {"base_url": f"{model_url}/v1"}}
            ],
            "files": inline("localfs", storage_dir=f"{folder}/files", metadata_store=table("files")),
            "batches": inline("reference", sqlstore=table("batches")),
            "messages": inline("builtin", kvstore={"namespace": "messages", "backend": "kv_default"}),
        },
        "storage": {
            "backends": {
                f"{kind}_default": {"type": f"{kind}_sqlite", "db_path": f"{folder}/{kind}.db"}
                for kind in ("kv", "sql")
            },
            "stores": {
                "metadata": {"namespace": "registry", "backend": "kv_default"},
                **{name: table(name) for name in ("inference", "conversations", "prompts", "connectors")},
            },
        },
    }


def get(url):
    with urllib.request.urlopen(url, timeout=10) as reply:
        return json.load(reply)


@pytest.fixture(scope="module")
def ogx(tmp_path_factory):
    folder, (port,) = tmp_path_factory.mktemp("ogx"), free_ports(1)
    env = {**os.environ, "HOME": str(folder), "OTEL_SDK_DISABLED": "true"}
    with Model().running() as model, (folder / "log").open("w") as log:
        (folder / "config.yaml").write_text(json.dumps(config(folder, port, model.url)))
        command = [VENVS / "ogx/bin/ogx", "run", folder / "config.yaml", "--insecure", "--port", str(port)]
        with subprocess.Popen(command, env=env, stdout=log, stderr=log) as server:

            def is_up():
                assert server.poll() is None, (folder / "log").read_text()
                try:
                    return get(f"http://127.0.0.1:{port}/v1/models")["data"]
                except OSError:
                    return False

            try:
                wait_for(is_up, 300, "OGX")
                yield f"http://127.0.0.1:{port}", model
            finally:
                server.kill()


def engine(url, kind="openai", model="v/m", poll_seconds=0.2):
    return {"kind": kind, "model": model, "runtime": {"kind": "batch", "url": url, "poll_seconds": poll_seconds}}


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_a_job_is_killed_while_its_batch_runs_and_asks_each_row_once(bench, ogx, kind):
    url, model = ogx
    prompts = bench.write([*(f"{kind} {number}" for number in range(20)), "bad"])
    with bench.running(engine=engine(url, kind, poll_seconds=60)):
        wait_for(lambda: "Sent 21 requests" in bench.log, what="the batch")
    bench.run(engine=engine(url, kind), max_attempts=1)
    bench.assert_answered(prompts, but=[20])
    assert sorted(prompt for prompt in map(prompt_of, model.bodies) if prompt.startswith(kind)) == sorted(prompts[:20])
    assert get(f"{url}/v1/files")["data"] == []
    assert "This row is refused" in bench.rows[20]["llm_error"]["message"]


def test_embeddings(bench, ogx):
    prompts = bench.write(3)
    bench.run(engine=engine(ogx[0], model="v/embed"), mode="embedding")
    assert [row["llm_embedding"] for row in bench.rows] == list(map(vector_of, prompts))


def test_a_job_is_split_at_the_services_limit_also_without_a_disk(bench, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_SCRATCH_GIB", "0")
    prompts = bench.write(50_010)
    with FakeBatches().running() as service:
        bench.run(engine=service.engine())
    bench.assert_answered(prompts)
    assert [batch.size for batch in service.made] == [50_000, 10]


# The SDKs are generated from the services' API descriptions. In strict mode they hold each reply to those.
WITH_SDKS = """
import json, sys
import anthropic, openai
from openai.types.chat import ChatCompletion

url, strict = sys.argv[1], {"api_key": "test", "_strict_response_validation": True}
bodies = {text: {"model": "m", "max_tokens": 9, "messages": [{"role": "user", "content": text}]} for text in "abc"}
found = {}
for name, client, route in [
    ("openai", openai.OpenAI(base_url=url + "/v1", **strict), "/v1/chat/completions"),
    ("azure", openai.AzureOpenAI(azure_endpoint=url, api_version="2024-10-21", **strict), "/chat/completions"),
]:
    lines = [json.dumps(dict(custom_id=key, method="POST", url=route, body=body)) for key, body in bodies.items()]
    file = client.files.create(file=("in.jsonl", "\\n".join(lines).encode()), purpose="batch")
    made, other = (client.batches.create(input_file_id=file.id, endpoint=route, completion_window="24h") for _ in "12")
    batch = client.batches.retrieve(made.id)
    assert [one.id for one in client.batches.list(limit=1)][:2] == [other.id, made.id]
    assert file.id in [one.id for one in client.files.list(purpose="batch")]
    reply = json.loads(client.files.content(batch.output_file_id).text)["response"]["body"]
    errors = client.files.content(batch.error_file_id).text.splitlines()
    found[name] = [batch.status, ChatCompletion.model_validate(reply).choices[0].message.content, len(errors)]
    assert client.files.delete(file.id).deleted

batches = anthropic.Anthropic(base_url=url, **strict).messages.batches
made = batches.create(requests=[{"custom_id": key, "params": body} for key, body in bodies.items()])
assert [one.id for one in batches.list()] == [made.id]
found["anthropic"] = {line.custom_id: line.result.type for line in batches.results(made.id)}
batches.delete(made.id)
print(json.dumps(found))
"""


def test_the_services_own_sdks_can_use_the_fake():
    with FakeBatches().running() as service:
        service.answer = lambda prompt, _: (400, {"message": "No."}) if prompt == "b" else None
        service.gets_to = lambda batch: 2
        done = subprocess.run([VENVS / "vllm/bin/python", "-c", WITH_SDKS, service.url], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == {
        **{name: ["expired", answer_to("a"), 2] for name in ("openai", "azure")},
        "anthropic": {"a": "succeeded", "b": "errored", "c": "expired"},
    }
