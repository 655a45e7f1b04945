"""The batch API of OpenAI and of Azure OpenAI, which takes and gives files."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator
from functools import partial
from typing import IO, Any, Generic, TypeVar, cast, get_args
from urllib.parse import quote

import msgspec

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.engines.batch_apis.base import (
    BatchService,
    BatchStatus,
    Ending,
    Result,
    file_body,
    unless_missing,
)
from airflow_llm_provider.engines.openai import OpenAICompatibleClient
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.protocols.decoding import json_or_text
from airflow_llm_provider.protocols.openai_embeddings import read_embeddings
from airflow_llm_provider.protocols.openai_replies import read_completion
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, Endpoint, Request

T = TypeVar("T")

_MOST_STOPS = 4
_NOT_RUN = ("batch_expired", "batch_cancelled")
_SECONDS_TO_TAKE_A_FILE = 600


class _File(msgspec.Struct):
    id: str
    filename: str | None = None
    status: str | None = None


class _Counts(msgspec.Struct):
    total: int = 0
    completed: int = 0
    failed: int = 0


class _Errors(msgspec.Struct):
    data: list[dict[str, Any]] | None = None


class _Batch(msgspec.Struct):
    id: str
    status: str
    created_at: float
    input_file_id: str | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    request_counts: _Counts | None = None
    errors: _Errors | None = None

    def described(self) -> BatchStatus:
        counts, errors = self.request_counts or _Counts(), self.errors.data if self.errors else None
        first = errors[0] if errors else {"message": "It gives no reason."}
        code = str(first.get("code") or "failed")
        return BatchStatus(
            id=self.id,
            created_at=self.created_at,
            requests=counts.total,
            done=counts.completed + counts.failed,
            answered=counts.completed,
            ending=cast(Ending, self.status) if self.status in get_args(Ending) else None,
            cancelled=self.status in ("cancelling", "cancelled"),
            input_file=self.input_file_id,
            result_files=tuple(filter(None, (self.output_file_id, self.error_file_id))),
            error=ErrorReply(400, str(first.get("message")), code, code) if self.status == "failed" else None,
        )


class _Page(msgspec.Struct, Generic[T]):
    data: list[T]
    has_more: bool | None = None


class _Response(msgspec.Struct):
    status_code: int | None = None
    body: msgspec.Raw = msgspec.Raw(b"null")


class _Line(msgspec.Struct):
    custom_id: str
    response: _Response | None = None
    error: dict[str, Any] | None = None

    def read(self, mode: str) -> Answer | ErrorReply:
        if self.response is None or (self.error and self.response.status_code in (None, 200)):
            return ErrorReply.parse(200, self.error, {}, None)
        data = bytes(self.response.body)
        if data.startswith(b'"'):  # OGX gives the body as text.
            data = msgspec.json.decode(data, type=str).encode()
        if (status := self.response.status_code or 200) != 200:
            return ErrorReply.parse(status, json_or_text(data) or self.error, {}, None)
        if mode != "embedding":
            return read_completion(data, {}, {})
        found = read_embeddings(data, {}, {"input": [""]})
        return found if isinstance(found, ErrorReply) else found[0]


class OpenAIBatches(BatchService, OpenAICompatibleClient):
    most_requests, most_bytes = 50_000, 190_000_000
    framing = b"", b"\n", b"\n"

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        # Azure's files and batches belong to the resource. With an api-version, its routes have no /v1.
        self._base, version = re.sub("/deployments/[^/]+$", "", self.api), "" if self.query else "/v1"
        self._paths = {mode: version + url.removeprefix(self.api) for mode, url in self.routes.items()}

    def line(self, custom_id: str, request: Request, *, renames: bool) -> bytes:
        body = self.body(request)
        if renames and "max_tokens" in body:
            body.setdefault("max_completion_tokens", body.pop("max_tokens"))
        if _has_too_many_stops(request):
            body["stop"] = request.sampling["stop"][:_MOST_STOPS]
        line = {"custom_id": custom_id, "method": "POST", "url": self._paths[request.mode], "body": body}
        return msgspec.json.encode(line)

    def finished(self, answer: Answer, request: Request) -> Answer:
        return cut_at_stop(answer, request) if _has_too_many_stops(request) else answer

    async def upload(self, name: str, file: IO[bytes]) -> str:
        from aiohttp import MultipartWriter

        tries = 0

        async def send() -> _File:
            nonlocal tries
            if (tries := tries + 1) > 1:  # The last one may have arrived after all.
                await self.delete(name, None, None)
            form = MultipartWriter("form-data")
            form.append("batch").set_content_disposition("form-data", name="purpose")
            content = form.append_payload(file_body(file, "application/jsonl"))
            content.set_content_disposition("form-data", name="file", filename=_file_name(name))
            return await self.call("POST", f"{self._base}/files", _File, body=form)

        uploaded = await self.patiently(send)
        for _ in range(_SECONDS_TO_TAKE_A_FILE):  # Azure makes no batch of a file that it is still reading.
            if uploaded.status not in ("pending", "running"):
                break
            await asyncio.sleep(1)
            uploaded = await self.patiently(partial(self.call, "GET", self._url("files", uploaded.id), _File))
        return uploaded.id

    async def create(self, name: str, mode: str, file: IO[bytes], file_id: str | None) -> BatchStatus:
        from aiohttp import JsonPayload

        body = {"input_file_id": file_id, "endpoint": self._paths[mode], "completion_window": "24h"}
        labelled = JsonPayload(body | {"metadata": {"airflow_llm_provider": name}})
        return (await self.call("POST", f"{self._base}/batches", _Batch, body=labelled)).described()

    async def page(self, after: str | None, size: int) -> tuple[list[BatchStatus], bool]:
        query = {"limit": str(size)} | ({"after": after} if after else {})
        found = await self.patiently(partial(self.call, "GET", f"{self._base}/batches", _Page[_Batch], query))
        return [batch.described() for batch in found.data], bool(found.has_more)

    async def status(self, batch_id: str) -> BatchStatus:
        return (await self.patiently(partial(self.call, "GET", self._url("batches", batch_id), _Batch))).described()

    async def cancel(self, batch_id: str) -> None:
        await self.patiently(partial(self.call, "POST", f"{self._url('batches', batch_id)}/cancel", _Batch))

    async def results(self, status: BatchStatus, mode: str) -> AsyncGenerator[tuple[str, Result], None]:
        for file_id in status.result_files:
            with unless_missing():
                async with contextlib.aclosing(self.lines(f"{self._url('files', file_id)}/content", _Line)) as lines:
                    async for line in lines:
                        was_run = not line.error or line.error.get("code") not in _NOT_RUN
                        yield line.custom_id, self.judged(partial(line.read, mode)) if was_run else None

    async def delete(self, name: str, status: BatchStatus | None, file_id: str | None) -> None:
        uploads = [file_id] if file_id else await self._uploads(name)
        for one in (*uploads, *(status.result_files if status else ())):
            with unless_missing():
                await self.patiently(partial(self.call, "DELETE", self._url("files", one), dict[str, Any]))

    async def _uploads(self, name: str) -> list[str]:
        """Find a batch's file by its name, where the reply with its id was lost."""
        found, query = list[str](), {"purpose": "batch"}
        while True:
            page = await self.patiently(partial(self.call, "GET", f"{self._base}/files", _Page[_File], query))
            found += [file.id for file in page.data if file.filename == _file_name(name)]
            if not (page.has_more and page.data):
                return found
            query = query | {"after": page.data[-1].id}

    def _url(self, kind: str, name: str) -> str:
        return f"{self._base}/{kind}/{quote(name, safe='')}"


def _has_too_many_stops(request: Request) -> bool:
    return len(request.sampling.get("stop", ())) > _MOST_STOPS


def _file_name(name: str) -> str:
    return f"airflow-llm-{name}.jsonl"
