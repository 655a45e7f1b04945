"""FastDeploy 1.x, which runs inside Triton."""

from __future__ import annotations

import os
import re
import uuid
from collections.abc import Mapping
from contextlib import aclosing
from typing import Any, ClassVar

import msgspec

from airflow_llm_provider.engines.base import Engine, flags
from airflow_llm_provider.engines.fastdeploy.options import FastDeployOptions
from airflow_llm_provider.errors import EngineRefused, InvalidJob, Overloaded, RowFailed
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.protocols.connections import Connections
from airflow_llm_provider.protocols.decoding import decode
from airflow_llm_provider.protocols.grpc import GrpcClient, descriptors
from airflow_llm_provider.types import Accelerator, Answer, Endpoint, EngineInfo, Launch, Load, Placement, Request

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
_NAMES = {
    "max_tokens": "max_dec_len",
    "temperature": "temperature",
    "top_p": "topp",
    "seed": "infer_seed",
    "repetition_penalty": "penalty_score",
    "frequency_penalty": "frequency_score",
    "presence_penalty": "presence_score",
}
_GAUGE = re.compile(r"^inference_server_metrics\{(\w+)=[^}]*\} (\d+(?:\.\d+)?(?:e\+\d\d?)?)$", re.MULTILINE)


class FastDeploy1(FastDeployOptions):
    images: ClassVar[Mapping[Accelerator, str]] = {
        "gpu": "registry.baidubce.com/paddlepaddle/fastdeploy:llm-serving-cuda123-cudnn9-v1.2"
    }

    def client(self, endpoint: Endpoint) -> TritonClient:
        return TritonClient(self, endpoint)

    def needs_tokenizer(self, mode: str) -> bool:
        return True

    def check(self) -> None:
        super().check()
        descriptors()
        if self.batch_size > 256:
            raise InvalidJob(f"FastDeploy takes a batch_size of at most 256, not {self.batch_size}.")

    def check_sampling(self, mode: str, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        if sampling.get("max_tokens", 0) > self.max_dec_len:
            raise InvalidJob(
                f"FastDeploy would refuse every row: max_tokens is {sampling['max_tokens']}, and its max_dec_len "
                f"only {self.max_dec_len}. Lower the one, or raise the other."
            )

    def launch(self, placement: Placement) -> Launch:
        metrics, health, push, queue = range(placement.spare_port, placement.spare_port + self.spare_ports)
        # What a killed engine left in shared memory must not be taken for this one's.
        unique = uuid.uuid4().hex[:12]
        options = {
            "--model-repository": os.path.abspath(self.model_repository),
            "--allow-http": "false",
            "--grpc-address": placement.host,
            "--grpc-port": placement.port,
            "--metrics-address": placement.host,
            "--metrics-port": metrics,
            "--pinned-memory-pool-byte-size": 0,
            "--backend-config": f"python,shm-region-prefix-name=airflow_llm_{unique}_",
        }
        pools = [f"--cuda-memory-pool-byte-size={rank}:0" for rank in range(len(placement.devices))]
        settings = {
            "FASTDEPLOY_SCRATCH": placement.scratch,
            "MODEL_DIR": os.path.abspath(placement.model),
            "MP_NUM": placement.tensor_parallel,
            "MAX_SEQ_LEN": self.max_seq_len,
            "MAX_DEC_LEN": min(self.max_dec_len, self.max_seq_len),
            "BATCH_SIZE": self.batch_size,
            "BLOCK_BS": self.block_bs,
            "MAX_CACHED_TASK_NUM": self.max_cached_tasks,
            "DTYPE": self.dtype,
            "USE_CACHE_KV_INT8": int(self.cache_int8),
            "SHM_UUID": unique,
            # Its ports had two sets of names. Without the push port, it makes no queue even for gRPC.
            **dict.fromkeys(("GRPC_PORT", "SERVICE_GRPC_PORT"), placement.port),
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


class _Chunk(msgspec.Struct):
    is_end: int = 0
    send_idx: int | None = None
    token: str = ""
    tokens_all: str | None = None
    tokens_all_num: int | None = None
    #: A text, or a list of complaints.
    error_msg: Any = None


class TritonClient(GrpcClient):
    """Sends JSON in a tensor, over Triton's ``ModelStreamInfer``.

    Prompts go as token ids. The server wraps any text in its chat template, may cut it, and refuses a system message.
    """

    service = "inference.GRPCInferenceService"
    engine: FastDeployOptions

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self._metrics = Connections({}, proxy=endpoint.proxy)
        self._in_flight = 0
        self._model_died = False

    async def close(self) -> None:
        await self._metrics.close()
        await super().close()

    async def says_ready(self) -> bool:
        # Triton goes on calling a model ready whose process is dead.
        if self._model_died:
            await self.probe()
            self._model_died = False
        return bool((await self.call("ModelReady", name="model")).ready)

    async def info(self) -> EngineInfo:
        engine, version = self.engine, f"Triton {(await self.call('ServerMetadata')).version}"
        if not self.endpoint.launched:
            return EngineInfo(version=version)
        most = engine.batch_size + engine.max_cached_tasks
        return EngineInfo(version=version, context_length=engine.max_seq_len, max_requests=most)

    async def load(self) -> Load | None:
        page = await self._metrics.get(url) if (url := self.engine.metrics_page(self.endpoint)) else None
        found = {name: float(value) for name, value in _GAUGE.findall((page or b"").decode(errors="replace"))}
        if not found.get("max_block_num"):
            return None
        running = int(found.get("batch_size", 0))
        free = found.get("block_num", 0) / found["max_block_num"]
        # It doesn't export its queue's length.
        return Load(running=running, waiting=max(self._in_flight - running, 0), cache_usage=1 - free)

    async def send(self, request: Request) -> Answer:
        prompt = await self.with_tokenizer(lambda it: it.prompt_ids(request))
        options = {"temperature": 1, "topp": 1} | {
            _NAMES[name]: value for name, value in request.sampling.items() if name in _NAMES
        }
        if options["temperature"] == 0:  # It divides by the temperature. A nucleus of 0 holds only the best token.
            options |= {"temperature": 1, "topp": 0}
        task = {**options, **request.sampling.get("extra_body", {}), "input_ids": prompt, "enable_text_truncate": 0}
        self._in_flight += 1
        try:
            text, made = await self._infer(task)
        finally:
            self._in_flight -= 1
        room = options.get("max_dec_len")
        answer = Answer(
            text=text,
            finish_reason=("length" if made >= room else "stop") if made and room else None,
            prompt_tokens=len(prompt),
            completion_tokens=made,
        )
        return cut_at_stop(answer, request)

    async def _infer(self, task: dict[str, Any]) -> tuple[str, int | None]:
        """Return the text, and the number of its tokens."""
        name = uuid.uuid4().hex
        element = msgspec.json.encode([{**task, "req_id": name}])
        replies = self.stream(
            "ModelStreamInfer",
            model_name="model",
            id=name,
            inputs=[{"name": "IN", "datatype": "BYTES", "shape": [1]}],
            outputs=[{"name": "OUT"}],
            raw_inputs=[len(element).to_bytes(4, "little") + element],
        )
        text = ""
        async with aclosing(replies):
            async for reply in replies:
                if reply.error_message:
                    raise self._triton_failure(reply.error_message)
                for output in reply.result.raw_outputs:
                    # An answer's chunk comes in a list, and an error bare.
                    element = output[4:] if output[4:5] == b"[" else b"[%b]" % output[4:]
                    for chunk in decode(element, list[_Chunk]):
                        if chunk.error_msg:
                            raise _refusal(str(chunk.error_msg))
                        text += chunk.token
                        if chunk.is_end:
                            counted = None if chunk.send_idx is None else chunk.send_idx + 1
                            return chunk.tokens_all or text, chunk.tokens_all_num or counted
        raise RowFailed("unavailable", "The stream ended before the answer did.")

    def _triton_failure(self, message: str) -> Exception:
        if "is not found" in message:
            return EngineRefused(f"The Triton server at {self.endpoint.url} doesn't run FastDeploy: {message}")
        if "is not healthy" in message:
            self._model_died = True
        elif "Failed to process the request" in message:
            return RowFailed("rejected", message)
        return RowFailed("unavailable", message)


def _refusal(message: str) -> RowFailed:
    """Every refusal has the same code, so only its words tell them apart."""
    if message.startswith("cached task num"):
        return Overloaded(message)
    if re.search("Input text is too long|limit MAX_SEQ_LEN|required resources", message):
        return RowFailed("too_long", message)
    transient = re.search("Unexcepted|Error happend|already exists in the current batch", message)
    return RowFailed("unavailable" if transient else "rejected", message)
