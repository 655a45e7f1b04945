"""FastDeploy 2.x: OpenAI's routes, with gauges on a port of their own."""

from __future__ import annotations

from typing import Any
from urllib.parse import urlsplit

import aiohttp

from airflow_llm_provider.engines import Engine, FastDeploy
from airflow_llm_provider.runtimes import Remote
from airflow_llm_provider.types import Answer, Endpoint, Load, Request
from airflow_llm_provider.wire.gauged import Gauges
from airflow_llm_provider.wire.openai import OpenAIClient
from airflow_llm_provider.wire.supplied import cut_at_stop

_GAUGES = Gauges(
    running="fastdeploy:num_requests_running",
    waiting="fastdeploy:num_requests_waiting",
    cache_usage="fastdeploy:gpu_cache_usage_perc",
    tokens=("fastdeploy:generation_tokens_total",),
)


class MetricsPage:
    """Where either version has its metrics: at ``metrics_url``, or on the port after its own if we started it."""

    def __init__(self, engine: FastDeploy, endpoint: Endpoint) -> None:
        self._url = engine.metrics_url
        if self._url is None and not isinstance(engine.runtime, Remote):
            address = urlsplit(endpoint.url)
            self._url = f"http://{address.hostname}:{(address.port or 0) + 1}/metrics"
        self._session = aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=10), raise_for_status=True)

    async def read(self) -> bytes:
        """Empty where it can't be read."""
        if self._url is None:
            return b""
        try:
            async with self._session.get(self._url) as reply:
                return await reply.read()
        except (aiohttp.ClientError, TimeoutError):
            return b""

    async def close(self) -> None:
        await self._session.close()


class FastDeploy2Client(OpenAIClient):
    engine: FastDeploy

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self._metrics = MetricsPage(self.engine, endpoint)

    async def close(self) -> None:
        await self._metrics.close()
        await super().close()

    async def healthy(self) -> bool:
        # It says 404 or 304 when it is broken.
        try:
            async with self._session.get(f"{self.root}/health", timeout=aiohttp.ClientTimeout(total=10)) as reply:
                return reply.status not in (304, 404) and reply.status < 500
        except TimeoutError:
            return True
        except aiohttp.ClientError:
            return False

    async def load(self) -> Load | None:
        return _GAUGES.read(await self._metrics.read())

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        # Some releases turn a temperature of 0 into 1, and sample. A nucleus of 0 is greedy in all of them.
        return body | {"top_p": 0} if body.get("temperature") == 0 else body

    async def send(self, request: Request) -> Answer:
        # It matches stop strings as tokens, and leaves them in the text.
        return cut_at_stop(await super().send(request), request)
