"""Hugging Face's Text Generation Inference."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.types import Accelerator, Launch, Mode, Site

_COMPLETION_ONLY = frozenset({"top_k", "repetition_penalty"})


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
    protocol = "tgi"
    sampling = _COMPLETION_ONLY | {
        "extra_body",
        "frequency_penalty",
        "logprobs",
        "max_tokens",
        "response_format",
        "seed",
        "stop",
        "temperature",
        "top_logprobs",
        "top_p",
    }
    features = frozenset({"response_schema", "image_columns"})
    images: ClassVar[Mapping[Accelerator, str]] = {"gpu": "ghcr.io/huggingface/text-generation-inference:3.3.5"}
    install_hint = "TGI has no pip package: use runtime=Docker(), or build its launcher from source"
    spare_ports = 2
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

    def launch(self, site: Site) -> Launch:
        options = {
            "--model-id": site.model,
            "--revision": site.revision,
            "--hostname": site.host,
            "--port": site.port,
            "--master-port": site.spare_port,
            "--shard-uds-path": f"{site.scratch}/shard",
            "--num-shard": site.tensor_parallel,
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
                "PROMETHEUS_PORT": str(site.spare_port + 1),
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

    def check_sampling(self, mode: Mode, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        if mode == "chat" and (ignored := sorted(sampling.keys() & _COMPLETION_ONLY)):
            raise InvalidJob(f"TGI would ignore {', '.join(ignored)} in chat mode. Leave that out, or use completion.")
        wanted = sampling.get("response_format")
        if wanted and "properties" not in wanted.get("json_schema", {}).get("schema", {}):
            raise InvalidJob("TGI can only follow a response_schema that has 'properties' at its top. Give it one.")
