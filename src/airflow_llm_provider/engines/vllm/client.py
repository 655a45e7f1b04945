"""vLLM's client uses OpenAI's routes, and adds gauges, a tokenizer, adapters, log-likelihoods and scores."""

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import msgspec
from msgspec.structs import replace

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.protocols.metrics import GaugeNames
from airflow_llm_provider.protocols.openai import OpenAIClient
from airflow_llm_provider.protocols.usage import Usage
from airflow_llm_provider.types import Answer, Endpoint, EngineInfo, Load, Request, TokenLogprob, is_token_ids

_GAUGES = GaugeNames(
    running="vllm:num_requests_running",
    waiting="vllm:num_requests_waiting",
    cache_usage="vllm:kv_cache_usage_perc",
    tokens=("vllm:generation_tokens_total", "vllm:prompt_tokens_total"),
    generated="vllm:generation_tokens_total",
)
_TEMPLATE_OPTIONS = ("chat_template_kwargs", "tools")
_AS_IDS = "return_tokens_as_token_ids"
# vLLM writes this in place of minus infinity.
_IMPOSSIBLE = -9999.0


class _Model(msgspec.Struct):
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: list[_Model]


class _Version(msgspec.Struct):
    version: str


class _Count(msgspec.Struct):
    count: int


class _Scored(msgspec.Struct):
    """One text's result. A classifier gives the label and ``probs``, and a reranker the score."""

    label: str | None = None
    probs: list[float | None] = []
    score: float | None = None


class _Scores(msgspec.Struct):
    data: tuple[_Scored]
    usage: Usage | None = None
    model: Any = None


class _Turns:
    """Lets only the requests for one model or adapter be in flight together, in the order in which they come."""

    def __init__(self) -> None:
        self._line, self._idle = asyncio.Lock(), asyncio.Event()
        self._name, self._in_flight = "", 0

    @asynccontextmanager
    async def of(self, name: str) -> AsyncIterator[None]:
        async with self._line:
            if self._in_flight and name != self._name:
                await self._idle.wait()
            self._name, self._in_flight = name, self._in_flight + 1
            self._idle.clear()
        try:
            yield
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._idle.set()


class VLLMClient(OpenAIClient):
    engine: Engine

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        # The CPU build applies one row's adapter to all the rows of a step.
        mixes_adapters = endpoint.accelerator == "cpu" and getattr(engine, "adapters", None)
        self._turns = _Turns() if mixes_adapters else None

    async def post(self, url: str, body: Any) -> tuple[bytes, Mapping[str, str]]:
        if self._turns is None:
            return await super().post(url, body)
        async with self._turns.of(body["model"]):
            return await super().post(url, body)

    def body(self, request: Request) -> dict[str, Any]:
        if self.endpoint.accelerator == "tpu":  # A row may bring sampling that the job's check hasn't seen.
            try:
                self.engine.check_accelerator("tpu", request.sampling)
            except InvalidJob as error:
                raise RowFailed("rejected", str(error)) from None
        body = super().body(request)
        body["model"] = body.pop("adapter", body["model"])
        return body

    async def info(self) -> EngineInfo:
        version = await self.get_json(f"{self.root}/version", _Version)
        models = await self.get_json(f"{self.api}/models", _Models)
        return EngineInfo(
            version=version.version if version else None,
            context_length=models.data[0].max_model_len if models and models.data else None,
        )

    async def load(self) -> Load | None:
        return _GAUGES.read(await self.http.get(f"{self.root}/metrics"))

    def default_probes(self) -> list[Request]:
        """A classifier or a reranker serves none of OpenAI's routes."""
        return [*super().default_probes(), Request.probe("classify", {})]

    async def count_tokens(self, request: Request) -> Answer:
        if is_token_ids(request.prompt):
            return Answer(prompt_tokens=len(request.prompt) + len(request.continuation or ()))
        if isinstance(request.prompt, str):
            body: dict[str, Any] = {"prompt": f"{request.prompt}{request.continuation or ''}"}
        elif request.prompt[0]["role"] == "query":
            # It can't count a pair. Apart, the two have at least as many special tokens as together.
            counted = [await self.count_tokens(Request(request.mode, text["content"], {})) for text in request.prompt]
            return Answer(prompt_tokens=sum(each.prompt_tokens or 0 for each in counted))
        else:
            in_template = {key: value for key, value in request.sampling.items() if key in _TEMPLATE_OPTIONS}
            body = {"messages": request.prompt, **in_template}
        reply, _ = await self.post_for(f"{self.root}/tokenize", {"model": self.model, **body}, _Count)
        return Answer(prompt_tokens=reply.count)

    async def loglikelihood(self, request: Request) -> Answer:
        """Score the continuation, whose tokens are those of the whole text that lie past the context's own length."""
        body = self.body(request) | {"echo": True, "max_tokens": 0, "temperature": 0}
        if isinstance(request.continuation, list):
            context: int | None = len(request.prompt)
            # Two tokens may have the same text, and one would then hide the other among the likeliest.
            body |= {"prompt": [*request.prompt, *request.continuation], "logprobs": 1, _AS_IDS: True}
        else:
            # A space at the context's end is tokenised with the word that follows it.
            context = (await self.count_tokens(Request("count_tokens", str(request.prompt).rstrip(), {}))).prompt_tokens
            body |= {"prompt": f"{request.prompt}{request.continuation}", "logprobs": 0}
        reply = await self.complete(self.routes["completion"], body)
        tokens = (reply.logprobs or [])[context : reply.prompt_tokens]
        scores = [token.logprob for token in tokens]
        finite = [score for score in scores if score is not None and score > _IMPOSSIBLE]
        if not scores or len(finite) < len(scores):
            problem = f"The engine gave no finite log-probability for {request.continuation!r}."
            raise RowFailed("invalid_output", problem, Answer().with_cost_of(reply))
        greedy = [all(map(_is_likeliest, tokens))] if body["logprobs"] else None
        return Answer(
            loglikelihoods=[sum(finite)],
            greedy=greedy,
            prompt_tokens=context,
            completion_tokens=len(finite),
            cached_tokens=reply.cached_tokens,
            call_tokens=reply.completion_tokens or None,  # It makes one token, although none is asked for.
            model=reply.model,
        )

    async def classify(self, request: Request) -> Answer:
        texts = {"input" if isinstance(request.prompt, str) else "messages": request.prompt}
        result, answer = await self._scored("classify", texts, request)
        return replace(answer, text=result.label, scores=_finite(result.probs, answer))

    async def rerank(self, request: Request) -> Answer:
        assert not isinstance(request.prompt, str)
        query, document = (message["content"] for message in request.prompt)
        result, answer = await self._scored("score", {"text_1": query, "text_2": document}, request)
        return replace(answer, score=_finite([result.score], answer)[0])

    async def _scored(self, route: str, texts: dict[str, Any], request: Request) -> tuple[_Scored, Answer]:
        body = {"model": request.sampling.get("adapter", self.model), **texts, **request.sampling.get("extra_body", {})}
        reply, _ = await self.post_for(f"{self.root}/{route}", body, _Scores)
        return reply.data[0], Answer(
            prompt_tokens=reply.usage.read_tokens() if reply.usage else None, model=reply.model
        )


def _finite(scores: list[float | None], billed: Answer) -> list[float]:
    if not scores or None in scores:
        raise RowFailed("invalid_output", "The engine gave no score, or one that is not a finite number.", billed)
    return [score for score in scores if score is not None]


def _is_likeliest(token: TokenLogprob) -> bool:
    return all(other.logprob is None or other.logprob <= (token.logprob or 0) for other in token.top)
