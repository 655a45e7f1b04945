"""Any running server that speaks OpenAI's protocol."""

from __future__ import annotations

import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote, urlsplit

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.protocols import ollama
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.protocols.openai import OPENAI_SAMPLING, OpenAIClient
from airflow_llm_provider.types import Answer, Endpoint, EngineInfo, Request

log = logging.getLogger(__name__)

T = TypeVar("T")

# What to send in place of an option that a server refuses by name. OpenAI's reasoning models need the first, and
# Mistral the second. Without the third, vectors come as numbers.
_OTHER_NAMES = {"max_tokens": "max_completion_tokens", "seed": "random_seed", "encoding_format": None}
_UNKNOWN_OPTION = re.compile(r"unsupported|n.t support|not (supp|permit|allow)|unknown|unrecogni|extra|instead", re.I)
# OpenAI takes no more stop strings than this. The text is cut at the others afterwards.
_MOST_STOPS = 4
_BEGINS_AS_JSON = re.compile(r'\s*([-{["`<\d]|true|false|null|$)')


@dataclass(kw_only=True)
class OpenAICompatible(Engine):
    """An existing endpoint with OpenAI's routes. It needs ``runtime=Remote(...)``.

    What the server honours is unknown, so only OpenAI's own options are accepted. Others go in ``extra_body``.
    """

    kind = "openai"
    modes = frozenset({"chat", "completion", "embedding", "transcription"})
    sampling = OPENAI_SAMPLING | {"dimensions", "language"}
    features = frozenset({"response_schema", "image_columns"})
    accelerators = frozenset()
    has_default_temperature = True

    def client(self, endpoint: Endpoint) -> OpenAICompatibleClient:
        return OpenAICompatibleClient(self, endpoint)


class OpenAICompatibleClient(OpenAIClient):
    """Learns from the server's refusals which names it has for a few options. Ollama is asked on its own routes."""

    # OpenAI's reasoning models take no less.
    probe_tokens = 16

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self._renamed: set[str] = set()
        self._warned = self._lists_models = self._is_ollama = False

    def authorize(self, key: str) -> None:
        super().authorize(key)
        if self.query and not self.endpoint.renew_key:  # With an api-version, Azure has its own header for a key.
            self.http.set_header("api-key", key)

    def api_url(self, url: str) -> str:
        """With an api-version, the URL is Azure's: a resource, whose deployment ``model`` names, or a whole path."""
        if not self.query:
            return super().api_url(url)
        if urlsplit(url).path not in ("", "/openai"):
            return url
        return f"{url.removesuffix('/openai')}/openai/deployments/{quote(str(self.engine.model), safe='')}"

    async def healthy(self) -> bool:
        """Ask for the list of models, which is free. LiteLLM answers ``/health`` by making a call to every model."""
        status = await self.http.status(f"{self.api}/models")
        self._lists_models = status == 200
        return status not in (502, 503, 504)

    async def info(self) -> EngineInfo:
        self._is_ollama = self._lists_models and await self.http.get(f"{self.root}/") == ollama.GREETING
        return EngineInfo()

    async def probe(self, probes: Sequence[Request] = ()) -> Answer | None:
        answer = await super().probe(probes)
        wanted = probes[0].sampling.get("response_format", {}).get("type", "text") if probes else "text"
        if wanted != "text" and answer and not _BEGINS_AS_JSON.match(answer.text or "") and not self._warned:
            self._warned = True
            log.warning(
                "%s seems to ignore response_format, as Anthropic's compatible route does: it answered a probe in "
                "prose. The model then never sees the schema, so describe the JSON in the prompt. An answer that "
                "breaks response_schema is still an error.",
                self.root,
            )
        return answer

    async def send(self, request: Request) -> Answer:
        if self._is_ollama:
            return await ollama.complete(self, self.body(request))
        url, body = self.routes[request.mode], self.body(request)
        if has_too_many := len(stops := request.sampling.get("stop", ())) > _MOST_STOPS:
            body["stop"] = stops[:_MOST_STOPS]
        answer = await self._in_its_names(lambda body: self.complete(url, body), body, self._renamed)
        return cut_at_stop(answer, request) if has_too_many else answer

    async def embedding(self, requests: Sequence[Request]) -> list[Answer]:
        if self._is_ollama:
            return await ollama.embed(self, self.body(requests[0]) | {"input": [one.prompt for one in requests]})
        return await self._in_its_names(lambda body: self.embed(body, requests), self.body(requests[0]), self._renamed)

    async def _in_its_names(
        self, ask: Callable[[dict[str, Any]], Awaitable[T]], body: dict[str, Any], renamed: set[str]
    ) -> T:
        """Ask, and again under another name if an option is refused. A name is kept only once it has worked."""
        sent = _with_other_names(body, renamed) if renamed else body
        try:
            result = await ask(sent)
        except RowFailed as failure:
            said = failure.error.message
            refused = {name for name in _OTHER_NAMES.keys() & sent.keys() if re.search(rf"\b{name}\b", said)}
            if not (refused and failure.error.kind == "rejected" and _UNKNOWN_OPTION.search(said)):
                raise
            return await self._in_its_names(ask, body, renamed | refused)
        if renamed is not self._renamed:
            self._renamed = self._renamed | renamed
        return result


def _with_other_names(body: dict[str, Any], renamed: set[str]) -> dict[str, Any]:
    """Rename some options. One that ``extra_body`` gives under the other name already is left as it is."""
    others = {other: body[name] for name in renamed & body.keys() if (other := _OTHER_NAMES[name])}
    return others | {name: value for name, value in body.items() if name not in renamed}
