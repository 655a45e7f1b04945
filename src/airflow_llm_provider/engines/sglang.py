"""SGLang."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.engines.openai import OPEN_SAMPLING, OPENAI_SAMPLING
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.types import Accelerator, Launch, Site


@dataclass(kw_only=True)
class SGLang(Engine):
    """``sglang serve``.

    :param context_length: Tokens of prompt and answer together.
    :param mem_fraction_static: The share of each device's memory for the weights and the KV cache.
    :param dtype: The type of the weights, such as ``bfloat16``.
    :param quantization: The quantisation method, such as ``fp8``.
    :param max_running_requests: The most requests that it works on at once.
    :param embeddings: Serve embeddings from a model that would otherwise generate.
    """

    kind = "sglang"
    protocol = "sglang"
    modes = frozenset({"chat", "completion", "embedding"})
    sampling = OPENAI_SAMPLING | OPEN_SAMPLING | {"dimensions"}
    features = frozenset({"response_schema", "image_columns"})
    images: ClassVar[Mapping[Accelerator, str]] = {"gpu": "lmsysorg/sglang:latest"}
    install_hint = "pip install sglang"
    spare_ports = 1
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        **Engine.reserved_flags,
        "--nccl-port": None,
        "--served-model-name": None,
        "--revision": "revision",
        **dict.fromkeys(("--tp", "--tp-size", "--tensor-parallel-size"), "tensor_parallel"),
    }

    context_length: int | None = None
    mem_fraction_static: float | None = None
    dtype: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    quantization: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    max_running_requests: int | None = None
    embeddings: bool = False

    def launch(self, site: Site) -> Launch:
        options = {
            "--model-path": site.model,
            "--revision": site.revision,
            "--tokenizer-path": self.tokenizer,
            "--served-model-name": self.model,
            "--host": site.host,
            "--port": site.port,
            "--nccl-port": site.spare_port,
            "--tp-size": site.tensor_parallel,
            "--device": "cpu" if site.accelerator == "cpu" else None,
            "--context-length": self.context_length,
            "--mem-fraction-static": self.mem_fraction_static,
            "--dtype": self.dtype,
            "--quantization": self.quantization,
            "--max-running-requests": self.max_running_requests,
            "--is-embedding": self.embeddings,
            "--enable-metrics": True,
            "--enable-cache-report": True,
            "--log-level-http": "warning",
        }
        return Launch(
            program=["sglang"],
            args=["serve", *flags(options), *self.args],
            env={"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"},
        )

    def check(self) -> None:
        super().check()
        if "--allow-auto-truncate" in self.args:
            raise InvalidJob("With --allow-auto-truncate, SGLang would cut prompts without saying so. Leave it out.")
