"""FastDeploy 2.x, which has OpenAI's routes, and its gauges on a port of their own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from airflow_llm_provider.engines.base import Engine, flags, refuse_further_devices
from airflow_llm_provider.engines.fastdeploy.options import FastDeployOptions
from airflow_llm_provider.engines.machines import refuse_other_machines
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.protocols.connections import Connections
from airflow_llm_provider.protocols.metrics import GaugeNames
from airflow_llm_provider.protocols.openai import OpenAIClient
from airflow_llm_provider.types import Answer, Endpoint, Launch, Load, Placement, Request

_GAUGES = GaugeNames(
    running="fastdeploy:num_requests_running",
    waiting="fastdeploy:num_requests_waiting",
    cache_usage="fastdeploy:gpu_cache_usage_perc",
    tokens=("fastdeploy:generation_tokens_total",),
)


class FastDeploy2(FastDeployOptions):
    """Its makers publish an image for each kind of GPU, so it has no default image."""

    def client(self, endpoint: Endpoint) -> FastDeploy2Client:
        return FastDeploy2Client(self, endpoint)

    def check_launch(self, command: Sequence[str] | None) -> None:
        refuse_other_machines(self.args, {"--ips": None})
        refuse_further_devices(self.args, "--data-parallel-size", "-dp")

    def launch(self, placement: Placement) -> Launch:
        options = {
            "--model": placement.model,
            "--revision": placement.revision,
            "--tokenizer": self.tokenizer,
            "--served-model-name": self.model,
            "--host": placement.host,
            "--port": placement.port,
            "--metrics-port": placement.spare_port,
            "--engine-worker-queue-port": placement.spare_port + 1,
            "--cache-queue-port": placement.spare_port + 2,
            "--tensor-parallel-size": placement.tensor_parallel,
            "--max-model-len": self.max_seq_len,
            "--max-num-seqs": self.batch_size,
            "--quantization": self.quantization,
        }
        return Launch(
            program=["python3", "-m", "fastdeploy.entrypoints.openai.api_server"],
            args=[*flags(options), *self.args],
            env={"FD_LOG_DIR": f"{placement.scratch}/log", "FD_MODEL_SOURCE": "HUGGINGFACE"},
        )


class FastDeploy2Client(OpenAIClient):
    engine: FastDeployOptions

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self._metrics = Connections({}, proxy=endpoint.proxy)

    async def close(self) -> None:
        await self._metrics.close()
        await super().close()

    async def healthy(self) -> bool:
        status = await self.http.status(f"{self.root}/health")
        return status not in (304, 404) and status < 500  # It says 404 or 304 when it is broken.

    async def load(self) -> Load | None:
        url = self.engine.metrics_page(self.endpoint)
        return _GAUGES.read(await self._metrics.get(url)) if url else None

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        # Some releases turn a temperature of 0 into 1, and sample. A nucleus of 0 is greedy in all of them.
        return body | {"top_p": 0} if body.get("temperature") == 0 else body

    async def send(self, request: Request) -> Answer:
        # It matches stop strings as tokens, and leaves them in the text.
        return cut_at_stop(await super().send(request), request)
