"""The base class of the clients that send JSON over HTTP."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Callable, Mapping
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from airflow_llm_provider.errors import NoAnswer, RowFailed
from airflow_llm_provider.protocols.client import MAX_REPLY_BYTES, Client, Served, reply_too_large
from airflow_llm_provider.protocols.decoding import decode, json_or_text
from airflow_llm_provider.protocols.openai_replies import read_completion
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, Endpoint

if TYPE_CHECKING:
    from aiohttp import ClientResponse, StreamReader

T = TypeVar("T")


class Form(dict[str, Any]):
    """A body that is sent as a multipart form. A file's value is its name and its content."""


class HttpClient(Client):
    """Sends JSON to one replica."""

    health_path = "/health"

    def __init__(self, engine: Served, endpoint: Endpoint) -> None:
        from airflow_llm_provider.protocols.connections import Connections

        super().__init__(engine, endpoint)
        url, _, self.query = endpoint.url.partition("?")
        self.root = (url if "://" in url else f"http://{url}").rstrip("/")
        self.http = Connections({"Content-Type": "application/json", **endpoint.headers}, self.query, endpoint.proxy)
        self._key, self._renewing = endpoint.api_key, asyncio.Lock()
        if endpoint.api_key:
            self.authorize(endpoint.api_key)

    def authorize(self, key: str) -> None:
        """Send this key with every request from now on."""
        self.http.set_header("Authorization", f"Bearer {key}")

    async def close(self) -> None:
        await self.http.close()

    async def healthy(self) -> bool:
        return await self.http.status(self.root + self.health_path) not in (500, 502, 503, 504)

    async def post(self, url: str, body: object) -> tuple[bytes, Mapping[str, str]]:
        """Return the body and headers of a successful reply."""
        try:
            reply = await self._open(url, body)
            try:
                return await self.http.read(reply), reply.headers
            finally:
                reply.release()
        except self.http.errors as error:
            raise self._unreachable(error) from error

    async def post_for(self, url: str, body: object, shape: type[T]) -> tuple[T, Mapping[str, str]]:
        """Return a reply as a typed value, and its headers. A reply of another shape is read as an error."""
        data, headers = await self.post(url, body)
        try:
            return decode(data, shape), headers
        except NoAnswer:
            raise self.failure(ErrorReply.parse(200, json_or_text(data), headers, body)) from None

    async def complete(self, url: str, body: object) -> Answer:
        """Ask a route that replies as OpenAI's chat and completion routes do, with an answer or with an error."""
        data, headers = await self.post(url, body)
        if isinstance(outcome := read_completion(data, headers, body), ErrorReply):
            raise self.failure(outcome)
        return outcome

    async def events(self, url: str, body: object) -> AsyncGenerator[bytes, None]:
        """Yield the data of each server-sent event."""
        size = 0
        try:
            async with await self._open(url, body) as reply:
                if reply.content_type == "application/json":  # An error may come in place of the stream.
                    said = json_or_text(await self.http.read(reply))
                    raise self.failure(ErrorReply.parse(200, said, reply.headers, body))
                while line := await self._line(reply.content):
                    if (size := size + len(line)) > MAX_REPLY_BYTES:
                        raise reply_too_large()
                    if line.startswith(b"data:"):
                        self.chunks += 1
                        yield line[5:].strip()
        except self.http.errors as error:
            raise self._unreachable(error) from error

    async def get_json(self, url: str, shape: type[T]) -> T | None:
        try:
            return decode(await self.http.get(url) or b"", shape)
        except NoAnswer:
            return None

    def failure(self, reply: ErrorReply) -> Exception:
        """Look an error up in the table of verdicts. An engine overrides this only to translate or explain it."""
        return reply.verdict(self.root, self.engine.model)

    async def _open(self, url: str, body: object, *, renewed: bool = False) -> ClientResponse:
        if self.endpoint.renew_key and not self._key:
            await self._renew(self.endpoint.renew_key, None)
        key = self._key
        if type(body) is Form:
            reply = await self.http.post_form(url, body)
        else:
            reply = await self.http.post(url, msgspec.json.encode(body))
        if reply.status == 200:
            return reply
        async with reply:
            data = await self.http.read(reply)
        if reply.status == 401 and self.endpoint.renew_key and not renewed:
            await self._renew(self.endpoint.renew_key, key)
            return await self._open(url, body, renewed=True)
        raise self.failure(ErrorReply.parse(reply.status, json_or_text(data), reply.headers, body))

    async def _renew(self, new_key: Callable[[], str], stale: str | None) -> None:
        """All the requests that one token has failed share one new token."""
        async with self._renewing:
            if self._key == stale:
                self._key = await off_loop(new_key)
                self.hide(self._key)
                self.authorize(self._key)

    async def _line(self, stream: StreamReader) -> bytes:
        try:
            return await stream.readline()
        except ValueError as error:  # Older releases of aiohttp raise this for an endless line.
            raise self._unreachable(error) from error

    def _unreachable(self, error: Exception) -> RowFailed:
        # A ClientResponseError's repr holds the request's headers.
        return RowFailed("unavailable", f"{self.root} gave no reply: {str(error) or type(error).__name__}")
