"""An online endpoint of Azure Machine Learning. Its scoring script decides what requests and replies look like."""

from __future__ import annotations

import json
import logging
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal
from urllib.parse import urlsplit

import msgspec

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine
from airflow_llm_provider.errors import EngineRefused, InvalidJob, RowFailed, nearest
from airflow_llm_provider.protocols.client import cut_at_stop
from airflow_llm_provider.protocols.decoding import decode
from airflow_llm_provider.protocols.http import HttpClient
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, Endpoint, Request

if TYPE_CHECKING:
    from airflow_llm_provider.models.tokenizer import Tokenizer

log = logging.getLogger(__name__)

#: The catalogue's scoring script silently drops any option but these.
CATALOGUE_SAMPLING = frozenset({"frequency_penalty", "max_tokens", "presence_penalty", "temperature", "top_k", "top_p"})
_SENT_SAMPLING = CATALOGUE_SAMPLING | {"repetition_penalty", "seed"}
# Every job has these, asked for or not, so a script that has no use for them only earns a warning.
_JOB_DEFAULTS = {"temperature": 0, "max_tokens": 1024}
_PLACEHOLDERS = _SENT_SAMPLING | {"prompt", "messages", "parameters", "stop"}


@dataclass(kw_only=True)
class AzureML(Engine):
    """An existing online endpoint. It needs ``runtime=Remote(...)``, and is never created or deleted.

    :param deployment: The deployment to ask. Without it, the endpoint's traffic split decides.
    :param task: What a deployment from the model catalogue was made for. By default, what the job's mode suggests.
    :param body: The request for a scoring script of your own. A value such as ``"${prompt}"``, ``"${messages}"``,
        ``"${max_tokens}"`` or ``"${parameters}"`` is replaced as a whole.
    :param response_path: Where the answer is in the reply, such as ``"choices.0.text"``.
    """

    kind = "azureml"
    sampling = _SENT_SAMPLING | {"chat_template_kwargs", "extra_body", "stop"}
    accelerators = frozenset()
    remote_options = frozenset({"deployment", "task", "body", "response_path"})

    deployment: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    task: Literal["chat-completion", "text-generation"] | None = field(default=None, metadata=CHANGES_ANSWERS)
    body: dict[str, Any] | list[Any] | None = field(default=None, metadata=CHANGES_ANSWERS)
    response_path: str | None = field(default=None, metadata=CHANGES_ANSWERS)

    def client(self, endpoint: Endpoint) -> AzureMLClient:
        return AzureMLClient(self, endpoint)

    def takes_messages(self, mode: str) -> bool:
        """Whether the endpoint applies the chat template itself."""
        if self.body is not None:
            return "messages" in self._placeholders()
        return self.task == "chat-completion" if self.task else mode == "chat"

    def unsent_defaults(self) -> list[str]:
        """List those of a job's default sampling options that ``body`` has no place for."""
        if self.body is None or "parameters" in self._placeholders():
            return []
        return sorted(_JOB_DEFAULTS.keys() - self._placeholders())

    def needs_tokenizer(self, mode: str) -> bool:
        return mode == "chat" and not self.takes_messages(mode)

    def check(self) -> None:
        super().check()
        if self.body is None:
            return
        if self.task:
            raise InvalidJob("AzureML's task picks one of the catalogue's bodies. Give it task or body, not both.")
        for name in sorted(self._placeholders() - _PLACEHOLDERS):
            raise InvalidJob(f"AzureML's body has the unknown placeholder {name!r}. {nearest(name, _PLACEHOLDERS)}")
        if len(self._placeholders() & {"prompt", "messages"}) != 1:
            raise InvalidJob('AzureML\'s body needs either "${prompt}" or "${messages}", as a whole value.')

    def check_sampling(self, mode: str, sampling: Mapping[str, Any]) -> None:
        super().check_sampling(mode, sampling)
        if mode == "completion" and self.takes_messages(mode):
            raise InvalidJob("This AzureML deployment takes messages, so the job needs mode='chat'.")
        honoured = {"stop"} if self.takes_messages(mode) else {"stop", "chat_template_kwargs"}
        if self.body is None:
            honoured |= CATALOGUE_SAMPLING | {"extra_body"}
        elif "parameters" in self._placeholders():
            honoured |= _SENT_SAMPLING | {"extra_body"}
        honoured |= {name for name, default in _JOB_DEFAULTS.items() if sampling.get(name) == default}
        if ignored := sorted(sampling.keys() - honoured - self._placeholders()):
            raise InvalidJob(
                f"This AzureML deployment would not get the sampling option {', '.join(ignored)}. "
                "Leave that out, or give it a placeholder in AzureML(body=...)."
            )

    def _placeholders(self) -> set[str]:
        return set(re.findall(r'"\$\{(\w+)\}"', json.dumps(self.body)))


