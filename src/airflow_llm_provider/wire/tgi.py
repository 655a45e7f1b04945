"""TGI: its own ``/generate`` for completions, and OpenAI's route for chat, which applies the template."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.errors import EngineRefused, RowFailed
from airflow_llm_provider.types import About, Answer, Endpoint, Load, Request, TokenLogprob
from airflow_llm_provider.wire.gauged import Gauges
from airflow_llm_provider.wire.http import HttpClient, decode
from airflow_llm_provider.wire.openai_replies import Reply
from airflow_llm_provider.wire.supplied import cut_at_stop

log = logging.getLogger(__name__)

_GAUGES = Gauges(running="tgi_batch_current_size", waiting="tgi_queue_size", tokens=("tgi_batch_inference_success",))


class _Info(msgspec.Struct):
    version: str | None = None
    max_concurrent_requests: int | None = None
    max_total_tokens: int | None = None
    max_stop_sequences: int = 4
    #: One limit, as 3.x and 2.x spell it.
    max_input_tokens: int | None = None
    max_input_length: int | None = None


class _Token(msgspec.Struct):
    text: str
    logprob: float | None = None


class _Details(msgspec.Struct):
    finish_reason: Literal["length", "eos_token", "stop_sequence"]
    generated_tokens: int
    tokens: list[_Token] = []
    top_tokens: list[list[_Token]] = []

    def logprobs(self) -> list[TokenLogprob]:
        tops = self.top_tokens or [[]] * len(self.tokens)
        return [
            TokenLogprob(token.text, token.logprob, [TokenLogprob(other.text, other.logprob) for other in top])
            for token, top in zip(self.tokens, tops, strict=False)
        ]


class _Generation(msgspec.Struct):
    generated_text: str
    details: _Details


class TGIClient(HttpClient):
    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self.root = self.root.removesuffix("/v1")
        self._info = _Info()

    async def about(self) -> About:
        info = self._info = await self.get_json(f"{self.root}/info", _Info) or _Info()
        if longest := info.max_input_tokens or info.max_input_length:
            log.info("TGI takes prompts of up to %d tokens, and %s with the answer.", longest, info.max_total_tokens)
        return About(
            version=info.version, context_length=info.max_total_tokens, max_requests=info.max_concurrent_requests
        )

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.get(f"{self.root}/metrics"))

    async def send(self, request: Request) -> Answer:
        options = self._options(request.sampling)
        answer = await (self._chat if request.mode == "chat" else self._generate)(request, options)
        # It leaves the stop string in the text, and takes only a few of them.
        return cut_at_stop(answer, request)

    def failure(self, status: int, message: str, headers: Mapping[str, str]) -> Exception:
        if status == 424:
            return RowFailed("unavailable", f"A shard of TGI failed: {message}")
        if "template not found" in message:
            return EngineRefused(f'{self.engine.model} has no chat template ({message}). Use mode="completion".')
        return super().failure(status, message, headers)

    def _options(self, sampling: Mapping[str, Any]) -> dict[str, Any]:
        """Under OpenAI's names, with the values that TGI takes."""
        options = {name: value for name, value in sampling.items() if name != "extra_body"}
        # Either of these turns sampling on, even at temperature 0. It refuses the values that mean "no limit".
        greedy = options.get("temperature") == 0
        if greedy or options.get("top_p", 0) >= 1:
            options.pop("top_p", None)
        if greedy or options.get("top_k", 1) < 1:
            options.pop("top_k", None)
        if "stop" in options:
            options["stop"] = options["stop"][: self._info.max_stop_sequences]
        if "response_format" in options:
            options["response_format"] = {"type": "json", "value": options["response_format"]["json_schema"]["schema"]}
        return options

    async def _chat(self, request: Request, options: dict[str, Any]) -> Answer:
        if "response_format" in options and (self._info.version or "").startswith("2.0."):
            raise EngineRefused(f"TGI {self._info.version} would ignore a response_schema in chat mode. Upgrade it.")
        # 2.x demands a model's name, and 3.x takes any but this one for an adapter's.
        body = {"model": "tgi", "messages": request.prompt, **options, **request.sampling.get("extra_body", {})}
        return decode((await self.post(f"{self.root}/v1/chat/completions", body))[0], Reply).answer()

    async def _generate(self, request: Request, options: dict[str, Any]) -> Answer:
        temperature, scored = options.pop("temperature", 1), options.pop("logprobs", False)
        parameters = {
            "details": True,
            "do_sample": temperature > 0,
            "temperature": temperature or None,
            "max_new_tokens": options.pop("max_tokens", None),
            "top_n_tokens": options.pop("top_logprobs", 0) or None,
            "grammar": options.pop("response_format", None),
            **options,
            **request.sampling.get("extra_body", {}),
        }
        body = {"inputs": request.prompt, "parameters": parameters}
        data, headers = await self.post(f"{self.root}/generate", body)
        made, counted = decode(data, _Generation), headers.get("x-prompt-tokens", "")
        return Answer(
            text=made.generated_text,
            finish_reason="length" if made.details.finish_reason == "length" else "stop",
            prompt_tokens=int(counted) if counted.isdecimal() else None,
            completion_tokens=made.details.generated_tokens,
            logprobs=made.details.logprobs() if scored else None,
        )
