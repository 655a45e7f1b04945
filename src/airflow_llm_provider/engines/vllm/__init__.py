"""vLLM's options, its command line, and what is checked before it starts."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flag_value, flags, refuse_further_devices
from airflow_llm_provider.engines.machines import patience_of, refuse_other_machines, refuse_own_layout
from airflow_llm_provider.engines.vllm.client import VLLMClient
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.models.files import ModelFiles
from airflow_llm_provider.models.weights import is_stored
from airflow_llm_provider.protocols.openai import OPEN_SAMPLING, OPENAI_SAMPLING
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.types import Accelerator, Endpoint, Launch, Placement

log = logging.getLogger(__name__)

#: ``--max-lora-rank`` is 16 by default, and takes only these above that.
_HIGHER_RANKS = (32, 64, 128, 256, 320, 512)
_ADAPTERS_AT_ONCE = 8
#: Each has the value at which it does nothing.
_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repetition_penalty": 1}
_IGNORED_ON_TPU = {**_PENALTIES, "min_p": 0, "logit_bias": {}}
#: vLLM may read these models' calls of tools without being given a parser.
_OWN_TOOL_FORMAT = re.compile(r"gpt.oss|[sx]tral", re.IGNORECASE)


@dataclass(kw_only=True)
class VLLM(Engine):
    """``vllm serve``, on GPUs, TPUs or a CPU.

    :param max_model_len: The context length: tokens of prompt and answer together.
    :param gpu_memory_utilization: The share of each device's memory that it may take.
    :param dtype: The type of the weights, such as ``bfloat16``.
    :param quantization: The quantisation method, such as ``fp8``.
    :param max_num_seqs: The most requests that it works on at once.
    :param max_num_batched_tokens: The most tokens in one step.
    :param adapters: LoRA adapters by name, each a folder or a name on the Hub. Sampling's ``adapter`` picks one.
    :param max_lora_rank: The adapters' highest rank, where the worker can't read it from their files.
    :param tool_call_parser: The parser for the model's calls of tools, such as ``hermes``.
    :param generation_config: ``"vllm"`` ignores the sampling defaults in the model's ``generation_config.json``.
    """

    kind = "vllm"
    modes = frozenset({"chat", "completion", "embedding", "loglikelihood", "classify", "rerank", "transcription"})
    sampling = OPENAI_SAMPLING | OPEN_SAMPLING | {"adapter", "dimensions", "language"}
    features = frozenset({"response_schema", "truncate_column", "image_columns"})
    accelerators = frozenset({"gpu", "tpu", "cpu"})
    images: ClassVar[Mapping[Accelerator, str]] = {"gpu": "vllm/vllm-openai:latest", "tpu": "vllm/vllm-tpu:latest"}
    install_hint = "pip install vllm (vllm-tpu on a TPU)"
    takes_api_key = True
    splits_heads = True
    spans_machines = True
    takes_token_ids = True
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
    max_num_batched_tokens: int | None = None
    adapters: dict[str, str] = field(default_factory=dict, metadata=CHANGES_ANSWERS)
    max_lora_rank: int | None = None
    tool_call_parser: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    generation_config: str | None = field(default=None, metadata=CHANGES_ANSWERS)

    def client(self, endpoint: Endpoint) -> VLLMClient:
        return VLLMClient(self, endpoint)

    def further_models(self) -> list[str]:
        return [*super().further_models(), *self.adapters.values()]

    def launch(self, placement: Placement) -> Launch:
        at_once = min(len(self.adapters), _ADAPTERS_AT_ONCE)
        options = {
            "--host": placement.host,
            "--port": placement.port,
            "--served-model-name": self.model,
            "--revision": placement.revision,
            "--tokenizer": self.tokenizer,
            "--tokenizer-revision": None if self.tokenizer else placement.revision,
            "--tensor-parallel-size": placement.tensor_parallel,
            "--max-model-len": self.max_model_len,
            "--gpu-memory-utilization": self.gpu_memory_utilization,
            "--dtype": self.dtype,
            "--quantization": self.quantization,
            "--max-num-seqs": self.max_num_seqs,
            "--max-num-batched-tokens": self.max_num_batched_tokens,
            "--max-lora-rank": self.max_lora_rank,
            # By default a step holds one adapter, so the rows of the others would wait.
            "--max-loras": at_once if at_once > 1 and not self._has("--max-loras", "--max-cpu-loras") else None,
            "--enable-auto-tool-choice": bool(self.tool_call_parser),
            "--tool-call-parser": self.tool_call_parser,
            "--generation-config": self.generation_config,
            "--enable-prompt-tokens-details": True,
            "--disable-uvicorn-access-log": True,
        }
        adapters = [f"{name}={path}" for name, path in self.adapters.items()]
        lora = ["--enable-lora", "--lora-modules", *adapters] if adapters else []
        # Its processes talk over further ports, which these keep on loopback.
        network: dict[str, str | None] = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
        if peers := placement.peers:
            patience = patience_of(self)
            network = {"VLLM_HOST_IP": peers.address, "VLLM_ENGINE_READY_TIMEOUT_S": str(patience), **peers.variables}
            options |= {
                "--distributed-executor-backend": "mp",
                "--pipeline-parallel-size": self.nodes,
                "--nnodes": self.nodes,
                "--node-rank": peers.rank,
                "--master-addr": peers.head_address,
                "--master-port": peers.head_port,
                "--distributed-timeout-seconds": patience,
                "--cpu-distributed-timeout-seconds": patience,
                "--headless": peers.rank > 0,
            }
        return Launch(
            program=["vllm"],
            args=["serve", placement.model, *flags(options), *lora, *self.args],
            env={"VLLM_API_KEY": placement.api_key, "VLLM_NO_USAGE_STATS": "1", **network},
        )

    def check_launch(self, command: Sequence[str] | None) -> None:
        on_ray = flag_value(self.args, "--distributed-executor-backend", "--data-parallel-backend", "-dpb") == "ray"
        refuse_other_machines(self.args, {"-n": "1", "-r": "0", "--headless": None})
        refuse_own_layout(self, "-n", "-r", "--master-addr", "--master-port", "-pp", "--pipeline-parallel-size")
        refuse_own_layout(self, "--distributed-executor-backend", "--data-parallel-backend", "-dpb")
        if not on_ray:  # A Ray cluster that is running already has the further devices.
            refuse_further_devices(self.args, "-pp", "--pipeline-parallel-size", "-dp", "--data-parallel-size")
            refuse_further_devices(self.args, "-pcp", "--prefill-context-parallel-size")
        if stored := next(filter(is_stored, self.adapters.values()), None):
            raise InvalidJob(f"vLLM can't load the adapter {stored}. Copy it to a folder, or to the Hub.")
        if self.max_lora_rank not in (None, 1, 8, 16, *_HIGHER_RANKS):
            raise InvalidJob(f"max_lora_rank must be one of 1, 8, 16, {', '.join(map(str, _HIGHER_RANKS))}.")

    def check_accelerator(self, accelerator: Accelerator, sampling: Mapping[str, Any]) -> None:
        if accelerator != "tpu":
            return
        if ignored := [name for name, neutral in _IGNORED_ON_TPU.items() if sampling.get(name, neutral) != neutral]:
            raise InvalidJob(f"On a TPU, vLLM would ignore {', '.join(ignored)}. Leave that out, or use a GPU.")
        if "seed" in sampling and sampling.get("temperature"):
            raise InvalidJob("On a TPU, vLLM refuses a request with a seed. Leave sampling's seed out, or use a GPU.")

    def prepare(self, deployment: Deployment) -> Engine:
        self._check_tools(deployment)
        self._check_heads(deployment)
        self._tell_of_penalties(deployment)
        return replace(self, max_lora_rank=self.max_lora_rank or self._rank_of_adapters(deployment))

    def _has(self, *names: str) -> bool:
        """Say whether ``args`` holds one of these flags, or a file of further flags, which may."""
        return flag_value(self.args, "--config", *names) is not None

    def _check_tools(self, deployment: Deployment) -> None:
        wanted = any("tools" in each and each.get("tool_choice", "auto") == "auto" for each in deployment.samplings)
        if not wanted or self.tool_call_parser or self._has("--enable-auto-tool-choice"):
            return
        family = deployment.files.settings("config.json").get("model_type")
        if not _OWN_TOOL_FORMAT.search(f"{self.model} {family} {flag_value(self.args, '--tokenizer-mode')}"):
            raise InvalidJob(
                "vLLM would reject every row, since sampling has tools and it has no parser for their calls. Give it "
                'the model\'s, such as VLLM(tool_call_parser="hermes") for Qwen2.5, or "llama3_json" for Llama 3.'
            )

    def _check_heads(self, deployment: Deployment) -> None:
        devices = self.tensor_parallel
        if devices == "auto" or devices == 1 or self._has("--hf-overrides", "--hf-config-path"):
            return
        if (heads := deployment.heads) and heads.query % devices:
            fitting = [str(number) for number in range(1, 17) if heads.split_over(number)]
            raise InvalidJob(
                f"{self.model} has {heads.query} attention heads, which can't be split over tensor_parallel={devices}. "
                f"Choose one of {', '.join(fitting)}, and use replicas to fill the other devices."
            )

    def _tell_of_penalties(self, deployment: Deployment) -> None:
        generating = [each for each in deployment.samplings if "max_tokens" in each]
        if not (generating and deployment.weights) or self.generation_config or self._has("--generation-config"):
            return
        own = deployment.files.settings("generation_config.json")
        for name, neutral in _PENALTIES.items():
            if own.get(name) not in (None, neutral) and any(name not in each for each in generating):
                log.warning(
                    "The model's generation_config.json sets %s to %s, which vLLM applies even at temperature 0. "
                    'For plain greedy decoding, give VLLM generation_config="vllm".',
                    name,
                    own[name],
                )

    def _rank_of_adapters(self, deployment: Deployment) -> int | None:
        """Return the limit that the adapters need, or None if the default will do for all that can be read here."""
        highest = 0
        for adapter in () if self._has("--max-lora-rank") else self.adapters.values():
            config = ModelFiles(adapter, hub_token=deployment.hub_token).settings("adapter_config.json")
            highest = max(highest, config.get("r") or 0, *(config.get("rank_pattern") or {}).values())
        if highest > _HIGHER_RANKS[-1]:
            raise InvalidJob(f"An adapter has the rank {highest}, above vLLM's {_HIGHER_RANKS[-1]}. Merge it instead.")
        return next(rank for rank in _HIGHER_RANKS if rank >= highest) if highest > 16 else None
