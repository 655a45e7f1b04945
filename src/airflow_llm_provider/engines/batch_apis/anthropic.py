"""Anthropic's Message Batches API, which takes the requests in the call that makes the batch."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncGenerator
from datetime import datetime
from functools import partial
from typing import IO, Any
from urllib.parse import quote

import msgspec

from airflow_llm_provider.engines.anthropic import AnthropicClient
from airflow_llm_provider.engines.batch_apis.base import (
    BatchService,
    BatchStatus,
    Ending,
    Result,
    file_body,
    unless_missing,
)
from airflow_llm_provider.protocols.anthropic.bodies import request_body
from airflow_llm_provider.protocols.anthropic.replies import read_message
from airflow_llm_provider.types import Request


class _Counts(msgspec.Struct):
    processing: int = 0
    succeeded: int = 0
    errored: int = 0
    canceled: int = 0
    expired: int = 0


class _Batch(msgspec.Struct):
    id: str
    processing_status: str
    created_at: datetime
    request_counts: _Counts
    cancel_initiated_at: str | None = None

    def described(self) -> BatchStatus:
        counts, cancelled = self.request_counts, bool(self.cancel_initiated_at)
        ending: Ending = "cancelled" if cancelled else "expired" if counts.expired else "completed"
        return BatchStatus(
            id=self.id,
            created_at=self.created_at.timestamp(),
            requests=sum(msgspec.structs.astuple(counts)),
            done=counts.succeeded + counts.errored,
            answered=counts.succeeded,
            ending=ending if self.processing_status == "ended" else None,
            cancelled=cancelled,
        )


class _Page(msgspec.Struct):
    data: list[_Batch]
    has_more: bool = False


class _Outcome(msgspec.Struct):
    type: str
    message: msgspec.Raw = msgspec.Raw(b"null")
    error: msgspec.Raw = msgspec.Raw(b"null")


class _Line(msgspec.Struct):
    custom_id: str
    result: _Outcome


class AnthropicBatches(BatchService, AnthropicClient):
    most_requests, most_bytes = 100_000, 240_000_000
    framing = b'{"requests":[', b",", b"]}"

    def line(self, custom_id: str, request: Request, *, renames: bool) -> bytes:
        body = request_body(str(self.engine.model), request)
        if self.engine.prompt_cache:
            self._prefixes.mark(body)
        return msgspec.json.encode({"custom_id": custom_id, "params": body})

    async def create(self, name: str, mode: str, file: IO[bytes], file_id: str | None) -> BatchStatus:
        return (await self.call("POST", self._url(), _Batch, body=file_body(file, "application/json"))).described()

    async def page(self, after: str | None, size: int) -> tuple[list[BatchStatus], bool]:
        query = {"limit": str(size)} | ({"after_id": after} if after else {})
        found = await self.patiently(partial(self.call, "GET", self._url(), _Page, query))
        return [batch.described() for batch in found.data], found.has_more

    async def status(self, batch_id: str) -> BatchStatus:
        return (await self.patiently(partial(self.call, "GET", self._url(batch_id), _Batch))).described()

    async def cancel(self, batch_id: str) -> None:
        await self.patiently(partial(self.call, "POST", self._url(batch_id, "cancel"), _Batch))

    async def results(self, status: BatchStatus, mode: str) -> AsyncGenerator[tuple[str, Result], None]:
        """The batch's own ``results_url`` isn't followed, since that could carry the key past a gateway."""
        with unless_missing():
            async with contextlib.aclosing(self.lines(self._url(status.id, "results"), _Line)) as lines:
                async for line in lines:
                    data = {"succeeded": line.result.message, "errored": line.result.error}.get(line.result.type)
                    yield line.custom_id, self.judged(partial(read_message, bytes(data), {}, None)) if data else None

    async def delete(self, name: str, status: BatchStatus | None, file_id: str | None) -> None:
        if status:
            with unless_missing():
                await self.patiently(partial(self.call, "DELETE", self._url(status.id), dict[str, Any]))

    def _url(self, *path: str) -> str:
        return "/".join([f"{self.root}/v1/messages/batches", *(quote(name, safe="") for name in path)])
