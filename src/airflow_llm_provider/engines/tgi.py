"""Hugging Face's Text Generation Inference."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import msgspec

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.errors import EngineError, EngineRefused, InvalidJob, RowFailed
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.protocols.http import HttpClient
from airflow_llm_provider.protocols.metrics import GaugeNames
from airflow_llm_provider.types import (
    Accelerator,
    Answer,
    Endpoint,
    EngineInfo,
    Launch,
    Load,
    Placement,
    Request,
    TokenLogprob,
)

log = logging.getLogger(__name__)

_COMPLETION_ONLY = frozenset({"top_k", "repetition_penalty"})
_FETCHED_IMAGE = re.compile(r"!\[\]\(https?://")


@dataclass(kw_only=True)
class TGI(Engine):
    """``text-generation-launcher``, 2.x or 3.x. ``tensor_parallel`` is its number of shards.

    :param quantization: The quantisation method, such as ``awq`` or ``fp8``.
    :param dtype: ``float16`` or ``bfloat16``. Not together with ``quantization``.
    :param max_input_tokens: The longest prompt.
    :param max_total_tokens: The context length: tokens of prompt and answer together.
    :param max_batch_prefill_tokens: The most prompt tokens in one step.
    :param max_concurrent_requests: Requests beyond this many are refused.
    """

    kind = "tgi"
    sampling = (_COMPLETION_ONLY | {"max_tokens", "temperature", "top_p", "stop", "seed", "frequency_penalty"}).union(
        {"logprobs", "top_logprobs", "response_format", "extra_body"}
    )
    features = frozenset({"response_schema", "image_columns"})
    images: ClassVar[Mapping[Accelerator, str]] = {"gpu": "ghcr.io/huggingface/text-generation-inference:3.3.5"}
    install_hint = "TGI has no pip package: use runtime=Docker(), or build its launcher from source"
    spare_ports = 2
    splits_heads = True
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        "--hostname": None,
        "--port": None,
        "-p": None,
        "--master-port": None,
        "--prometheus-port": None,
        "--shard-uds-path": None,
        "--model-id": "model",
        "--revision": "revision",
        "--num-shard": "tensor_parallel",
        "--sharded": "tensor_parallel",
    }

    quantization: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    dtype: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_concurrent_requests: int | None = None

    def client(self, endpoint: Endpoint) -> TGIClient:
        return TGIClient(self, endpoint)

    def launch(self, placement: Placement) -> Launch:
        options = {
            "--model-id": placement.model,
            "--revision": placement.revision,
            "--hostname": placement.host,
            "--port": placement.port,
            "--master-port": placement.spare_port,
            "--shard-uds-path": f"{placement.scratch}/shard",
            "--num-shard": placement.tensor_parallel,
            "--quantize": self.quantization,
            "--dtype": self.dtype,
            "--max-input-tokens": self.max_input_tokens,
            "--max-total-tokens": self.max_total_tokens,
            "--max-batch-prefill-tokens": self.max_batch_prefill_tokens,
            "--max-concurrent-requests": self.max_concurrent_requests,
        }
        return Launch(
            program=["text-generation-launcher"],
            args=[*flags(options), *self.args],
            env={
                # Every flag is also read from a variable, and a worker may have these for other reasons.
                # It gets no key of ours, because the launcher would put that on its router's command line.
                **dict.fromkeys(("API_KEY", "DTYPE", "QUANTIZE", "REVISION", "SHARDED")),
                # As flags, these two would stop the releases that don't have them.
                "PROMETHEUS_PORT": str(placement.spare_port + 1),
                "USAGE_STATS": "off",
            },
        )

    def check(self) -> None:
        super().check()
        if self.tokenizer:
            raise InvalidJob("TGI always uses the model's own tokenizer. Leave tokenizer out.")
        if self.dtype and self.quantization:
            raise InvalidJob("TGI takes dtype or quantization, not both. Leave one out.")
        if self.max_input_tokens and self.max_total_tokens and self.max_input_tokens >= self.max_total_tokens:
            raise InvalidJob("TGI needs max_input_tokens below max_total_tokens, which counts the answer too.")

    def check_sampling(self, mode: str, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        if mode == "chat" and (ignored := sorted(sampling.keys() & _COMPLETION_ONLY)):
            raise InvalidJob(f"TGI would ignore {', '.join(ignored)} in chat mode. Leave that out, or use completion.")
        wanted = sampling.get("response_format")
        if wanted and "properties" not in wanted.get("json_schema", {}).get("schema", {}):
            raise InvalidJob("TGI can only follow a response_schema that has 'properties' at its top. Give it one.")


_GAUGES = GaugeNames(
    running="tgi_batch_current_size", waiting="tgi_queue_size", tokens=("tgi_batch_inference_success",)
)


class _Info(msgspec.Struct):
    model_id: str | None = None
    model_pipeline_tag: str | None = None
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
    """Uses TGI's own ``/generate`` for completions, and OpenAI's route for chat, which applies the template."""

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self.root = self.root.removesuffix("/v1")
        self._info = _Info()
        self._lacks_template = False

    async def info(self) -> EngineInfo:
        info = self._info = await self.get_json(f"{self.root}/info", _Info) or _Info()
        if longest := info.max_input_tokens or info.max_input_length:
            log.info("TGI takes prompts of up to %d tokens, and %s with the answer.", longest, info.max_total_tokens)
        return EngineInfo(
            version=info.version, context_length=info.max_total_tokens, max_requests=info.max_concurrent_requests
        )

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.http.get(f"{self.root}/metrics"))

    async def send(self, request: Request) -> Answer:
        if self._info.model_pipeline_tag != "text-generation" and any(map(_FETCHED_IMAGE.search, request.texts())):
            raise RowFailed(
                "invalid_input",
                "The prompt's text holds a Markdown image, ![](http...), whose address TGI would fetch for a model "
                "that can see. Take it out of the text, or put the address in one of image_columns.",
            )
        options = self._options(request.sampling)
        answer = await (self._any_chat if request.mode == "chat" else self._generate)(request, options)
        # It leaves the stop string in the text, and takes only a few of them.
        return cut_at_stop(answer, request)

    def _options(self, sampling: Mapping[str, Any]) -> dict[str, Any]:
        """Return the options under OpenAI's names, with the values that TGI takes."""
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

    async def _any_chat(self, request: Request, options: dict[str, Any]) -> Answer:
        """TGI doesn't read ``chat_template.jinja``, where newer models keep their template. We then apply it here."""
        if not self._lacks_template:
            try:
                return await self._chat(request, options)
            except EngineRefused as refusal:
                if "has no chat template" not in str(refusal):
                    raise
                try:
                    await self.with_tokenizer(lambda tokenizer: tokenizer.template())
                except EngineError:
                    raise refusal from None
                self._lacks_template = True
        if not all(isinstance(message, dict) and isinstance(message.get("content"), str) for message in request.prompt):
            raise RowFailed("rejected", "TGI has no chat template for this model, and so takes messages of text only.")
        text = await self.with_tokenizer(lambda tokenizer: tokenizer.prompt_text(request))
        return await self._generate(msgspec.structs.replace(request, prompt=text), options)

    async def _chat(self, request: Request, options: dict[str, Any]) -> Answer:
        if "response_format" in options and (self._info.version or "").startswith("2.0."):
            raise EngineRefused(f"TGI {self._info.version} would ignore a response_schema in chat mode. Upgrade it.")
        # 2.x demands a model's name, and 3.x takes any but this one for an adapter's.
        body = {"model": "tgi", "messages": request.prompt, **options, **request.sampling.get("extra_body", {})}
        return await self.complete(f"{self.root}/v1/chat/completions", body)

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
        made, headers = await self.post_for(f"{self.root}/generate", body, _Generation)
        counted = headers.get("x-prompt-tokens", "")
        return Answer(
            text=made.generated_text,
            finish_reason="length" if made.details.finish_reason == "length" else "stop",
            prompt_tokens=int(counted) if counted.isdecimal() and len(counted) < 30 else None,
            completion_tokens=made.details.generated_tokens,
            logprobs=made.details.logprobs() if scored else None,
            model=self._info.model_id or None,  # This route names no model, and the chat route names this one.
        )
