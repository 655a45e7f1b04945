"""A stand-in for the batch APIs of OpenAI, Azure OpenAI and Anthropic, which keeps a bill."""

import base64
import collections
import dataclasses
import inspect
import json
import random
import time
import uuid
from array import array
from datetime import UTC, datetime

from aiohttp import web

from tests.support.fake_engine import answer_to, vector_of
from tests.support.services import Service, error

ANTHROPIC_ERRORS = {400: "invalid_request_error", 402: "billing_error", 429: "rate_limit_error", 500: "api_error"}


def prompt_of(body):
    content = body["input"] if "input" in body else body["messages"][-1]["content"]
    parts = [content] if isinstance(content, str) else content
    return " ".join(part if isinstance(part, str) else part.get("text", "IMAGE") for part in parts)


@dataclasses.dataclass
class FakeBatch:
    id: str
    #: Each request's custom_id, and its body as JSON.
    requests: list
    #: What the call that made it said, unless it is Anthropic's.
    given: dict | None
    made: float = dataclasses.field(default_factory=time.time)
    size: int = 0
    ending: str | None = None
    cancelled: bool = False
    errors: list | None = None
    counts: collections.Counter = dataclasses.field(default_factory=collections.Counter)
    files: dict = dataclasses.field(default_factory=dict)

    @property
    def tokens(self):
        return sum(len(json.dumps(json.loads(body).get("messages"))) // 4 for _, body in self.requests)


class FakeBatches(Service):
    """A batch ends once it is `seconds` old, unless `held` is set. It also answers live, as `Service` does."""

    def __init__(self, seconds=0):
        super().__init__()
        self.seconds, self.held, self.model, self.queue_limit, self.key = seconds, False, "m-1", None, None
        #: Gives a request's text, or a status and an error's fields. None is the usual answer.
        self.answer = lambda prompt, body: None
        #: Says how many of a batch's requests are worked on before it expires, or is cancelled.
        self.gets_to = lambda batch: batch.size // 2 if batch.cancelled else batch.size
        #: May change a file of results, which is a list of lines.
        self.garble = lambda lines: lines
        #: Is called before and after each call is served. A response that it returns is sent instead.
        self.meddle = lambda when, request: None
        self.batches, self.files, self.made, self.calls = {}, {}, [], []
        self.billed = collections.Counter()
        self.app = web.Application(client_max_size=1 << 28, middlewares=[self._around])
        messages = "/v1/messages/batches"
        for prefix in ("/v1", "/openai"):
            self.app.add_routes(
                [
                    web.post(f"{prefix}/files", self._upload),
                    web.get(f"{prefix}/files", self._list_files),
                    web.get(f"{prefix}/files/{{id}}", self._file),
                    web.get(f"{prefix}/files/{{id}}/content", self._content),
                    web.delete(f"{prefix}/files/{{id}}", self._delete_file),
                ]
            )
        for path in ("/v1/batches", "/openai/batches", messages):
            self.app.add_routes([web.post(path, self._create), web.get(path, self._list)])
            self.app.add_routes([web.get(f"{path}/{{id}}", self._get), web.post(f"{path}/{{id}}/cancel", self._cancel)])
        self.app.add_routes([web.get(f"{messages}/{{id}}/results", self._content)])
        self.app.add_routes([web.delete(f"{messages}/{{id}}", self._delete_batch)])
        self.app.add_routes([web.get("/{path:.*}", self._page), web.post("/{path:.*}", self._post)])

    def engine(self, kind="openai", **runtime):
        url = f"{self.url}?api-version=2024-10-21" if kind == "azure" else self.url
        runtime = {"kind": "batch", "poll_seconds": 0.01, **({} if "conn_id" in runtime else {"url": url}), **runtime}
        return {"kind": "anthropic" if kind == "anthropic" else "openai", "model": "m", "runtime": runtime}

    def live(self):
        return super().engine()

    @property
    def running_batches(self):
        return [batch for batch in self.batches.values() if not (batch.ending or batch.cancelled)]

    @web.middleware
    async def _around(self, request, handler):
        async def meddled(when):
            found = self.meddle(when, request)
            return await found if inspect.isawaitable(found) else found

        self.calls.append((request.method, request.path))
        keys = (request.headers.get(name, "") for name in ("Authorization", "x-api-key", "api-key"))
        if self.key and self.key not in (key.removeprefix("Bearer ") for key in keys):
            return error(401, f"Incorrect API key provided: {request.headers.get('Authorization')}")
        if request.path.startswith("/openai") and "api-version" not in request.query:
            return error(404, "Resource not found")
        for batch in self.batches.values():
            if not batch.ending and (batch.cancelled or not (self.held or time.time() < batch.made + self.seconds)):
                self._end(batch)
        if (instead := await meddled("before")) is not None:
            return instead
        try:
            reply = await handler(request)
        except KeyError as missing:
            reply = error(404, f"No such object: {missing}", type="not_found_error")
        return reply if (instead := await meddled("after")) is None else instead

    def _store(self, name, purpose, content, file_id=None):
        file_id = file_id or f"file-{uuid.uuid4().hex}"
        described = {"id": file_id, "object": "file", "bytes": len(content), "created_at": int(time.time())}
        self.files[file_id] = described | {"filename": name, "purpose": purpose, "status": "processed"}, content
        return file_id

    async def _upload(self, request):
        form = await request.post()
        with form["file"].file as file:
            content = file.read()
        if len(content) > 200_000_000:
            return error(400, "The file is too large.")
        return web.json_response(self.files[self._store(form["file"].filename, form["purpose"], content)][0])

    async def _list_files(self, request):
        files = [file for file, _ in self.files.values() if request.query.get("purpose") in (None, file["purpose"])]
        return _page(files, request.query, 10_000)

    async def _file(self, request):
        return web.json_response(self.files[request.match_info["id"]][0])

    async def _content(self, request):
        return web.Response(body=self.files[request.match_info["id"]][1], content_type="application/binary")

    async def _delete_file(self, request):
        return web.json_response(
            {"id": self.files.pop(request.match_info["id"])[0]["id"], "object": "file", "deleted": True}
        )

    async def _create(self, request):
        given = await request.json()
        if "messages" in request.path:
            requests, given, most = (
                [(one["custom_id"], json.dumps(one["params"])) for one in given["requests"]],
                None,
                100_000,
            )
        else:
            lines = [json.loads(line) for line in self.files[given["input_file_id"]][1].splitlines()]
            if any((line["method"], line["url"]) != ("POST", given["endpoint"]) for line in lines):
                return error(400, "The URL provided for this request does not match the batch endpoint.")
            requests, most = [(line["custom_id"], json.dumps(line["body"])) for line in lines], 50_000
        if not len(dict(requests)) == len(requests) <= most or any(len(name) > 64 for name, _ in requests):
            return error(400, "There are too many requests, or their ids aren't short and unique.")
        batch = FakeBatch(f"{'batch' if given else 'msgbatch'}_{uuid.uuid4().hex}", requests, given, size=len(requests))
        if self.queue_limit and sum(one.tokens for one in (batch, *self.running_batches)) > self.queue_limit:
            said = f"Enqueued token limit reached for m in organization o. Limit: {self.queue_limit:,} enqueued tokens."
            if request.path.startswith("/openai"):
                return error(400, said, code="token_limit_exceeded")
            batch.ending, batch.errors = "failed", [{"code": "token_limit_exceeded", "message": said}]
        self.batches[batch.id] = batch
        self.made.append(batch)
        return web.json_response(_described(batch))

    async def _list(self, request):
        batches = [one for one in reversed(self.batches.values()) if bool(one.given) != ("messages" in request.path)]
        return _page(list(map(_described, batches)), request.query, 20)

    async def _get(self, request):
        return web.json_response(_described(self.batches[request.match_info["id"]]))

    async def _cancel(self, request):
        if (batch := self.batches[request.match_info["id"]]).ending:
            return error(409 if batch.given else 400, f"Cannot cancel a batch with status '{batch.ending}'.")
        batch.cancelled = True
        return web.json_response(_described(batch))

    async def _delete_batch(self, request):
        if not self.batches[batch_id := request.match_info["id"]].ending:
            return error(400, "The batch is still processing.", type="invalid_request_error")
        del self.batches[batch_id]
        self.files.pop(batch_id, None)
        return web.json_response({"id": batch_id, "message_batch_id": batch_id, "type": "message_batch_deleted"})

    def _end(self, batch):
        reached, files = self.gets_to(batch), collections.defaultdict(list)
        batch.ending = "cancelled" if batch.cancelled else "expired" if reached < batch.size else "completed"
        for number, (custom_id, body) in enumerate(batch.requests):
            outcome, result = self._work(batch, json.loads(body)) if number < reached else (batch.ending, None)
            batch.counts[outcome] += 1
            kind = "output_file_id" if outcome == "succeeded" or not batch.given else "error_file_id"
            files[kind].append(json.dumps({"custom_id": custom_id, **_line(batch, outcome, result)}).encode() + b"\n")
        for kind, lines in files.items():
            random.Random(0).shuffle(lines)
            content = b"".join(self.garble(lines))
            batch.files[kind] = self._store("results.jsonl", "batch_output", content, None if batch.given else batch.id)
        batch.requests = batch.requests if batch.size < 5000 else []

    def _work(self, batch, body):
        if isinstance(text := self.answer(prompt := prompt_of(body), body), tuple):
            return "errored", text
        self.billed[prompt] += 1
        text, named = answer_to(prompt) if text is None else text, {"id": "reply", "model": self.model}
        if not batch.given:
            message = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": text}]}
            return "succeeded", named | message | {
                "stop_reason": "end_turn",
                "usage": {"input_tokens": 5, "output_tokens": 2},
            }
        if "input" in body:
            vector = {"index": 0, "embedding": base64.b64encode(array("f", vector_of(prompt))).decode()}
            return "succeeded", named | {"data": [vector], "usage": {"prompt_tokens": 5, "total_tokens": 5}}
        choice = {"index": 0, "message": {"role": "assistant", "content": text}, "finish_reason": "stop"}
        usage = {"prompt_tokens": 5, "completion_tokens": 2, "total_tokens": 7}
        return "succeeded", named | {"object": "chat.completion", "created": 0, "choices": [choice], "usage": usage}


def _line(batch, outcome, result):
    if not batch.given:
        if outcome == "errored":
            inner = {"type": ANTHROPIC_ERRORS[result[0]], "message": result[1]["message"]}
            return {"result": {"type": outcome, "error": {"type": "error", "error": inner}}}
        return {"result": {"type": outcome.replace("cancelled", "canceled"), **({"message": result} if result else {})}}
    if result is None:
        return {"id": "line", "response": None, "error": {"code": f"batch_{outcome}", "message": "It was not run."}}
    status, body = (200, result) if outcome == "succeeded" else (result[0], {"error": result[1]})
    return {"id": "line", "response": {"status_code": status, "request_id": "r", "body": body}, "error": None}


def _described(batch):
    counts = batch.counts
    if batch.given:
        return {
            **batch.given,
            **batch.files,
            **({"errors": {"object": "list", "data": batch.errors}} if batch.errors else {}),
            "id": batch.id,
            "object": "batch",
            "created_at": int(batch.made),
            **({f"{batch.ending}_at": int(batch.made)} if batch.ending else {}),
            "status": batch.ending or ("cancelling" if batch.cancelled else "in_progress"),
            "request_counts": {"total": batch.size, "completed": counts["succeeded"], "failed": counts["errored"]},
        }
    made, expires = (datetime.fromtimestamp(batch.made + later, UTC).isoformat() for later in (0, 86_400))
    ended = {name: counts[name] for name in ("succeeded", "errored", "expired")} | {"canceled": counts["cancelled"]}
    return {
        "id": batch.id,
        "type": "message_batch",
        "created_at": made,
        "expires_at": expires,
        "ended_at": made if batch.ending else None,
        "archived_at": None,
        "cancel_initiated_at": made if batch.cancelled else None,
        "processing_status": "ended" if batch.ending else "canceling" if batch.cancelled else "in_progress",
        "request_counts": {"processing": batch.size - counts.total(), **ended},
        "results_url": f"/v1/messages/batches/{batch.id}/results" if batch.ending else None,
    }


def _page(items, query, usual):
    after = query.get("after") or query.get("after_id")
    start = [item["id"] for item in items].index(after) + 1 if after else 0
    data = items[start : start + int(query.get("limit", usual))]
    ends = {"first_id": data[0]["id"], "last_id": data[-1]["id"]} if data else {}
    return web.json_response({"object": "list", "data": data, "has_more": start + len(data) < len(items), **ends})
