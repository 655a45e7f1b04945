"""llama.cpp's server has OpenAI's routes, and adds gauges and a tokenizer."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import msgspec

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flag_value, flags
from airflow_llm_provider.errors import InvalidJob, SuspectedRefusal, WouldMixResults
from airflow_llm_provider.models.weights import identify
from airflow_llm_provider.protocols.metrics import GaugeNames
from airflow_llm_provider.protocols.openai import OPEN_SAMPLING, OPENAI_SAMPLING, OpenAIClient
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.types import Accelerator, Answer, Endpoint, EngineInfo, Launch, Load, Placement, Request


@dataclass(kw_only=True)
class LlamaCpp(Engine):
    """``llama-server``. ``model`` is a GGUF file, a folder that holds one, or a repository of them on the Hub.

    :param file: The GGUF file within the folder or the repository.
    :param context_length: Tokens of prompt and answer together, for each request.
    :param slots: The most requests that it works on at once.
    :param embeddings: Serve embeddings, and nothing else.
    """

    kind = "llamacpp"
    modes = frozenset({"chat", "completion", "embedding"})
    sampling = (OPENAI_SAMPLING | OPEN_SAMPLING) - {"reasoning_effort"}
    features = frozenset({"response_schema", "truncate_column", "image_columns"})
    images: ClassVar[Mapping[Accelerator, str]] = {
        "gpu": "ghcr.io/ggml-org/llama.cpp:server-cuda",
        "cpu": "ghcr.io/ggml-org/llama.cpp:server",
    }
    install_hint = "install llama.cpp with conda or Homebrew, or use runtime=Docker()"
    takes_api_key = True
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        **Engine.reserved_flags,
        **dict.fromkeys(("-m", "--model"), "model"),
        **dict.fromkeys(("-c", "--ctx-size"), "context_length"),
        **dict.fromkeys(("-np", "--parallel"), "slots"),
    }

    file: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    context_length: int = 4096
    slots: int = 8
    embeddings: bool = False

    def client(self, endpoint: Endpoint) -> LlamaCppClient:
        return LlamaCppClient(self, endpoint)

    def launch(self, placement: Placement) -> Launch:
        weights: dict[str, object] = {"--hf-repo": placement.model, "--hf-file": self.file}
        if os.path.isabs(placement.model) or os.path.exists(placement.model):
            weights = {"--model": os.path.join(placement.model, self.file) if self.file else placement.model}
        # An input to embed must fit into one step.
        step = self.context_length if self.embeddings else None
        # Without the driver it would hold the GPUs and run on the CPU. Given their names, it exits instead.
        on_cuda = placement.accelerator == "gpu" and "cuda" in (placement.image or "")
        named = on_cuda and flag_value(self.args, "--device", "-dev") is None
        options = {
            **weights,
            "--host": placement.host,
            "--port": placement.port,
            # It divides the context among the slots.
            "--ctx-size": self.context_length * self.slots,
            "--parallel": self.slots,
            # A waiting request holds a thread too, and without one its gauges don't count it.
            "--threads-http": 4 * self.slots + 32,
            "--embeddings": self.embeddings,
            "--batch-size": step,
            "--ubatch-size": step,
            "--metrics": True,
            "--device": ",".join(f"CUDA{n}" for n in range(placement.tensor_parallel)) if named else None,
        }
        # The makers' images keep it off PATH.
        return Launch(
            program=["/app/llama-server" if "ggml-org/" in (placement.image or "") else "llama-server"],
            args=[*flags(options), *self.args],
            env={"LLAMA_API_KEY": placement.api_key},
        )

    def prepare(self, deployment: Deployment) -> Engine:
        """It takes a repository's newest commit, whichever the destination has stayed at."""
        newest = deployment.revision and identify(deployment.model, None, deployment.hub_token, None)
        if newest and newest != deployment.revision:
            raise WouldMixResults(
                f"The results so far are from {self.model} at {deployment.revision}, but llama.cpp can only load the "
                f"newest commit, {newest}. Give the job a new destination. To keep the weights fixed from now on, "
                "download the GGUF file, and name that as the model."
            )
        return self

    def check(self) -> None:
        super().check()
        if ignored := sorted(self.chosen().keys() & {"revision", "tokenizer"}):
            raise InvalidJob(f"LlamaCpp would ignore {', '.join(ignored)}. Leave that out, and name a GGUF file.")
        if "--context-shift" in self.args:
            raise InvalidJob("With --context-shift, llama.cpp would drop part of a prompt unsaid. Leave it out.")

    def check_launch(self, command: Sequence[str] | None) -> None:
        if not self.file and (os.path.isdir(self.model) or "://" in str(self.model)):
            raise InvalidJob(f"{self.model} is a folder. Name the GGUF file in it with LlamaCpp(file=...).")


_GAUGES = GaugeNames(
    running="llamacpp:requests_processing", waiting="llamacpp:requests_deferred", tokens=("llamacpp:n_decode_total",)
)


class _Slot(msgspec.Struct):
    n_ctx: int | None = None


class _Properties(msgspec.Struct):
    build_info: str | None = None
    default_generation_settings: _Slot = msgspec.field(default_factory=_Slot)


class _Prompt(msgspec.Struct):
    prompt: str


class _Tokens(msgspec.Struct):
    tokens: list[int]


class LlamaCppClient(OpenAIClient):
    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        # Each open connection holds one of its few threads. Reading the gauges would keep the idle ones open in turn,
        # and requests on any further connection would wait for ever.
        self.http.set_header("Connection", "close")

    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        if "repetition_penalty" in body:
            body["repeat_penalty"] = body.pop("repetition_penalty")
        if request.mode == "completion" and (wanted := body.pop("response_format", None)):
            body["json_schema"] = wanted.get("json_schema", {}).get("schema", {"type": "object"})
        if body.get("logprobs") is not False and "logprobs" in body:
            # It sends none at all unless at least one alternative is asked for.
            key = "top_logprobs" if request.mode == "chat" else "logprobs"
            body[key] = body.get(key) or 1
        # Unless told otherwise, it samples from the likeliest tokens only.
        return body if request.mode == "embedding" else {"top_k": 0, "top_p": 1, "min_p": 0, **body}

    async def info(self) -> EngineInfo:
        found = await self.get_json(f"{self.root}/props", _Properties) or _Properties()
        return EngineInfo(version=found.build_info, context_length=found.default_generation_settings.n_ctx)

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.http.get(f"{self.root}/metrics"))

    async def count_tokens(self, request: Request) -> Answer:
        text = request.prompt
        if not isinstance(text, str):
            body = self.body(Request("chat", text, request.sampling))
            text = (await self.post_for(f"{self.root}/apply-template", body, _Prompt))[0].prompt
        counted, _ = await self.post_for(f"{self.root}/tokenize", {"content": text, "add_special": True}, _Tokens)
        return Answer(prompt_tokens=len(counted.tokens))

    def failure(self, reply: ErrorReply) -> Exception:
        if reply.status == 501:
            return SuspectedRefusal(
                f"{self.root} doesn't serve this mode ({reply.message}). See LlamaCpp(embeddings=...).",
                said=f"{reply.label}: {reply.message}",
            )
        return super().failure(reply)
