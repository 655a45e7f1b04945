"""llama.cpp's server: OpenAI's routes, with gauges and a tokenizer."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import msgspec

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import EngineRefused, RowFailed
from airflow_llm_provider.types import About, Endpoint, Load, Request
from airflow_llm_provider.wire.gauged import Gauges
from airflow_llm_provider.wire.http import decode
from airflow_llm_provider.wire.openai import OpenAIClient

_GAUGES = Gauges(
    running="llamacpp:requests_processing", waiting="llamacpp:requests_deferred", tokens=("llamacpp:n_decode_total",)
)


class _Slot(msgspec.Struct):
    n_ctx: int | None = None


class _Properties(msgspec.Struct):
    build_info: str | None = None
    default_generation_settings: _Slot = msgspec.field(default_factory=_Slot)


class _Prompt(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]


class LlamaCppClient(OpenAIClient):
    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        # Each open connection holds one of its few threads. Reading the gauges would keep the idle ones open in turn,
        # and requests on any further connection would wait for ever.
        self.set_header("Connection", "close")

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        if request.mode == "completion" and (wanted := body.pop("response_format", None)):
            body["json_schema"] = wanted.get("json_schema", {}).get("schema", {"type": "object"})
        if body.get("logprobs") is not False and "logprobs" in body:
            # It sends none at all unless at least one alternative is asked for.
            key = "top_logprobs" if request.mode == "chat" else "logprobs"
            body[key] = body.get(key) or 1
        # Unless told otherwise, it samples from the likeliest tokens only.
        return body if request.mode == "embedding" else {"top_k": 0, "top_p": 1, "min_p": 0, **body}

    async def about(self) -> About:
        found = await self.get_json(f"{self.root}/props", _Properties) or _Properties()
        return About(version=found.build_info, context_length=found.default_generation_settings.n_ctx)

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.get(f"{self.root}/metrics"))

    async def count_tokens(self, request: Request) -> int:
        text = request.prompt
        if not isinstance(text, str):
            text = decode((await self.post(f"{self.root}/apply-template", self.body(request)))[0], _Prompt).prompt
        data, _ = await self.post(f"{self.root}/tokenize", {"content": text, "add_special": True})
        return len(decode(data, _Tokens).tokens)

    def failure(self, status: int, message: str, headers: Mapping[str, str]) -> Exception:
        if status == 501:
            return EngineRefused(f"{self.root} doesn't serve this mode ({message}). See LlamaCpp(embeddings=...).")
        if "is too large to process" in message:
            return RowFailed("too_long", message)
        return super().failure(status, message, headers)
