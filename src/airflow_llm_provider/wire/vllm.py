"""vLLM: OpenAI's routes, with gauges, a tokenizer, adapters and log-likelihoods."""

from __future__ import annotations

from typing import Any

import msgspec

from airflow_llm_provider.errors import EngineRefused, RowFailed
from airflow_llm_provider.types import About, Answer, Load, Request
from airflow_llm_provider.wire.gauged import Gauges
from airflow_llm_provider.wire.http import decode
from airflow_llm_provider.wire.openai import OpenAIClient
from airflow_llm_provider.wire.openai_replies import Reply

_GAUGES = Gauges(
    running="vllm:num_requests_running",
    waiting="vllm:num_requests_waiting",
    cache_usage="vllm:kv_cache_usage_perc",
    tokens=("vllm:generation_tokens_total", "vllm:prompt_tokens_total"),
)
_TEMPLATE_OPTIONS = ("chat_template_kwargs", "tools")
# vLLM writes this in place of minus infinity.
_IMPOSSIBLE = -9999.0


class _Model(msgspec.Struct):
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Version(msgspec.Struct):
    version: str


class _Count(msgspec.Struct):
    count: int


class VLLMClient(OpenAIClient):
    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        body["model"] = body.pop("adapter", body["model"])
        return body

    async def send(self, request: Request) -> Answer:
        try:
            return await (self._score(request) if request.mode == "loglikelihood" else super().send(request))
        except EngineRefused as refusal:
            if "adapter" in request.sampling:  # One row's unknown adapter says nothing of the other rows.
                raise RowFailed("rejected", str(refusal)) from refusal
            raise

    async def about(self) -> About:
        version = await self.get_json(f"{self.root}/version", _Version)
        models = await self.get_json(f"{self.api}/models", _Models)
        return About(
            version=version.version if version else None,
            context_length=models.data[0].max_model_len if models and models.data else None,
        )

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.get(f"{self.root}/metrics"))

    async def count_tokens(self, request: Request) -> int:
        if isinstance(request.prompt, str):
            body: dict[str, Any] = {"prompt": request.prompt + (request.continuation or "")}
        else:
            in_template = {key: value for key, value in request.sampling.items() if key in _TEMPLATE_OPTIONS}
            body = {"messages": request.prompt, **in_template}
        data, _ = await self.post(f"{self.root}/tokenize", {"model": self.model, **body})
        return decode(data, _Count).count

    async def _score(self, request: Request) -> Answer:
        """The continuation's tokens are those of the whole text that lie past the context's own length."""
        text = f"{request.prompt}{request.continuation}"
        # A space at the context's end is tokenised with the word that follows it.
        context = await self.count_tokens(Request("completion", str(request.prompt).rstrip(), {}))
        body = self.body(request) | {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0, "temperature": 0}
        reply = decode((await self.post(self.routes["completion"], body))[0], Reply).answer()
        scores = [token.logprob for token in (reply.logprobs or [])[context : reply.prompt_tokens]]
        finite = [score for score in scores if score is not None and score > _IMPOSSIBLE]
        if not scores or len(finite) < len(scores):
            raise RowFailed(
                "invalid_output", f"The engine gave no finite log-probability for {request.continuation!r}."
            )
        return Answer(loglikelihoods=[sum(finite)], prompt_tokens=context, completion_tokens=len(finite))
