"""SGLang has OpenAI's routes, and adds gauges."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flag_value, flags, refuse_further_devices
from airflow_llm_provider.engines.machines import patience_of, refuse_other_machines, refuse_own_layout
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.protocols.metrics import GaugeNames
from airflow_llm_provider.protocols.openai import OPEN_SAMPLING, OPENAI_SAMPLING, OpenAIClient
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.types import Accelerator, Endpoint, EngineInfo, Launch, Load, Placement, Request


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
    modes = frozenset({"chat", "completion", "embedding"})
    sampling = OPENAI_SAMPLING | OPEN_SAMPLING | {"dimensions"}
    features = frozenset({"response_schema", "image_columns"})
    images: ClassVar[Mapping[Accelerator, str]] = {"gpu": "lmsysorg/sglang:latest"}
    install_hint = "pip install sglang"
    spare_ports = 1
    splits_heads = True
    spans_machines = True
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

    def client(self, endpoint: Endpoint) -> SGLangClient:
        return SGLangClient(self, endpoint)

    def launch(self, placement: Placement) -> Launch:
        options = {
            "--model-path": placement.model,
            "--revision": placement.revision,
            "--tokenizer-path": self.tokenizer,
            "--served-model-name": self.served_name(launched=True),
            "--host": placement.host,
            "--port": placement.port,
            "--nccl-port": placement.spare_port,
            "--tp-size": placement.tensor_parallel,
            "--device": "cpu" if placement.accelerator == "cpu" else None,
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
        network: dict[str, str | None] = {"SGLANG_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        if peers := placement.peers:
            head = f"[{peers.head_address}]" if ":" in peers.head_address else peers.head_address
            network = {"SGLANG_HOST_IP": peers.address, **peers.variables}
            options |= {
                "--pp-size": self.nodes,
                "--nnodes": self.nodes,
                "--node-rank": peers.rank,
                "--dist-init-addr": f"{head}:{peers.head_port}",
                "--dist-timeout": patience_of(self),
            }
        return Launch(program=["sglang"], args=["serve", *flags(options), *self.args], env=network)

    def served_name(self, *, launched: bool) -> str:
        """SGLang reads a name with a colon, such as a URL, as a model and its adapter."""
        return str(self.model).replace(":", "_") if launched else str(self.model)

    def prepare(self, deployment: Deployment) -> Engine:
        wanted = any("tools" in each and each.get("tool_choice") != "none" for each in deployment.samplings)
        if wanted and flag_value(self.args, "--tool-call-parser", "--config") is None:
            raise InvalidJob(
                "SGLang would leave the calls of tools in the answer's text, since it has no parser for them. Give it "
                'the model\'s, such as args=["--tool-call-parser", "qwen25"].'
            )
        return self

    def check_launch(self, command: Sequence[str] | None) -> None:
        refuse_other_machines(self.args, {"--disaggregation-mode": "null"})
        refuse_own_layout(self, "--dist-init-addr", "--nccl-init-addr", "--pp", "--pp-size", "--pipeline-parallel-size")
        refuse_further_devices(self.args, "--pp", "--pp-size", "--pipeline-parallel-size")
        if flag_value(self.args, "--enable-dp-attention") is None:  # With it, the copies share their devices.
            refuse_further_devices(self.args, "--dp", "--dp-size", "--data-parallel-size")

    def check(self) -> None:
        super().check()
        if any(word.replace("_", "-").startswith("--allow-auto") for word in self.args):
            raise InvalidJob("With --allow-auto-truncate, SGLang would cut prompts without saying so. Leave it out.")


_GAUGES = GaugeNames(
    running="sglang:num_running_reqs",
    waiting="sglang:num_queue_reqs",
    cache_usage="sglang:token_usage",
    # Only the first rises before a request ends, and older releases lack it.
    tokens=("sglang:realtime_tokens_total", "sglang:generation_tokens_total"),
)


class _Server(msgspec.Struct):
    version: str | None = None
    max_req_input_len: int | None = None


class SGLangClient(OpenAIClient):
    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self.model = engine.served_name(launched=endpoint.launched)

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        return body | {"top_k": -1} if body.get("top_k") == 0 else body

    async def info(self) -> EngineInfo:
        server = await self.get_json(f"{self.root}/server_info", _Server) or _Server()
        return EngineInfo(version=server.version, context_length=server.max_req_input_len)

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.http.get(f"{self.root}/metrics"))
