"""What makes a job's results what they are, and how two jobs differ in it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.job import Job
from airflow_llm_provider.pipeline.results.plan import digest

_ARGUMENTS = {
    "choices_column",
    "column_prefix",
    "image_columns",
    "mode",
    "response_schema",
    "samples",
    "sampling_column",
    "truncate_column",
}
_PLACEMENT = {"runtime", "replicas", "startup_timeout", "hf_conn_id", "model_conn_id"}


def fingerprint(job: Job, weights: str | None, carried: pa.Schema) -> dict[str, Any]:
    """Arguments at their defaults are left out, so that one added in a later release changes no fingerprint."""
    sampling = job.options()
    if job.response_schema is not None:
        del sampling["response_format"]
    found = {
        "engine": job.engine.identity(),
        "revision": weights,
        "sampling": sampling,
        "columns": {field.name: str(field.type) for field in carried},
        **job.model_dump(include=_ARGUMENTS, exclude_defaults=True),
    }
    as_stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(found, enc_hook=str))
    return as_stored


def settings(engine: Engine) -> str:
    """A digest of the options that could turn a refused row into an answered one."""
    return digest({name: value for name, value in engine.chosen().items() if name not in _PLACEMENT})


def differences(old: Mapping[str, Any], new: Mapping[str, Any], path: str = "") -> Iterator[str]:
    for name in dict.fromkeys([*old, *new]):
        before, after = old.get(name), new.get(name)
        if isinstance(before, dict) and isinstance(after, dict):
            yield from differences(before, after, f"{path}{name}.")
        elif before != after:
            yield f"{path}{name} was {_shown(before)}, and is now {_shown(after)}"


def _shown(value: object) -> str:
    text = "not there" if value is None else repr(value)
    return text if len(text) <= 300 else f"{text[:200]} ... {text[-80:]}"
