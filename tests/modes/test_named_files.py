"""The task fetches the files that rows name. Every address here is that of the test's own server."""

import asyncio
import base64
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pyarrow as pa
import pytest

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import Job
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.web import is_public
from airflow_llm_provider.testing import run_steps
from airflow_llm_provider.types import Answer
from tests.support.jobs import Bench

PNG = b"\x89PNG one"
INLINE = f"data:image/png;base64,{base64.b64encode(PNG).decode()}"


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        status, headers, body = self.server.files.get(self.path.partition("?")[0], (404, {}, b""))
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def web():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url, server.asked = f"http://127.0.0.1:{server.server_port}", []
        server.files = {"/open/a.png": (200, {}, PNG), "/open-not/a.png": (200, {}, PNG)}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


class Echo(Asker):
    async def follow_up(self, request, check=None):
        return Answer(text=str(request.prompt))


def chat(address):
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": address}}]}]


def prepared(row, source="s3://lake/rows", **arguments):
    places = {"engine": VLLM(model="m"), "source": source, "destination": "s3://lake/out", "max_attempts": 1}
    mode = Job.parse(places | arguments).make_mode(pa.Table.from_pylist([row]).schema)
    return mode, mode.prepare(row)[0]


def sent(address, **arguments):
    mode, row = prepared({"messages": chat(address)}, **arguments)
    answer = asyncio.run(mode.answer(row, Echo(None)))
    return answer.error or answer.text == str(chat(INLINE))


def test_a_file_is_sent_by_its_content_wherever_it_is_named(web):
    address = f"{web.url}/open/a.png"
    body = {"messages": chat(address)}
    for row, arguments in [
        (body, {}),
        (body, {"mode": "classify"}),
        ({"custom_id": "1", "method": "POST", "url": "/v1/chat/completions", "body": body}, {}),
        ({"at": address}, {"prompt": "Describe it.", "image_columns": "at"}),
        ({"at": address}, {"prompt": lambda row: [{"role": "user", "content": [{"image_url": row["at"]}]}]}),
    ]:
        mode, one = prepared(row, **arguments, allowed_addresses=web.url)
        text = asyncio.run(mode.answer(one, Echo(None))).text
        assert (one.direct, INLINE in text, address in text, len(mode.file_stamps([one]))) == (False, True, False, 1)

    async def steps(row, llm):
        return await llm(chat(address))

    assert run_steps(steps, [body], ["A cat."], allowed_addresses=web.url)[0]["prompts"] == [chat(INLINE)]
    assert run_steps(steps, [body], [])[0]["llm_error"]["kind"] == "invalid_input"
    mode, one = prepared({"messages": chat(INLINE)})
    assert (one.direct, mode.file_stamps([one, Answer()])) == (True, [])


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost", "2130706433", "[::ffff:127.0.0.1]", "me:secret@127.0.0.1"])
def test_a_private_address_is_the_row_s_error_and_is_not_asked(web, host):
    error = sent(f"http://{host}:{web.server_port}/open/a.png?key=secret")
    assert (error.kind, web.asked) == ("invalid_input", [])
    assert "allowed_addresses" in error.message
    assert "secret" not in error.message


def test_a_prefix_allows_only_what_is_below_it_after_redirects_too(web):
    for name, target in {"near": "a.png", "far": f"{web.url}/open-not/a.png", "round": "round"}.items():
        web.files[f"/open/{name}"] = (302, {"Location": target}, b"")
    allowed = {"allowed_addresses": [f"{web.url}/open", web.url[:-1]]}
    assert sent(f"{web.url}/open/near", **allowed) is True
    for path in ("open-not/a.png", "open/../open-not/a.png", "open/..%2Fopen-not/a.png", "open/far", "open/round"):
        assert sent(f"{web.url}/{path}", **allowed).kind == "invalid_input"
    assert not any("open-not" in path for path in web.asked)
    by_name = f"http://localhost:{web.server_port}/open/a.png"
    assert sent(by_name, allowed_addresses="http://localhost") is True


