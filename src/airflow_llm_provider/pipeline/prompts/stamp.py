"""A prompt's stamp. While it is unchanged, so are the rendered prompts, and no shard need be read to know that."""

from __future__ import annotations

import functools
import hashlib
import inspect
from typing import Any

from airflow_llm_provider.job import Questions
from airflow_llm_provider.pipeline.prompts.template import as_text


def prompt_stamp(job: Questions) -> dict[str, Any]:
    prompt = job.prompt
    if callable(prompt):
        text = _source(prompt, set())
        prompt = f"a function ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]})"
    variables = {name: as_text(value) for name, value in job.prompt_vars.items()}
    return {"prompt": prompt, "system": job.system, "prompt_vars": variables}


def has_source(function: object) -> bool:
    """Whether the stamp sees the function's code. Where it doesn't, every rerun renders all rows to compare them."""
    return bool(_source(function, set()))


def _source(value: object, seen: set[int]) -> str:
    """A function's text, with the plain constants and its own module's functions that it uses."""
    if isinstance(value, str | int | float | bytes):
        return repr(value)
    if isinstance(value, functools.partial):
        bound = [_source(argument, seen) for argument in (*value.args, *value.keywords.values())]
        return (inner := _source(value.func, seen)) and "\n".join([inner, *bound])
    if not inspect.isfunction(value) or id(value) in seen:
        return ""
    seen.add(id(value))
    try:
        text, used = inspect.getsource(value), inspect.getclosurevars(value)
    except (OSError, ValueError):
        return ""
    outer = [inner for _, inner in sorted({**used.globals, **used.nonlocals}.items())] + list(value.__defaults__ or ())
    own = [inner for inner in outer if not inspect.isfunction(inner) or inner.__module__ == value.__module__]
    return "\n".join([text, *(_source(inner, seen) for inner in own)])
