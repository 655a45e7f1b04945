"""Most of tests/support imports the provider's internals, so these tests share only its fake engine."""

import contextlib
import json
import os
import shlex
import shutil
import socket
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import boto3
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.hooks import StorageHook
from tests.support import fake_engine

MODEL = "fake/model"
#: The fake engine counts a word as a token. The default max_tokens leaves 76 of these for the prompt.
CONTEXT = 1100
#: These keys of a summary are counts of the whole result, which a run adds up from the parts' footers.
WHOLE_RESULT = ("rows", "failed", "skipped", "cut_off", "truncated", "prompt_tokens", "completion_tokens")
ARCHIVES = Path(__file__).resolve().parent


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "Waited for two minutes in vain."
        time.sleep(0.05)


def shaped_like(expected, found):
    """Return `found` without the keys that `expected` lacks, at any depth, since a later release may add keys."""
    if isinstance(expected, dict) and isinstance(found, dict):
        return {key: shaped_like(value, found[key]) for key, value in expected.items() if key in found}
    if isinstance(expected, list) and isinstance(found, list) and len(expected) == len(found):
        return list(map(shaped_like, expected, found))
    return found


def assert_holds(found, expected):
    assert shaped_like(expected, found) == expected


def pack(release, names):
    def anonymous(member):
        member.uid, member.gid, member.uname, member.gname, member.mtime = 0, 0, "", "", 0
        return member

    with tarfile.open(ARCHIVES / f"{release}.tar.xz", "w:xz") as archive:
        for name in names:
            archive.add(name, filter=anonymous)


def unpack(release, folder):
    with tarfile.open(ARCHIVES / f"{release}.tar.xz") as archive:
        archive.extractall(folder, filter="data")
    return folder


def copy(folder):
    shutil.copytree(folder, ".", dirs_exist_ok=True)


def read_json(path):
    return json.loads(Path(path).read_text())


def _rows(table):
    """An invalid answer is checked again, and today's message may have other words."""
    rows = table.to_pylist()
    for row in rows:
        if (row.get("llm_error") or {}).get("kind") == "invalid_output":
            del row["llm_error"]["message"]
    return rows


def assert_same_rows(folder, expected_folder):
    expected = pq.read_table(expected_folder)
    found = pq.read_table(folder).select(expected.column_names)
    assert (found.schema, _rows(found)) == (expected.schema, _rows(expected))
    assert Path(folder, "_SUCCESS").exists()
    assert not list(Path(folder).glob("_journal/*"))


def assert_same_result(folder, expected_folder, **differences):
    assert_same_rows(folder, expected_folder)
    found, expected = (read_json(Path(each, "_manifest.json")) for each in (folder, expected_folder))
    assert_holds(
        found, {key: expected[key] for key in (*WHOLE_RESULT, "errors", "revision", "engine_version")} | differences
    )


def write(url, content, **options):
    with StorageHook().open(url, "wb") as file:
        if isinstance(content, dict):
            pq.write_table(pa.table(content), file, **options)
        elif isinstance(content, list):
            file.write("".join(f"{json.dumps(row)}\n" for row in content).encode())
        else:
            file.write(content.encode() if isinstance(content, str) else content)


def write_lines(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


def replying(message, **choice):
    """Return a prompt to which the fake engine replies with this message."""
    usage = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 5}}
    reply = {"choices": [{"message": message, "finish_reason": "stop", **choice}], "usage": usage}
    return f"RAW={json.dumps(reply).encode().hex()}"


#: The reply to this prompt fills every column that a chat's answer can have.
FULL_REPLY = replying(
    {
        "content": "Paris",
        "reasoning": "It is the capital.",
        "tool_calls": [{"id": "call-1", "function": {"name": "look_up", "arguments": '{"city": "Paris"}'}}],
    },
    finish_reason="tool_calls",
    logprobs={"content": [{"token": "Paris", "logprob": -0.5, "top_logprobs": [{"token": "Lyon", "logprob": -2.0}]}]},
)


class Fake:
    """The fake engine as the programs `vllm` and `fake-engine` in a folder for PATH, and what it was asked."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True)
        self.behaviour = json.dumps({"folder": str(folder), "context": CONTEXT})
        command = shlex.join(["env", f"FAKE_ENGINE={self.behaviour}", sys.executable, fake_engine.__file__])
        for name in ("vllm", "fake-engine"):
            (folder / name).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
            (folder / name).chmod(0o755)

    @property
    def starts(self):
        """The `argv` and `env` of each start."""
        return [json.loads(path.read_text()) for path in sorted(self.folder.glob("start-*"))]

    @property
    def requests(self):
        log = self.folder / "requests"
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]] if log.exists() else []

    @property
    def prompts(self):
        """Each text that was sent, in the order of the alphabet. A request for embeddings holds several."""
        return sorted(text for sent in self.requests for text in sent["body"].get("input", [sent["prompt"]]))

    def let_go(self):
        """Answer the prompts that hold the word WAIT, which are otherwise never answered."""
        (self.folder / "go").touch()

    @contextlib.contextmanager
    def remote(self, key=""):
        """Yield the URL of a server that is running already."""
        command = [self.folder / "vllm", "--served-model-name", MODEL, "--port"]
        with _serving(command, self.folder / "log", VLLM_API_KEY=key) as url:
            yield url


class Lake:
    """The bucket `lake` on moto's S3 server. An ETag follows from a file's content, so an upload restores its stamp."""

    def __init__(self, url, log):
        self.log = log
        self.client = boto3.client(
            "s3", "us-east-1", endpoint_url=url, aws_access_key_id="a", aws_secret_access_key="b"
        )
        self.client.create_bucket(Bucket="lake")
        extra = {"endpoint_url": url, "region_name": "us-east-1"}
        self.login = {"conn_type": "aws", "login": "a", "password": "b", "extra": extra}
        #: With these variables, both the Connection `lake` and the SDK's own credentials lead to this server.
        self.variables = {
            "AIRFLOW_CONN_LAKE": json.dumps(self.login),
            "AWS_ENDPOINT_URL": url,
            "AWS_ACCESS_KEY_ID": "a",
            "AWS_SECRET_ACCESS_KEY": "b",
            "AWS_DEFAULT_REGION": "us-east-1",
        }

    def upload(self, folder, prefix):
        for path in filter(Path.is_file, folder.rglob("*")):
            self.client.put_object(Bucket="lake", Key=f"{prefix}/{path.relative_to(folder)}", Body=path.read_bytes())

    def keys(self, prefix):
        return [entry["Key"] for entry in self.client.list_objects_v2(Bucket="lake", Prefix=prefix).get("Contents", ())]

    def download(self, prefix, folder):
        for key in self.keys(f"{prefix}/"):
            path = folder / key.removeprefix(f"{prefix}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(self.client.get_object(Bucket="lake", Key=key)["Body"].read())
        return folder

    def was_read(self, key):
        return f"GET /lake/{key} " in self.log.read_text()

    @classmethod
    @contextlib.contextmanager
    def running(cls, folder):
        with _serving([sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p"], folder / "moto.log") as url:
            yield cls(url, folder / "moto.log")


@contextlib.contextmanager
def _serving(command, log, **variables):
    """Run a server whose command line ends in its port, and yield its URL once it listens."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]

    def listens():
        assert server.poll() is None, log.read_text()
        with socket.socket() as caller:
            return caller.connect_ex(("127.0.0.1", port)) == 0

    with log.open("w") as output:
        server = subprocess.Popen([*command, str(port)], env=os.environ | variables, stdout=output, stderr=output)
    try:
        wait_for(listens)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()
