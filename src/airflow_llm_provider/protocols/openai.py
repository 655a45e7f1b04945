"""OpenAI's chat, completion, embedding and transcription routes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import Any

import msgspec

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.protocols.client import Served
from airflow_llm_provider.protocols.http import Form, HttpClient
from airflow_llm_provider.protocols.openai_embeddings import read_embeddings
from airflow_llm_provider.protocols.strict import with_strict
from airflow_llm_provider.protocols.usage import Usage
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, Endpoint, Request

OPENAI_SAMPLING = frozenset(
    {"max_tokens", "temperature", "top_p", "stop", "seed", "frequency_penalty", "presence_penalty", "logit_bias"}
    | {"logprobs", "top_logprobs", "tools", "tool_choice", "response_format", "reasoning_effort", "extra_body"}
)
#: These options are not OpenAI's, but are common among the open engines.
OPEN_SAMPLING = frozenset({"chat_template_kwargs", "min_p", "repetition_penalty", "top_k"})

_ROUTES = {"chat": "/chat/completions", "completion": "/completions", "embedding": "/embeddings"}
_PROMPT_KEYS = {"chat": "messages", "completion": "prompt", "loglikelihood": "prompt", "embedding": "input"}
# OpenAI tells the format of a recording by the ending of its name.
_AUDIO_FORMATS = {
    "wav": rb"RIFF....WAVE",
    "flac": rb"fLaC",
    "ogg": rb"OggS",
    "mp3": rb"ID3|\xff[\xe2-\xe7\xf2-\xf7\xfa-\xff]",
    "mp4": rb"....ftyp",
    "webm": rb"\x1aE\xdf\xa3",
}


def request_body(model: str, request: Request) -> dict[str, Any]:
    """Make the body for the chat, the completion or the embedding route."""
    body = {"model": model, _PROMPT_KEYS[request.mode]: request.prompt, **request.sampling}
    if body.get("temperature") == "default":
        del body["temperature"]
    if request.mode == "completion" and body.pop("logprobs", False):
        body["logprobs"] = body.pop("top_logprobs", 0)
    if request.mode == "embedding":
        body["encoding_format"] = "base64"
    if "response_format" in body:
        body["response_format"] = with_strict(body["response_format"], model)
    body.update(body.pop("extra_body", ()))
    return body


class _Transcription(msgspec.Struct):
    text: str
    usage: Usage | None = None
    model: Any = None


class OpenAIClient(HttpClient):
    """The client for OpenAI's routes. The endpoint's URL may be the server's root or its ``/v1``."""

    def __init__(self, engine: Served, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        self.api = self.api_url(re.sub("(/chat)?/completions$|/embeddings$|/audio/transcriptions$", "", self.root))
        self.root = self.api.removesuffix("/v1")
        self.routes = {mode: self.api + route for mode, route in _ROUTES.items()}
        self.model = str(engine.model)

    def api_url(self, url: str) -> str:
        """Return the URL that the routes are below."""
        return url if re.search(r"/v\d\w*(/openai)?$", url) else f"{url}/v1"

    def body(self, request: Request) -> dict[str, Any]:
        return request_body(self.model, request)

    async def send(self, request: Request) -> Answer:
        return await self.complete(self.routes[request.mode], self.body(request))

    async def embedding(self, requests: Sequence[Request]) -> list[Answer]:
        return await self.embed(self.body(requests[0]), requests)

    async def embed(self, options: dict[str, Any], requests: Sequence[Request]) -> list[Answer]:
        body = options | {"input": [request.prompt for request in requests]}
        data, headers = await self.post(self.routes["embedding"], body)
        if isinstance(outcome := read_embeddings(data, headers, body), ErrorReply):
            raise self.failure(outcome)
        return outcome

    async def transcription(self, request: Request) -> Answer:
        assert not isinstance(request.prompt, str)
        audio, options = request.prompt[0]["content"], dict(request.sampling)
        ending = next((name for name, start in _AUDIO_FORMATS.items() if re.match(start, audio, re.DOTALL)), None)
        if ending is None:
            raise RowFailed("invalid_input", f"The audio is none of: {', '.join(_AUDIO_FORMATS)}.")
        if options.get("temperature") == "default":
            del options["temperature"]
        model, extra = options.pop("adapter", self.model), options.pop("extra_body", {})
        form = Form({"model": model, **options, **extra, "response_format": "json", "file": (f"audio.{ending}", audio)})
        reply, _ = await self.post_for(f"{self.api}/audio/transcriptions", form, _Transcription)
        return (reply.usage or Usage()).billed(text=reply.text, finish_reason="stop", model=reply.model)

    def default_probes(self) -> list[Request]:
        """A base model has no chat, and a model for embeddings or for speech has nothing else."""
        short = {"max_tokens": self.probe_tokens}
        modes = [mode for mode in (*_ROUTES, "transcription") if mode in self.engine.modes]
        return [Request.probe(mode, short if mode in ("chat", "completion") else {}) for mode in modes]
