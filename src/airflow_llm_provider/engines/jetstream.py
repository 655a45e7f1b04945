"""Google's JetStream, which runs on JAX and is spoken to over gRPC."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine
from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.protocols.grpc import GrpcClient, descriptors
from airflow_llm_provider.types import Answer, Endpoint, Launch, Placement, Request

_MAXTEXT_PORT = 9000
_MAXTEXT_ONLY = frozenset({"config", "model_name", "checkpoint", "per_device_batch_size"})
_SET_AT_LAUNCH = ("temperature", "top_p", "top_k")


@dataclass(kw_only=True)
class JetStream(Engine):
    """MaxText's JetStream server, or one of your own. ``model`` names the tokenizer and its chat template.

    For a server that is your own or remote, the lengths and the sampling say how it is set up.

    :param server: ``own`` runs the runtime's ``command`` with only ``args``, and ``JETSTREAM_*`` variables.
    :param port: The port of your own server, if it can't take the one in ``JETSTREAM_PORT``.
    :param config: MaxText's configuration file.
    :param model_name: MaxText's name for the architecture, such as ``llama3.1-8b``.
    :param checkpoint: The weights, converted for MaxText: its ``load_parameters_path``.
    :param per_device_batch_size: Requests that each chip works on at once.
    :param max_prefill_length: The longest prompt. For MaxText 1024 by default, and otherwise required.
    :param max_target_length: ``max_prefill_length`` and the longest answer. By default 1024 more than that.
    :param temperature: For every request. A job's sampling must agree with it, and with ``top_p`` and ``top_k``.
    :param top_p: For every request.
    :param top_k: For every request.
    """

    kind = "jetstream"
    sampling = frozenset({"chat_template_kwargs", "max_tokens", "stop", *_SET_AT_LAUNCH})
    accelerators = frozenset({"tpu", "gpu", "cpu"})
    install_hint = "install MaxText, and the JetStream commit that it pins"
    exposed = True
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        "max-prefill-predict-length": "max_prefill_length",
        "max-target-length": "max_target_length",
        "decode-sampling-strategy": "temperature",
        "decode-sampling-temperature": "temperature",
        "decode-sampling-nucleus-p": "top_p",
        "decode-sampling-top-k": "top_k",
        "load-parameters-path": "checkpoint",
        "model-name": "model_name",
    }
    remote_options = frozenset({"max_prefill_length", "max_target_length", *_SET_AT_LAUNCH})

    server: Literal["maxtext", "own"] = "maxtext"
    port: int | None = None
    config: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    model_name: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    checkpoint: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    per_device_batch_size: float | None = None
    max_prefill_length: int | None = None
    max_target_length: int | None = None
    temperature: float = field(default=0, metadata=CHANGES_ANSWERS)
    top_p: float | None = field(default=None, metadata=CHANGES_ANSWERS)
    top_k: int | None = field(default=None, metadata=CHANGES_ANSWERS)

    @property
    def longest_prompt(self) -> int:
        return self.max_prefill_length or 1024

    @property
    def longest_answer(self) -> int:
        return self.max_target_length - self.longest_prompt if self.max_target_length else 1024

    def fixed_port(self) -> int | None:
        return _MAXTEXT_PORT if self.server == "maxtext" else self.port

    def client(self, endpoint: Endpoint) -> JetStreamClient:
        return JetStreamClient(self, endpoint)

    def further_models(self) -> list[str]:
        return [*super().further_models(), *filter(None, [self.checkpoint])]

    def launch(self, placement: Placement) -> Launch:
        if self.server == "own":
            where = {
                "JETSTREAM_HOST": placement.host,
                "JETSTREAM_PORT": str(placement.port),
                "JETSTREAM_MODEL": placement.model,
            }
            return Launch(program=[], args=self.args, env=where)
        options = {
            "model_name": self.model_name,
            "load_parameters_path": self.checkpoint,
            "tokenizer_type": "huggingface",
            "tokenizer_path": self.tokenizer or placement.model,
            "per_device_batch_size": self.per_device_batch_size,
            "max_prefill_predict_length": self.longest_prompt,
            "max_target_length": self.longest_prompt + self.longest_answer,
            "ici_fsdp_parallelism": 1,
            "ici_tensor_parallelism": placement.tensor_parallel,
            "decode_sampling_strategy": self._strategy(),
            "decode_sampling_temperature": self.temperature or None,
            "decode_sampling_nucleus_p": self.top_p,
            "decode_sampling_top_k": self.top_k,
        }
        theirs = {argument.partition("=")[0] for argument in self.args}
        ours = [f"{key}={value}" for key, value in options.items() if value is not None and key not in theirs]
        return Launch(
            program=["python3", "-m", "maxtext.inference.maxengine.maxengine_server"],
            args=[*filter(None, [self.config]), *ours, *self.args],
        )

    def needs_tokenizer(self, mode: str) -> bool:
        return True

    def check(self) -> None:
        super().check()
        descriptors()
        if self.longest_answer < 1:
            raise InvalidJob(f"JetStream needs max_target_length above max_prefill_length ({self.longest_prompt}).")
        if not self.temperature and (self.top_p or self.top_k):
            raise InvalidJob("JetStream would ignore top_p and top_k at temperature 0. Give it a temperature too.")

    def check_existing(self) -> None:
        super().check_existing()
        self._require_prompt_limit()

    def check_launch(self, command: Sequence[str] | None) -> None:
        if self.server == "own":
            self._require_prompt_limit()
            if not command:
                raise InvalidJob("JetStream(server='own') needs your server's command, as in Process(command=[...]).")
            if ignored := sorted(self.chosen().keys() & _MAXTEXT_ONLY):
                raise InvalidJob(f"Only MaxText's server takes {', '.join(ignored)}. Give yours its options in args.")
        elif self.port:
            raise InvalidJob(f"MaxText's server always listens on {_MAXTEXT_PORT}. Leave port out.")
        elif not (command or self.config or (self.model_name and self.checkpoint)):
            raise InvalidJob("JetStream needs model_name and checkpoint, or MaxText would answer with random weights.")

    def check_sampling(self, mode: str, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        for name in _SET_AT_LAUNCH:
            if name in sampling and sampling[name] != getattr(self, name):
                raise InvalidJob(
                    f"JetStream sets {name} when it starts, to {getattr(self, name)}, but the job's sampling has "
                    f"{sampling[name]}. Give JetStream({name}=...) and sampling the same value."
                )
        if sampling.get("max_tokens", 0) > self.longest_answer:
            raise InvalidJob(
                f"JetStream has room for answers of {self.longest_answer} tokens, but max_tokens is "
                f"{sampling['max_tokens']}. Lower that, or raise max_target_length."
            )

    def _require_prompt_limit(self) -> None:
        if self.max_prefill_length is None:
            raise InvalidJob(
                "JetStream silently drops the beginning of a prompt that is too long, and doesn't tell its limit. "
                "Give max_prefill_length as the server has it."
            )

    def _strategy(self) -> str:
        if not self.temperature:
            return "greedy"
        if self.top_p:
            return "composite" if self.top_k else "nucleus"
        return "topk" if self.top_k else "weighted"


class JetStreamClient(GrpcClient):
    """Sends token ids. Given text, the server would read a chat template's special tokens as plain words."""

    service = "jetstream_proto.Orchestrator"
    engine: JetStream

    async def says_ready(self) -> bool:
        return bool((await self.call("HealthCheck")).is_live)

    async def send(self, request: Request) -> Answer:
        tokenizer, prompt = await self.with_tokenizer(lambda it: (it, it.prompt_ids(request)))
        # Every release can put the BOS token first, and only some can be told not to.
        has_bos = prompt[0] == tokenizer.bos_id
        ids = prompt[1:] if has_bos else prompt
        if len(ids) + 1 > self.engine.longest_prompt:
            raise RowFailed(
                "too_long",
                f"The prompt has {len(ids) + 1} tokens with its BOS, and JetStream would keep only the last "
                f"{self.engine.longest_prompt}. Shorten it, or raise max_prefill_length.",
            )
        most = request.sampling.get("max_tokens", self.engine.longest_answer)
        made: list[int] = []
        # The server goes on with an abandoned request, so hanging up at a stop string would only hide its queue.
        async with aclosing(self.stream("Decode", max_tokens=most, tokens={"ids": ids}, has_bos=not has_bos)) as chunks:
            async for chunk in chunks:
                for sample in chunk.content.samples[:1]:
                    made += sample.ids[: most + 1 - len(made)]
        # Later releases send one token more than was asked for, and the end token too, which has no text.
        del made[most:]
        if min(made, default=0) < 0:
            problem = f"JetStream sent the token id {min(made)}, which no tokenizer has."
            raise RowFailed("invalid_output", problem, Answer(prompt_tokens=len(prompt), completion_tokens=len(made)))
        cut_off = len(made) == most and tokenizer.special_ids.isdisjoint(made[-1:])
        answer = Answer(
            text=tokenizer.decode(made, after=prompt),
            finish_reason="length" if cut_off else "stop",
            prompt_tokens=len(prompt),
            completion_tokens=len(made),
        )
        return cut_at_stop(answer, request)
