"""Calls to the API server, and a forwarded port through it."""

import asyncio
import contextlib
import json
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.far.site import Unreachable
from airflow_llm_provider.runtimes.far.tls import Reader, Writer
from airflow_llm_provider.runtimes.kubernetes.credentials import Credentials, sign_in
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Login

_TIMEOUT = aiohttp.ClientTimeout(total=20, connect=5)
_FRAME = 1 << 16


class Refused(EngineError):
    """The API server said no."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Api:
    def __init__(self, login: Login | None) -> None:
        self._login = login
        self._credentials: Credentials | None = None
        self._session: aiohttp.ClientSession | None = None
        self._accepted = False
        self._signing_in = asyncio.Lock()

    async def credentials(self, stale: Credentials | None = None) -> Credentials:
        """Sign in, the first time and whenever the credentials have been found stale."""
        async with self._signing_in:
            if self._credentials is None or self._credentials is stale:
                try:
                    self._credentials = await off_loop(sign_in, self._login)
                except InvalidJob as error:  # One that has worked may be unreadable while it is rewritten.
                    raise (Unreachable(str(error)) if self._credentials else error) from None
            return self._credentials

    async def call(self, method: str, path: str, body: object = None, **query: str) -> Any:
        """Return the reply's JSON, or its text where it is none."""

        async def send(session: aiohttp.ClientSession, server: str, options: dict[str, Any]) -> Any:
            async with session.request(method, server + path, json=body, params=query, **options) as reply:
                text = await reply.text(errors="replace")
                value = json.loads(text) if reply.content_type == "application/json" else text
                if not reply.ok:
                    raise Refused(reply.status, str(value.get("message") if isinstance(value, dict) else text[:300]))
                self._accepted = True
                return value

        return await self._signed(send)

    @contextlib.asynccontextmanager
    async def port_forward(self, path: str, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
        async def connect(session: aiohttp.ClientSession, server: str, options: dict[str, Any]) -> Any:
            url = f"{server}{path}/portforward?ports={port}"
            try:
                return await session.ws_connect(url, protocols=["v4.channel.k8s.io"], max_msg_size=0, **options)
            except aiohttp.WSServerHandshakeError as error:
                raise Refused(error.status, f"status {error.status}") from None

        socket = await self._signed(connect)
        reader, writer = asyncio.StreamReader(), _Queued()
        pumps = [asyncio.create_task(work) for work in (_receive(socket, reader), writer.send(socket))]
        try:
            yield reader, writer
        finally:
            for pump in pumps:
                pump.cancel()
            await asyncio.gather(*pumps, return_exceptions=True)
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(socket.close(), 0.1)

    async def close(self) -> None:
        if self._session:
            await self._session.close()

    async def _signed(self, send: Callable[..., Any]) -> Any:
        """Send a request. EKS's and GKE's tokens last minutes, so a refused one is renewed and tried once more."""
        self._session = self._session or aiohttp.ClientSession(timeout=_TIMEOUT)
        credentials = await self.credentials()
        try:
            try:
                return await send(self._session, credentials.server, credentials.options)
            except Refused as refusal:
                if refusal.status != 401:
                    raise
            credentials = await self.credentials(stale=credentials)
            return await send(self._session, credentials.server, credentials.options)
        except Refused as refusal:
            # Credentials that have worked may be refused while the cluster's authenticator is down.
            if refusal.status < 500 and refusal.status != 429 and not (refusal.status == 401 and self._accepted):
                raise
            trouble = str(refusal)
        except (aiohttp.ClientError, TimeoutError) as error:
            trouble = str(error) or "it timed out"
        raise Unreachable(f"The API server at {credentials.server} doesn't answer: {trouble.rstrip('.')}.")


class _Queued:
    def __init__(self) -> None:
        self._queue = asyncio.Queue[bytes]()

    def write(self, data: bytes) -> None:
        self._queue.put_nowait(data)

    async def send(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        while data := await self._queue.get():
            for start in range(0, len(data), _FRAME):
                await socket.send_bytes(b"\0" + data[start : start + _FRAME])


async def _receive(socket: aiohttp.ClientWebSocketResponse, reader: asyncio.StreamReader) -> None:
    """A message's first byte is its channel, 0 for data and 1 for an error. A channel begins with the port."""
    begun = set()
    try:
        async for message in socket:
            if message.type != aiohttp.WSMsgType.BINARY or not message.data:
                continue
            channel = message.data[0]
            data = message.data[1 if channel in begun else 3 :]
            begun.add(channel)
            if channel == 0:
                reader.feed_data(data)
            elif data:
                reader.set_exception(ConnectionError(data.decode(errors="replace")))
                return
    finally:
        reader.feed_eof()
