"""The options that both of FastDeploy's servers are given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar, Literal

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.types import Endpoint

_ONLY_IN = {
    1: frozenset({"max_dec_len", "block_bs", "max_cached_tasks", "dtype", "cache_int8", "model_repository"}),
    2: frozenset({"quantization", "revision"}),
}


@dataclass(kw_only=True)
class FastDeployOptions(Engine):
    """``FastDeploy`` explains them."""

    kind = "fastdeploy"
    sampling = frozenset(
        {"max_tokens", "temperature", "top_p", "stop", "seed", "chat_template_kwargs", "extra_body"}
        | {"frequency_penalty", "presence_penalty", "repetition_penalty"}
    )
    accelerators = frozenset({"gpu"})
    install_hint = "use runtime=Docker(), or install FastDeploy as its makers describe"
    # The first is for metrics.
    spare_ports = 4
    exposed = True
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        **Engine.reserved_flags,
        "--grpc-port": None,
        "--metrics-port": None,
        "--served-model-name": None,
        "--model-repository": "model_repository",
        "--tensor-parallel-size": "tensor_parallel",
    }
    remote_options = frozenset({"version", "metrics_url", "max_dec_len"})

    version: Literal[1, 2] = field(default=1, metadata=CHANGES_ANSWERS)
    max_seq_len: int = 8192
    batch_size: int = 20
    metrics_url: str | None = None
    max_dec_len: int = 2048
    block_bs: float = 4
    max_cached_tasks: int = 128
    dtype: str = field(default="bfloat16", metadata=CHANGES_ANSWERS)
    cache_int8: bool = field(default=False, metadata=CHANGES_ANSWERS)
    model_repository: str = "/opt/output/Serving/llm_model"
    quantization: str | None = field(default=None, metadata=CHANGES_ANSWERS)

    @property
    def name(self) -> str:
        return "FastDeploy"

    def check(self) -> None:
        super().check()
        other = 3 - self.version
        if ignored := sorted(self.chosen().keys() & _ONLY_IN[other]):
            raise InvalidJob(f"Only FastDeploy(version={other}) takes {', '.join(ignored)}. Leave that out.")

    def metrics_page(self, endpoint: Endpoint) -> str | None:
        """Say where the metrics are: at ``metrics_url``, or on the first spare port of a server that we started."""
        return self.metrics_url or (endpoint.spare_url and f"{endpoint.spare_url}/metrics")
