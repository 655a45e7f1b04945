"""An Azure ML online endpoint. The bodies are its scoring script's, and most failures come under status 200."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

import msgspec

from airflow_llm_provider.engines import AzureML, Engine
from airflow_llm_provider.errors import EngineRefused, RowFailed
from airflow_llm_provider.models.tokenizer import Tokenizer
from airflow_llm_provider.types import Answer, Endpoint, Request
from airflow_llm_provider.wire.http import HttpClient, decode
from airflow_llm_provider.wire.supplied import cut_at_stop, prompt_ids, prompt_text, with_tokenizer

log = logging.getLogger(__name__)

_CATALOGUE_BODY = {"input_data": {"input_string": "${inputs}", "parameters": "${parameters}"}}
_CATALOGUE_PATHS = ("0.0", "0", "output")
_NOT_PARAMETERS = ("chat_template_kwargs", "extra_body", "max_tokens")


class AzureMLClient(HttpClient):
    engine: AzureML
    health_path = "/"

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        address = urlsplit(self.root)
        self._url = address._replace(path=address.path or "/score").geturl()
        # A GET on the scoring URL would run the script.
        self.root = f"{address.scheme}://{address.netloc}"
        if self.engine.deployment:
            self.set_header("azureml-model-deployment", self.engine.deployment)
        if unsent := self.engine.unsent_defaults():
            log.warning("AzureML's body has no place for %s, so the scoring script decides.", " or ".join(unsent))

    async def probe(self) -> None:
        """A deployment takes either text or messages, and without ``task`` we don't know which."""
        one_token = {"max_tokens": 1, "temperature": 0}
        if not self.engine.takes_messages("completion"):
            try:
                await self._ask("Hello", one_token)
                return
            except RowFailed:
                if not self.engine.takes_messages("chat"):
                    raise
        await self._ask([{"role": "user", "content": "Hello"}], one_token)

    async def send(self, request: Request) -> Answer:
        prompt = request.prompt
        if self.engine.needs_tokenizer(request.mode):
            prompt = await with_tokenizer(self.engine, self.endpoint, lambda it: prompt_text(it, request))
        answer = Answer(text=await self._ask(prompt, request.sampling))
        # An endpoint's ``model`` is only a label, so nothing is counted unless a tokenizer is named.
        if self.engine.tokenizer:
            answer = await with_tokenizer(self.engine, self.endpoint, lambda it: _counted(it, request, answer))
        return cut_at_stop(answer, request)

    def failure(self, status: int, message: str, headers: Mapping[str, str]) -> Exception:
        if status == 424:  # The front end's word for any failure of the container.
            inner = headers.get("ms-azureml-model-error-statuscode", "")
            message = f"{headers.get('ms-azureml-model-error-reason', '')} {message}".strip()
            status = int(inner) if inner.isdecimal() else 500
        elif status == 404:
            return EngineRefused(
                f"{self._url} has no such deployment, or none with traffic (HTTP 404: {message}). "
                "Check the URL and AzureML(deployment=...)."
            )
        return super().failure(status, message, headers)

    async def _ask(self, prompt: object, sampling: Mapping[str, Any]) -> str:
        parameters = {name: value for name, value in sampling.items() if name not in _NOT_PARAMETERS}
        parameters |= {"do_sample": sampling.get("temperature", 1) > 0, "return_full_text": False}
        if "max_tokens" in sampling:
            parameters["max_new_tokens"] = sampling["max_tokens"]
        values = {
            **sampling,
            "prompt": prompt,
            "messages": prompt,
            "inputs": [prompt] if isinstance(prompt, str) else prompt,
            "parameters": parameters | sampling.get("extra_body", {}),
        }
        data, _ = await self.post(self._url, _filled(self.engine.body or _CATALOGUE_BODY, values))
        return self._text(decode(data, object))

    def _text(self, reply: Any) -> str:
        if isinstance(reply, str):  # A script that returns JSON text has it encoded twice.
            with suppress(RowFailed):
                reply = inner if isinstance(inner := decode(reply.encode(), object), dict | list) else reply
        if isinstance(reply, dict) and reply.get("error"):
            raise self.failure(400, f"The scoring script failed: {reply['error']} {reply.get('exception', '')}", {})
        if reply == {}:
            raise RowFailed("rejected", "The endpoint's content safety blocked this prompt.")
        if reply in ([{"0": None}], {"output": None}):
            raise RowFailed("rejected", "The endpoint's engine refused this prompt, and doesn't say why.")
        path = self.engine.response_path
        for found in (_at(reply, one) for one in (_CATALOGUE_PATHS if path is None else [path])):
            if isinstance(found, str):
                return found
        raise RowFailed(
            "invalid_output",
            f"The reply has no text {f'at {path!r}' if path else 'where the catalogue puts it'}. "
            f"Say where it is with AzureML(response_path=...). The reply: {str(reply)[:300]}",
        )


def _filled(template: Any, values: Mapping[str, Any]) -> Any:
    """The template with its placeholders replaced. A key whose placeholder has no value is left out."""
    if isinstance(template, dict):
        filled = {key: _filled(value, values) for key, value in template.items()}
        return {key: value for key, value in filled.items() if value is not None or template[key] is None}
    if isinstance(template, list):
        return [_filled(item, values) for item in template]
    if isinstance(template, str) and (placeholder := re.fullmatch(r"\$\{(\w+)\}", template)):
        return values.get(placeholder[1])
    return template


def _at(value: Any, path: str) -> Any:
    for step in filter(None, path.split(".")):
        if isinstance(value, list):
            value = {str(index): item for index, item in enumerate(value)}
        value = value.get(step) if isinstance(value, dict) else None
    return value


def _counted(tokenizer: Tokenizer, request: Request, answer: Answer) -> Answer:
    made = tokenizer.encode(answer.text or "", add_special_tokens=False)
    prompt = prompt_ids(tokenizer, request)
    return msgspec.structs.replace(answer, prompt_tokens=len(prompt), completion_tokens=len(made))
