"""PaddlePaddle's FastDeploy: the Triton server of 1.x, and the OpenAI-style server of 2.x."""

from __future__ import annotations

import os
import uuid
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes import Docker
from airflow_llm_provider.types import Accelerator, Launch, Mode, Site

_ONLY_IN = {
    1: frozenset({"max_dec_len", "block_bs", "max_cached_tasks", "dtype", "cache_int8", "model_repository"}),
    2: frozenset({"quantization", "revision"}),
}
# It writes below log/ in its working directory, and its workers' errors go nowhere else. It is too slow to stop, and
# so is killed before it removes its shared memory.
_WRAPPER = (
    'cd "$FASTDEPLOY_SCRATCH" && mkdir -p log || exit; trap exit TERM; trap "rm -f /dev/shm/*{unique}*" EXIT; '
    'tail -F log/workerlog.0 2>/dev/null & tritonserver "$@" & wait $!'
)
# What its makers' start script sets, where the code's own defaults differ.
_TUNING = {
    "FLAGS_allocator_strategy": "naive_best_fit",
    "FLAGS_fraction_of_gpu_memory_to_use": "0.96",
    "FLAGS_dynamic_static_unified_comm": "0",
    "FLAGS_use_xqa_optim": "1",
    "FLAGS_gemm_use_half_precision_compute_type": "0",
    "NVIDIA_TF32_OVERRIDE": "0",
    "ENC_DEC_BLOCK_NUM": "4",
    "MAX_PREFILL_BATCH": "4",
    "PYTHONIOENCODING": "utf8",
}


@dataclass(kw_only=True)
class FastDeploy(Engine):
    """FastDeploy's LLM server. With ``version=1``, ``model`` is a folder with an exported static graph.

    :param version: 1 is the server on Triton, and 2 the one with OpenAI's routes.
    :param max_seq_len: The context length.
    :param batch_size: The most requests that it works on at once.
    :param metrics_url: Where a remote server has its metrics, which are on a port of their own.
    :param max_dec_len: The longest answer. Version 1.
    :param block_bs: The size of the KV cache, in requests of the greatest length. Version 1.
    :param max_cached_tasks: The most requests that may wait. Version 1.
    :param dtype: The type that the model was exported with. Version 1.
    :param cache_int8: Whether the model was exported with an 8-bit KV cache. Version 1.
    :param model_repository: Triton's model repository. By default the one in the makers' image. Version 1.
    :param quantization: The quantisation method, such as ``wint8``. Version 2.
    """

    kind = "fastdeploy"
    protocol = "fastdeploy"
    sampling = frozenset(
        {
            "chat_template_kwargs",
            "extra_body",
            "frequency_penalty",
            "max_tokens",
            "presence_penalty",
            "repetition_penalty",
            "seed",
            "stop",
            "temperature",
            "top_p",
        }
    )
    accelerators = frozenset({"gpu"})
    images: ClassVar[Mapping[Accelerator, str]] = {
        "gpu": "registry.baidubce.com/paddlepaddle/fastdeploy:llm-serving-cuda123-cudnn9-v1.2"
    }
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

    def launch(self, site: Site) -> Launch:
        return self._triton(site) if self.version == 1 else self._api_server(site)

    def needs_tokenizer(self, mode: Mode) -> bool:
        return self.version == 1

    def check(self) -> None:
        super().check()
        other = 3 - self.version
        if ignored := sorted(self.chosen().keys() & _ONLY_IN[other]):
            raise InvalidJob(f"Only FastDeploy(version={other}) takes {', '.join(ignored)}. Leave that out.")
        if self.version == 2 and isinstance(self.runtime, Docker) and not self.runtime.image:
            raise InvalidJob("FastDeploy 2 has an image for each kind of GPU. Name yours in Docker(image=...).")
        if self.version == 1 and self.batch_size > 256:
            raise InvalidJob(f"FastDeploy takes a batch_size of at most 256, not {self.batch_size}.")

    def check_sampling(self, mode: Mode, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        if self.version == 1 and sampling.get("max_tokens", 0) > self.max_dec_len:
            raise InvalidJob(
                f"FastDeploy would refuse every row: max_tokens is {sampling['max_tokens']}, and its max_dec_len "
                f"only {self.max_dec_len}. Lower the one, or raise the other."
            )

    def _triton(self, site: Site) -> Launch:
        metrics, health, push, queue = range(site.spare_port, site.spare_port + self.spare_ports)
        # What a killed engine left in shared memory must not be taken for this one's.
        unique = uuid.uuid4().hex[:12]
        options = {
            "--model-repository": os.path.abspath(self.model_repository),
            "--allow-http": "false",
            "--grpc-address": site.host,
            "--grpc-port": site.port,
            "--metrics-address": site.host,
            "--metrics-port": metrics,
            "--pinned-memory-pool-byte-size": 0,
            "--backend-config": f"python,shm-region-prefix-name=airflow_llm_{unique}_",
        }
        pools = [f"--cuda-memory-pool-byte-size={rank}:0" for rank in range(len(site.devices))]
        settings = {
            "FASTDEPLOY_SCRATCH": site.scratch,
            "MODEL_DIR": os.path.abspath(site.model),
            "MP_NUM": site.tensor_parallel,
            "MAX_SEQ_LEN": self.max_seq_len,
            "MAX_DEC_LEN": min(self.max_dec_len, self.max_seq_len),
            "BATCH_SIZE": self.batch_size,
            "BLOCK_BS": self.block_bs,
            "MAX_CACHED_TASK_NUM": self.max_cached_tasks,
            "DTYPE": self.dtype,
            "USE_CACHE_KV_INT8": int(self.cache_int8),
            "SHM_UUID": unique,
            # Its ports had two sets of names. Without the push port, it makes no queue even for gRPC.
            **dict.fromkeys(("GRPC_PORT", "SERVICE_GRPC_PORT"), site.port),
            **dict.fromkeys(("METRICS_PORT", "METRICS_HTTP_PORT"), metrics),
            **dict.fromkeys(("HTTP_PORT", "HEALTH_HTTP_PORT"), health),
            **dict.fromkeys(("PUSH_MODE_HTTP_PORT", "SERVICE_HTTP_PORT"), push),
            **dict.fromkeys(("INFER_QUEUE_PORT", "INTER_PROC_PORT"), queue),
        }
        return Launch(
            program=["/bin/sh", "-c", _WRAPPER.format(unique=unique), "tritonserver"],
            args=[*flags(options), *pools, *self.args],
            env=_TUNING | {name: str(value) for name, value in settings.items()},
        )

    def _api_server(self, site: Site) -> Launch:
        options = {
            "--model": site.model,
            "--revision": site.revision,
            "--tokenizer": self.tokenizer,
            "--served-model-name": self.model,
            "--host": site.host,
            "--port": site.port,
            "--metrics-port": site.spare_port,
            "--engine-worker-queue-port": site.spare_port + 1,
            "--cache-queue-port": site.spare_port + 2,
            "--tensor-parallel-size": site.tensor_parallel,
            "--max-model-len": self.max_seq_len,
            "--max-num-seqs": self.batch_size,
            "--quantization": self.quantization,
        }
        return Launch(
            program=["python3", "-m", "fastdeploy.entrypoints.openai.api_server"],
            args=[*flags(options), *self.args],
            env={"FD_LOG_DIR": f"{site.scratch}/log", "FD_MODEL_SOURCE": "HUGGINGFACE"},
        )
