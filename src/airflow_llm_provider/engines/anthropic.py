"""Anthropic's models, on its own Messages API."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.protocols.anthropic.bodies import options, request_body
from airflow_llm_provider.protocols.anthropic.prefixes import SharedPrefixes
from airflow_llm_provider.protocols.anthropic.replies import read_message
from airflow_llm_provider.protocols.http import HttpClient
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, Endpoint, Request

# Gateways know this version too. A Connection's headers may name another.
_VERSION = "2023-06-01"


@dataclass(kw_only=True)
class Anthropic(Engine):
    """A Claude model, or any server with Anthropic's ``/v1/messages``. It needs ``runtime=Remote(...)``.

    :param prompt_cache: Whether to mark the beginning that rows share for Anthropic's prompt cache.
    """

    kind = "anthropic"
    modes = frozenset({"chat"})
    sampling = Engine.sampling | {"top_k", "tools", "tool_choice", "response_format", "reasoning_effort", "extra_body"}
    features = frozenset({"response_schema", "image_columns"})
    accelerators = frozenset()
    has_default_temperature = True
    remote_options = frozenset({"prompt_cache"})

    prompt_cache: bool = True

    def client(self, endpoint: Endpoint) -> AnthropicClient:
        return AnthropicClient(self, endpoint)

    def check_sampling(self, mode: str, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        try:
            body = options(sampling)
        except RowFailed as failure:
            raise InvalidJob(str(failure)) from None
        if body.get("thinking", {"type": "disabled"}) != {"type": "disabled"} and body.get("temperature", 1) != 1:
            raise InvalidJob('Claude takes no temperature while it thinks. Set sampling={"temperature": "default"}.')


class AnthropicClient(HttpClient):
    """The endpoint's URL may be the server's root, its ``/v1``, or the route itself."""

    engine: Anthropic
    health_path = "/v1/models"
    probe_tokens = 16

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self.root = re.sub("/v1(/messages)?$", "", self.root)
        self._prefixes = SharedPrefixes()
        if "anthropic-version" not in map(str.lower, endpoint.headers):
            self.http.set_header("anthropic-version", _VERSION)

    def authorize(self, key: str) -> None:
        if self.endpoint.renew_key:
            super().authorize(key)
        else:
            self.http.set_header("x-api-key", key)

    def default_probes(self) -> list[Request]:
        return [Request.probe("chat", {"max_tokens": self.probe_tokens})]

    async def send(self, request: Request) -> Answer:
        body = request_body(str(self.engine.model), request)
        if self.engine.prompt_cache:
            self._prefixes.mark(body)
        data, headers = await self.post(f"{self.root}/v1/messages", body)
        if isinstance(outcome := read_message(data, headers, body), ErrorReply):
            raise self.failure(outcome)
        return outcome
