"""Hugging Face Transformers' own server."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.types import Launch, Mode, Site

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
    protocol = "transformers"
    sampling = frozenset(
        {"chat_template_kwargs", "extra_body", "max_tokens", "stop", "temperature", "tools", "top_k", "top_p"}
    )
    install_hint = "pip install torch 'transformers[serving]'"
    remote_options = frozenset({"continuous_batching"})

    dtype: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    quantization: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    continuous_batching: bool = True

    def check_sampling(self, mode: Mode, sampling: Mapping[str, Any]) -> None:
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

    def launch(self, site: Site) -> Launch:
        on_cpu = site.accelerator == "cpu"
        options = {
            "--host": site.host,
            "--port": site.port,
            "--dtype": self.dtype or ("float32" if on_cpu else None),
            "--quantization": self.quantization,
            "--continuous-batching": self.continuous_batching,
            "--log-level": "warning",
            "--device": "cpu" if on_cpu else None,
            **(_CPU_LIMITS if on_cpu and self.continuous_batching else {}),
        }
        model = f"{site.model}@{site.revision}" if site.revision else site.model
        return Launch(program=["transformers"], args=["serve", model, *flags(options), *self.args])