def test_only_addresses_of_the_public_internet_are_public():
    """Nothing is connected to."""
    private = ["10.1.2.3", "169.254.0.1", "100.64.0.1", "0.0.0.0", "224.0.0.1", "::1", "fd00::1", "64:ff9b::a01:203"]
    assert list(filter(is_public, [*private, "11.1.2.3", "::ffff:11.1.2.3"])) == ["11.1.2.3", "::ffff:11.1.2.3"]


@pytest.mark.parametrize(
    ("reply", "kind"),
    [
        ((404, {}, b""), "invalid_input"),
        ((503, {}, b""), "unavailable"),
        ((200, {}, b"<html>"), "invalid_input"),
        ((200, {"Content-Length": 100}, PNG), "unavailable"),
        ((200, {"Content-Length": 1 << 30}, PNG), "too_long"),
    ],
)
def test_a_file_that_can_t_be_had_is_the_row_s_error(web, reply, kind):
    web.files["/bad"] = reply
    assert sent(f"{web.url}/bad", allowed_addresses=web.url).kind == kind


def test_a_server_that_never_answers_costs_its_row_a_limited_time():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"http://127.0.0.1:{silent.getsockname()[1]}/"
        assert sent(url, allowed_addresses=url, row_timeout=0.2).kind == "timeout"


def test_a_signed_address_is_asked_as_it_is_written_and_a_prefix_needs_its_scheme(web):
    assert sent(f"{web.url}/open/a.png?signature=a%2Fb%3A", allowed_addresses=web.url) is True
    assert web.asked == ["/open/a.png?signature=a%2Fb%3A"]
    with pytest.raises(InvalidJob, match="with its scheme"):
        sent(web.url, allowed_addresses="127.0.0.1")


def test_a_remote_source_can_name_a_local_file_only_in_an_allowed_folder(tmp_path):
    (folder := tmp_path / "open").mkdir()
    for file in (folder / "a.png", tmp_path / "other.png"):
        file.write_bytes(PNG)
    (folder / "link.png").symlink_to(tmp_path / "other.png")
    assert sent(str(folder / "a.png"), source=str(tmp_path / "rows")) is True
    assert sent((folder / "a.png").as_uri(), allowed_addresses=str(folder)) is True
    assert "allowed_addresses" in sent(str(folder / "a.png")).message
    for name in ("link.png", "../other.png"):
        assert "allowed_addresses" in sent(f"{folder}/{name}", allowed_addresses=str(folder)).message


def test_a_replaced_file_has_another_stamp(web, tmp_path):
    named = [f"{web.url}/plain", f"{web.url}/tagged", str(tmp_path / "a.png"), f"{web.url}/gone"]
    mode, row = prepared(
        {"at": named}, str(tmp_path / "rows"), prompt="?", image_columns="at", allowed_addresses=web.url
    )

    def stamps(version):
        web.files |= {"/plain": (200, {}, PNG + version), "/tagged": (200, {"ETag": f'"{version.hex()}"'}, PNG)}
        (tmp_path / "a.png").write_bytes(PNG + version)
        found = mode.file_stamps([row])
        assert found == mode.file_stamps([row])
        return found

    assert [old == new for old, new in zip(stamps(b"1"), stamps(b"22"), strict=True)] == [False, False, False, True]


def test_a_row_whose_address_is_allowed_later_is_asked_and_the_others_are_kept(web, tmp_path):
    (bench := Bench(tmp_path)).write({"at": [INLINE, f"{web.url}/open/a.png"], "n": [1, 2]})
    job = {"prompt": "Describe ${n}.", "image_columns": "at", "max_error_rate": 0.5}
    bench.run(**job)
    assert bench.errors == {1: "invalid_input"}
    bench.run(**job, allowed_addresses=web.url, overwrite="inputs")
    assert (bench.errors, len(bench.fake.requests)) == ({}, 2)