_CATALOGUE_BODY = {"input_data": {"input_string": "${inputs}", "parameters": "${parameters}"}}
_CATALOGUE_PATHS = ("0.0", "0", "output")
_NOT_PARAMETERS = ("chat_template_kwargs", "extra_body", "max_tokens")


class AzureMLClient(HttpClient):
    """Calls the scoring URL. Most of a script's failures come with status 200."""

    engine: AzureML
    health_path = "/"

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(engine, endpoint)
        address = urlsplit(self.root)
        self._url = address._replace(path=address.path or "/score").geturl()
        # A GET on the scoring URL would run the script.
        self.root = f"{address.scheme}://{address.netloc}"
        self._admitted = False
        if self.engine.deployment:
            self.http.set_header("azureml-model-deployment", self.engine.deployment)
        if unsent := self.engine.unsent_defaults():
            log.warning("AzureML's body has no place for %s, so the scoring script decides.", " or ".join(unsent))

    def default_probes(self) -> list[Request]:
        """Try text and then messages, since without ``task`` we don't know which the deployment takes."""
        modes = [mode for mode in ("completion", "chat") if self.engine.takes_messages(mode) == (mode == "chat")]
        return [Request.probe(mode, {"max_tokens": 1, "temperature": 0}) for mode in modes]

    async def send(self, request: Request) -> Answer:
        prompt = request.prompt
        if self.engine.needs_tokenizer(request.mode):
            prompt = await self.with_tokenizer(lambda it: it.prompt_text(request))
        answer = Answer(text=await self._ask(prompt, request.sampling))
        # An endpoint's ``model`` is only a label, so nothing is counted unless a tokenizer is named.
        if self.engine.tokenizer:
            answer = await self.with_tokenizer(lambda it: _counted(it, request, answer))
        return cut_at_stop(answer, request)

    def failure(self, reply: ErrorReply) -> Exception:
        if reply.status == 424:  # The front end's word for any failure of the container.
            inner = reply.headers.get("ms-azureml-model-error-statuscode", "")
            status = int(inner) if re.fullmatch("[0-9]{3}", inner) else 500
            message = f"{reply.headers.get('ms-azureml-model-error-reason', '')} {reply.message}".strip()
            reply = replace(reply, status=status, message=message, label=f"HTTP {status}")
        elif reply.status == 404:
            return EngineRefused(
                f"{self._url} has no such deployment, or none with traffic (HTTP 404: {reply.message[:1000]}). "
                "Check the URL and AzureML(deployment=...)."
            )
        failure = super().failure(reply)
        if reply.status == 401 and self._admitted and isinstance(failure, EngineRefused):
            failure.retryable = True  # A token has expired, and the next try reads the Connection again.
        return failure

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
        self._admitted = True
        return self._text(decode(data, object), prompt)

    def _text(self, reply: Any, prompt: object) -> str:
        if isinstance(reply, str):  # A script that returns JSON text has it encoded twice.
            with suppress(RowFailed):
                reply = inner if isinstance(inner := decode(reply.encode(), object), dict | list) else reply
        if isinstance(reply, dict) and reply.get("error"):
            message = f"{reply['error']} {reply.get('exception', '')}"
            raise self.failure(ErrorReply(400, message, "The scoring script failed", request=prompt))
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
    """Replace the template's placeholders. A key whose placeholder has no value is left out."""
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
    prompt = tokenizer.prompt_ids(request)
    # The endpoint gives no finish reason, but an answer that has used all its room was cut off.
    ended = "length" if len(made) >= request.sampling.get("max_tokens", len(made) + 1) else None
    return msgspec.structs.replace(answer, finish_reason=ended, prompt_tokens=len(prompt), completion_tokens=len(made))
