"""SGLang: OpenAI's routes, with gauges."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from airflow_llm_provider.errors import Overloaded
from airflow_llm_provider.types import About, Load, Request
from airflow_llm_provider.wire.gauged import Gauges
from airflow_llm_provider.wire.openai import OpenAIClient

_GAUGES = Gauges(
    running="sglang:num_running_reqs",
    waiting="sglang:num_queue_reqs",
    cache_usage="sglang:token_usage",
    # Only the first rises before a request ends, and older releases lack it.
    tokens=("sglang:realtime_tokens_total", "sglang:generation_tokens_total"),
)


class _Server(msgspec.Struct):
    version: str | None = None
    max_req_input_len: int | None = None


class SGLangClient(OpenAIClient):
    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        return body | {"top_k": -1} if body.get("top_k") == 0 else body

    async def about(self) -> About:
        server = await self.get_json(f"{self.root}/server_info", _Server) or _Server()
        return About(version=server.version, context_length=server.max_req_input_len)

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.get(f"{self.root}/metrics"))

    def failure(self, status: int, message: str, headers: Mapping[str, str]) -> Exception:
        if status == 503 and "queue is full" in message:
            return Overloaded(message)
        return super().failure(status, message, headers)
