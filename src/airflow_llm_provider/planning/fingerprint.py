"""Takes a job's fingerprint and stamps, and says how two jobs differ in them."""

from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.checkpoint.plan import short_hash
from airflow_llm_provider.engines import Engine
from airflow_llm_provider.job import Job, Mark
from airflow_llm_provider.modes.prompts.template import as_text

FUNCTION = "a function"

_PLACEMENT = {"runtime", "replicas", "startup_timeout", "hf_conn_id", "model_conn_id"}


def fingerprint(job: Job, model: Mapping[str, Any], carried: pa.Schema) -> dict[str, Any]:
    """List all that changes answers. Defaults are left out, so that a later release's new argument changes nothing.

    :param model: The model's identity, as entries of a fingerprint.
    """
    found = {
        **model,
        "sampling": job.make_mode().sampling,
        "columns": {field.name: str(field.type) for field in carried},
    }
    found |= job.model_dump(include=job.marked(Mark.ANSWERS) - found.keys(), exclude_defaults=True)
    as_stored: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(found, enc_hook=str))
    return as_stored


def engine_stamp(engine: Engine) -> str:
    """Hash the options that could turn a refused row into an answered one."""
    return short_hash({name: value for name, value in engine.chosen().items() if name not in _PLACEMENT})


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


def templates(job: Job) -> dict[str, Any]:
    """List the texts that make the prompts. A function is known only by the prompts that it gives."""
    found = {
        "prompt": FUNCTION if callable(job.prompt) else job.prompt,
        "system": job.system,
        "prompt_vars": {name: as_text(value) for name, value in job.prompt_vars.items()},
    }
    return found | ({"query": job.query} if job.query else {}) | ({"steps": FUNCTION} if job.steps else {})
