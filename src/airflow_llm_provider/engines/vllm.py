"""vLLM."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.engines.openai import OPEN_SAMPLING, OPENAI_SAMPLING
from airflow_llm_provider.types import Accelerator, Launch, Site


@dataclass(kw_only=True)
class VLLM(Engine):
    """``vllm serve``, on GPUs, TPUs or a CPU.

    :param max_model_len: The context length: tokens of prompt and answer together.
    :param gpu_memory_utilization: The share of each device's memory that it may take.
    :param dtype: The type of the weights, such as ``bfloat16``.
    :param quantization: The quantisation method, such as ``fp8``.
    :param max_num_seqs: The most requests that it works on at once.
    :param adapters: LoRA adapters by name, each a folder or a name on the Hub. Sampling's ``adapter`` picks one.
    """

    kind = "vllm"
    protocol = "vllm"
    modes = frozenset({"chat", "completion", "embedding", "loglikelihood"})
    sampling = OPENAI_SAMPLING | OPEN_SAMPLING | {"adapter", "dimensions"}
    features = frozenset({"response_schema", "truncate_column", "image_columns"})
    accelerators = frozenset({"gpu", "tpu", "cpu"})
    images: ClassVar[Mapping[Accelerator, str]] = {"gpu": "vllm/vllm-openai:latest", "tpu": "vllm/vllm-tpu:latest"}
    install_hint = "pip install vllm (vllm-tpu on a TPU)"
    takes_api_key = True
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        **Engine.reserved_flags,
        "--served-model-name": None,
        "--revision": "revision",
        "--tensor-parallel-size": "tensor_parallel",
        "-tp": "tensor_parallel",
    }

    max_model_len: int | None = None
    gpu_memory_utilization: float | None = None
    dtype: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    quantization: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    max_num_seqs: int | None = None
    adapters: dict[str, str] = field(default_factory=dict, metadata=CHANGES_ANSWERS)

    def launch(self, site: Site) -> Launch:
        options = {
            "--host": site.host,
            "--port": site.port,
            "--served-model-name": self.model,
            "--revision": site.revision,
            "--tokenizer": self.tokenizer,
            "--tokenizer-revision": None if self.tokenizer else site.revision,
            "--tensor-parallel-size": site.tensor_parallel,
            "--max-model-len": self.max_model_len,
            "--gpu-memory-utilization": self.gpu_memory_utilization,
            "--dtype": self.dtype,
            "--quantization": self.quantization,
            "--max-num-seqs": self.max_num_seqs,
            "--enable-prompt-tokens-details": True,
            "--disable-uvicorn-access-log": True,
        }
        adapters = [f"{name}={path}" for name, path in self.adapters.items()]
        lora = ["--enable-lora", "--lora-modules", *adapters] if adapters else []
        return Launch(
            program=["vllm"],
            args=["serve", site.model, *flags(options), *lora, *self.args],
            env={
                "VLLM_API_KEY": site.api_key,
                "VLLM_NO_USAGE_STATS": "1",
                # Its processes talk over further ports, which these keep on loopback.
                "VLLM_HOST_IP": "127.0.0.1",
                "GLOO_SOCKET_IFNAME": "lo",
            },
        )
