"""Sampling options, under OpenAI's names on every engine."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import ConfigDict, Field

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.options import Options, check_keys
from airflow_llm_provider.types import Mode

_GENERATING = ("chat", "completion")
_DEFAULTS = {"temperature": 0, "max_tokens": 1024}
_ANY_MODE = {"adapter", "extra_body"}
_ONLY_IN = {
    "chat": {"chat_template_kwargs", "reasoning_effort", "tool_choice", "tools"},
    "embedding": {"dimensions"},
}


class Sampling(Options):
    model_config = ConfigDict(allow_inf_nan=False)

    temperature: float | None = Field(None, ge=0)
    max_tokens: int | None = Field(None, ge=1)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    frequency_penalty: float | None = Field(None, ge=-2, le=2)
    presence_penalty: float | None = Field(None, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, gt=0)
    seed: int | None = None
    stop: list[str] | None = None
    logit_bias: dict[str, float] | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = Field(None, ge=0)
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    response_format: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    dimensions: int | None = Field(None, ge=1)
    adapter: str | None = None
    extra_body: dict[str, Any] | None = None


def defaults(mode: Mode) -> dict[str, Any]:
    return dict(_DEFAULTS) if mode in _GENERATING else {}


def merge(base: Mapping[str, Any], given: Mapping[str, Any], mode: Mode) -> dict[str, Any]:
    """``given`` over ``base``, checked, in one spelling. A None in ``given`` changes nothing."""
    check_keys(given, [*Sampling.model_fields, "max_completion_tokens", "n"], "sampling")
    options = {name: value for name, value in given.items() if value is not None}
    if options.pop("n", 1) != 1:
        raise InvalidJob("For several answers to a row, set the job's samples in place of sampling's n.")
    if "max_completion_tokens" in options:
        options["max_tokens"] = options.pop("max_completion_tokens")
    if isinstance(options.get("stop"), str):
        options["stop"] = [options["stop"]]
    if type(options.get("logprobs")) is int:  # The completion route's spelling.
        options["top_logprobs"] = options.pop("logprobs")
    if "top_logprobs" in options:
        options["logprobs"] = True
    merged = Sampling.parse({**base, **options}).model_dump(exclude_none=True)
    if "" in merged.get("stop", ()):
        raise InvalidJob("Sampling's stop holds an empty string, which would end every answer at once.")
    if ignored := sorted(name for name in merged if not _applies(name, mode)):
        raise InvalidJob(f"Sampling's {', '.join(ignored)} would be ignored in {mode} mode. Leave that out.")
    return {name: value for name, value in merged.items() if value is not False and value != []}


def deterministic(sampling: Mapping[str, Any]) -> bool:
    """Whether two equal requests may share one answer."""
    return not sampling.get("temperature") and not sampling.get("extra_body", {}).get("temperature")


def _applies(name: str, mode: Mode) -> bool:
    for only, names in _ONLY_IN.items():
        if name in names:
            return mode == only
    return mode in _GENERATING or name in _ANY_MODE
