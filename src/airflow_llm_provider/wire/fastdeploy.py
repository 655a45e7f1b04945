"""FastDeploy 1.x: JSON in a tensor, over Triton's ``ModelStreamInfer``.

Prompts go as token ids. The server wraps any text in its chat template, may cut it, and refuses a system message.
"""

from __future__ import annotations

import re
import uuid
from contextlib import aclosing
from typing import Any

import msgspec

from airflow_llm_provider.engines import Engine, FastDeploy
from airflow_llm_provider.errors import EngineRefused, Overloaded, RowFailed
from airflow_llm_provider.runtimes import Remote
from airflow_llm_provider.types import About, Answer, Endpoint, Load, Request
from airflow_llm_provider.wire.fastdeploy2 import MetricsPage
from airflow_llm_provider.wire.http import decode
from airflow_llm_provider.wire.rpc import RpcClient
from airflow_llm_provider.wire.supplied import cut_at_stop, prompt_ids, with_tokenizer

_NAMES = {
    "max_tokens": "max_dec_len",
    "temperature": "temperature",
    "top_p": "topp",
    "seed": "infer_seed",
    "repetition_penalty": "penalty_score",
    "frequency_penalty": "frequency_score",
    "presence_penalty": "presence_score",
}
_GAUGE = re.compile(r"^inference_server_metrics\{(\w+)=[^}]*\} ([\d.e+]+)$", re.MULTILINE)


class _Chunk(msgspec.Struct):
    is_end: int = 0
    send_idx: int | None = None
    token: str = ""
    tokens_all: str | None = None
    tokens_all_num: int | None = None
    #: A text, or a list of complaints.
    error_msg: Any = None


class FastDeployClient(RpcClient):
    service = "inference.GRPCInferenceService"
    engine: FastDeploy

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self._metrics = MetricsPage(self.engine, endpoint)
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

    async def about(self) -> About:
        engine, version = self.engine, f"Triton {(await self.call('ServerMetadata')).version}"
        if isinstance(engine.runtime, Remote):
            return About(version=version)
        most = engine.batch_size + engine.max_cached_tasks
        return About(version=version, context_length=engine.max_seq_len, max_requests=most)

    async def load(self) -> Load | None:
        found = {name: float(value) for name, value in _GAUGE.findall((await self._metrics.read()).decode())}
        if not found.get("max_block_num"):
            return None
        running = int(found.get("batch_size", 0))
        free = found.get("block_num", 0) / found["max_block_num"]
        # It doesn't export its queue's length.
        return Load(running=running, waiting=max(self._in_flight - running, 0), cache_usage=1 - free)

    async def send(self, request: Request) -> Answer:
        prompt = await with_tokenizer(self.engine, self.endpoint, lambda it: prompt_ids(it, request))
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
        """The text, and the number of its tokens."""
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
    passing = re.search("Unexcepted|Error happend|already exists in the current batch", message)
    return RowFailed("unavailable" if passing else "rejected", message)
