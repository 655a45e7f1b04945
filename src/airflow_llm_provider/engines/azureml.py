"""An online endpoint of Azure Machine Learning."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine
from airflow_llm_provider.errors import InvalidJob, nearest
from airflow_llm_provider.types import Mode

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
    protocol = "azureml"
    sampling = _SENT_SAMPLING | {"chat_template_kwargs", "extra_body", "stop"}
    accelerators = frozenset()
    remote_options = frozenset({"deployment", "task", "body", "response_path"})

    deployment: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    task: Literal["chat-completion", "text-generation"] | None = field(default=None, metadata=CHANGES_ANSWERS)
    body: dict[str, Any] | list[Any] | None = field(default=None, metadata=CHANGES_ANSWERS)
    response_path: str | None = field(default=None, metadata=CHANGES_ANSWERS)

    def takes_messages(self, mode: Mode) -> bool:
        """Whether the endpoint applies the chat template itself."""
        if self.body is not None:
            return "messages" in self._placeholders()
        return self.task == "chat-completion" if self.task else mode == "chat"

    def unsent_defaults(self) -> list[str]:
        """Those of a job's default sampling options that ``body`` has no place for."""
        if self.body is None or "parameters" in self._placeholders():
            return []
        return sorted(_JOB_DEFAULTS.keys() - self._placeholders())

    def needs_tokenizer(self, mode: Mode) -> bool:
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

    def check_sampling(self, mode: Mode, sampling: Mapping[str, Any]) -> None:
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
