"""HTTP connections to one server. aiohttp is slow to import, so only a client that is being made imports this."""

import asyncio
import functools
import json
from collections.abc import Mapping
from typing import Any

import aiohttp
from aiohttp.http import HttpProcessingError
from yarl import URL

from airflow_llm_provider.errors import EngineRefused, RowFailed
from airflow_llm_provider.protocols.client import MAX_REPLY_BYTES, reply_too_large

_QUICK = aiohttp.ClientTimeout(total=10)
_PATIENT = aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=600)
# Only a few replies at a time are read beyond this size. The others wait, and TCP holds their server back.
_SMALL_REPLY_BYTES = 2 * 2**20
_LARGE_REPLIES = 4


class Connections:
    """A pool of keep-alive connections. It follows no redirects, since those could carry the API key elsewhere.

    :param query: What to add to every URL, without its question mark.
    :param proxy: The URL of an HTTP proxy, with its user and password if it has them.
    """

    #: What aiohttp raises when a server gives no complete reply.
    errors = (aiohttp.ClientError, HttpProcessingError, TimeoutError)

    def __init__(self, headers: Mapping[str, str], query: str = "", proxy: str | None = None) -> None:
        self._options: dict[str, Any] = {"allow_redirects": False}
        if proxy:  # aiohttp would show a session's own headers, and so the key, to the proxy.
            self._options |= {"proxy": URL(proxy), "headers": {}}
        # uvicorn closes idle connections after 5 s, so we let go of them first.
        self._pooled = _session(keepalive_timeout=4)
        self._fresh = _session(force_close=True)
        self._parsed = functools.lru_cache(16)(lambda url: URL(f"{url}?{query}" if query else url))
        self._large_replies = asyncio.Semaphore(_LARGE_REPLIES)
        for name, value in headers.items():
            self.set_header(name, value)

    def set_header(self, name: str, value: str) -> None:
        if "proxy" in self._options:
            others = {key: old for key, old in self._options["headers"].items() if key.lower() != name.lower()}
            self._options["headers"] = others | {name: value}
        else:
            self._pooled.headers[name] = self._fresh.headers[name] = value

    async def close(self) -> None:
        await self._pooled.close()
        await self._fresh.close()

    async def post(self, url: str, data: bytes) -> aiohttp.ClientResponse:
        try:
            return await self._pooled.post(self._parsed(url), data=data, **self._options)
        except (aiohttp.ServerDisconnectedError, aiohttp.ClientOSError, aiohttp.ClientConnectionResetError):
            # A server may close an idle connection just as it is reused. The pool's next could be as stale.
            return await self._fresh.post(self._parsed(url), data=data, **self._options)

    async def post_form(self, url: str, fields: Mapping[str, Any]) -> aiohttp.ClientResponse:
        """Send a multipart form. A file's value is its name and its content, and a list repeats its field."""
        form = aiohttp.FormData()
        for name, value in fields.items():
            if isinstance(value, tuple):
                form.add_field(name, value[1], filename=value[0])
                continue
            for item in value if isinstance(value, list) else [value]:
                form.add_field(name, item if isinstance(item, str) else json.dumps(item))
        body = form()
        own = {name: value for name, value in self._options.get("headers", {}).items() if name != "Content-Type"}
        options: dict[str, Any] = self._options | {"headers": own | {"Content-Type": body.content_type}}
        return await self._fresh.post(self._parsed(url), data=body, **options)

    async def send_once(
        self, method: str, url: str, query: Mapping[str, str], body: aiohttp.Payload | None = None
    ) -> aiohttp.ClientResponse:
        """Make a request that is never repeated, and that may take any time as long as its reply keeps coming."""
        own = {name: value for name, value in self._options.get("headers", {}).items() if name != "Content-Type"}
        kind = {"Content-Type": body.content_type if body else "application/json"}
        options: dict[str, Any] = self._options | {"headers": own | kind, "timeout": _PATIENT}
        return await self._fresh.request(method, self._parsed(url).update_query(query), data=body, **options)

    async def read(self, reply: aiohttp.ClientResponse) -> bytes:
        """Read a reply's body in bounded memory, or raise ``RowFailed``. The body of an error is cut short instead."""
        content = reply.content
        first = content.read_nowait() if content.is_eof() else await content.readany()
        if content.at_eof():
            return first
        body = bytearray(first)
        if not await _read_up_to(_SMALL_REPLY_BYTES, content, body) and reply.status == 200:
            async with self._large_replies:
                if not await _read_up_to(MAX_REPLY_BYTES, content, body):
                    body.clear()  # The exception's traceback would keep it.
                    raise reply_too_large()
        return bytes(body)

    async def get(self, url: str) -> bytes | None:
        """Return the body of a page, or None if the server doesn't give it."""
        try:
            async with self._pooled.get(self._parsed(url), timeout=_QUICK, **self._options) as reply:
                return await self.read(reply) if reply.status == 200 else None
        except (*self.errors, RowFailed):
            return None

    async def status(self, url: str) -> int:
        """Return a page's status. A server that is too busy to reply counts as 429, and one that is down as 503."""
        try:
            async with self._pooled.get(self._parsed(url), timeout=_QUICK, **self._options) as reply:
                return reply.status
        except TimeoutError:
            return 429
        except aiohttp.ClientHttpProxyError as error:
            if error.status >= 500:
                return 503
            raise EngineRefused(
                f"The proxy refused to connect to {url} (HTTP {error.status}: {error.message}). "
                "Check its login and password, and that it allows this host and port."
            ) from None
        except (aiohttp.ClientSSLError, aiohttp.NonHttpUrlClientError, ValueError) as error:
            raise EngineRefused(
                f"{url} can't be used: {error}. Check http or https, and for a private authority SSL_CERT_FILE."
            ) from error
        except self.errors:
            return 503


async def _read_up_to(size: int, content: aiohttp.StreamReader, body: bytearray) -> bool:
    """Add to ``body`` until it is larger than ``size``. Return True if the reply ended before that."""
    while len(body) <= size:
        if not (piece := await content.readany()):
            return True
        body += piece
    return False


def _session(**pooling: Any) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, happy_eyeballs_delay=None, **pooling),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=60),
        cookie_jar=aiohttp.DummyCookieJar(),
    )
