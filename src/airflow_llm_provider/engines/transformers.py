"""Hugging Face Transformers' own server."""

from __future__ import annotations

import json
from collections.abc import Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.protocols.decoding import decode
from airflow_llm_provider.protocols.openai import OpenAIClient
from airflow_llm_provider.protocols.openai_replies import Call, Choice, Message, Reply
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, Endpoint, Launch, Placement, Request

# Left to itself on a CPU, it sizes its cache by the machine's whole memory.
_CPU_LIMITS = {"--cb-num-blocks": 128, "--cb-block-size": 128, "--cb-max-batch-tokens": 256}


@dataclass(kw_only=True)
class Transformers(Engine):
    """``transformers serve``: slower than vLLM, but it runs nearly anywhere.

    :param dtype: The type of the weights. By default the model's own on a GPU, and ``float32`` on a CPU.
    :param quantization: ``bnb-4bit`` or ``bnb-8bit``.
    :param continuous_batching: Several times faster, but then it can only decode greedily.
    """

    kind = "transformers"
    sampling = frozenset(
        {"chat_template_kwargs", "extra_body", "max_tokens", "stop", "temperature", "tools", "top_k", "top_p"}
    )
    install_hint = "pip install torch 'transformers[serving]'"
    remote_options = frozenset({"continuous_batching"})

    dtype: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    quantization: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    continuous_batching: bool = True

    def check_sampling(self, mode: str, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        if self.continuous_batching and sampling.get("temperature"):
            raise InvalidJob(
                "Transformers would ignore the temperature while it batches. "
                "Set Transformers(continuous_batching=False), or use VLLM."
            )

    def check(self) -> None:
        super().check()
        if ignored := sorted(self.chosen().keys() & {"tensor_parallel", "tokenizer"}):
            raise InvalidJob(f"Transformers would ignore {', '.join(ignored)}. Leave that out, or use VLLM.")

    def client(self, endpoint: Endpoint) -> TransformersClient:
        return TransformersClient(self, endpoint)

    def launch(self, placement: Placement) -> Launch:
        on_cpu = placement.accelerator == "cpu"
        options = {
            "--host": placement.host,
            "--port": placement.port,
            "--dtype": self.dtype or ("float32" if on_cpu else None),
            "--quantization": self.quantization,
            "--continuous-batching": self.continuous_batching,
            "--log-level": "warning",
            "--device": "cpu" if on_cpu else None,
            **(_CPU_LIMITS if on_cpu and self.continuous_batching else {}),
        }
        model = f"{placement.model}@{placement.revision}" if placement.revision else placement.model
        return Launch(program=["transformers"], args=["serve", model, *flags(options), *self.args])


class TransformersClient(OpenAIClient):
    """Streams its answers, because the server has no counter that shows progress, and ignores stop strings."""

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        body.pop("stop", None)
        if self.endpoint.launched:
            del body["model"]  # It knows its one model as "name@commit", and takes that one when none is named.
        # A temperature alone doesn't turn sampling on, and its own top_k is 50.
        generation = {"do_sample": body.get("temperature", 0) > 0, "top_k": max(body.pop("top_k", 0), 0)}
        return {
            "generation_config": json.dumps(generation),
            "stream": True,
            "stream_options": {"include_usage": True},
            **body,
        }

    async def send(self, request: Request) -> Answer:
        text, reasoning, finish_reason, usage, model = "", "", None, None, None
        calls: list[Call] = []
        stops = request.sampling.get("stop", ())
        body = self.body(request)
        async with aclosing(self.events(self.routes[request.mode], body)) as events:
            async for event in events:
                chunk = Reply() if event == b"[DONE]" else decode(event, Reply)
                if chunk.error:
                    raise self.failure(ErrorReply(500, str(chunk.error), "An error in the stream", request=body))
                usage, model = chunk.usage or usage, chunk.model or model
                for choice in filter(None, chunk.choices or ()):
                    delta = choice.delta or Message(content=choice.text)
                    said, thought = delta.texts()
                    text += said or ""
                    reasoning += thought or ""
                    calls += delta.tool_calls or ()
                    finish_reason = choice.finish_reason or finish_reason
                if found := [text.index(stop) for stop in stops if stop in text]:
                    text, finish_reason = text[: min(found)], "stop"
                    break
        message = Message(content=text, reasoning=reasoning, tool_calls=calls)
        whole = Reply([Choice(message=message, finish_reason=finish_reason)], usage, model=model)
        if finish_reason and (answer := whole.answer()):
            return answer
        raise RowFailed("unavailable", "The stream ended before the answer did.", usage.billed() if usage else None)
