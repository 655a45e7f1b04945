"""Reads the rows of an OpenAI batch file, each of which is a whole request."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.conversations import as_mapping
from airflow_llm_provider.modes.sampling import SamplingOptions
from airflow_llm_provider.sources.batch_file import BATCH_FILE_COLUMNS

log = logging.getLogger(__name__)

_ROUTES = {"chat": "/chat/completions", "completion": "/v1/completions", "embedding": "/embeddings"}
_PROMPTS = {"chat": "messages", "completion": "prompt", "embedding": "input"}
# These say how to deliver or file an answer, and not what it is.
_DELIVERY = {"stream", "stream_options", "encoding_format", "user", "metadata", "store", "service_tier"}
_KNOWN = {*SamplingOptions.model_fields, "max_completion_tokens", "n"}


def is_batch_file(job: ModeOptions, schema: pa.Schema) -> bool:
    return job.prompt is None and set(schema.names) >= BATCH_FILE_COLUMNS


def read_request(job: ModeOptions, row: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the row's prompt and sampling."""
    mode = next((mode for mode, route in _ROUTES.items() if str(row["url"]).endswith(route)), None)
    if mode != job.mode:
        advice = f'Set mode="{mode}".' if mode else f"The routes are: {', '.join(_ROUTES.values())}."
        raise RowFailed("invalid_input", f"The row's url is {row['url']}, and the job's mode {job.mode}. {advice}")
    body = as_mapping(row["body"] or {}, "body")
    prompt, model = body.pop(_PROMPTS[mode], None) or "", body.pop("model", None)
    if mode != "chat" and isinstance(prompt, list) and len(prompt) == 1:
        (prompt,) = prompt
    sampling = {name: value for name, value in body.items() if name in _KNOWN}
    if unknown := {name: value for name, value in body.items() if name not in _KNOWN | _DELIVERY}:
        sampling["extra_body"] = unknown
    if isinstance(model, str) and model in getattr(job.engine, "adapters", ()):
        sampling["adapter"] = model
    elif model and model != job.engine.model:
        _warn_once(str(model), str(job.engine.model))
    return prompt, sampling


@functools.lru_cache(maxsize=64)
def _warn_once(named: str, served: str) -> None:
    log.warning("Rows of the batch file name the model %s. The engine's model, %s, answers them.", named, served)
