"""A prompt's stamp. While it is unchanged, so are the rendered prompts, and no shard need be read to know that."""

from __future__ import annotations

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from typing import Any

from airflow_llm_provider.job import Questions
from airflow_llm_provider.pipeline.prompts.template import as_text


class PromptStamp:
    """Take it before any row is rendered: a function may change its own globals."""

    def __init__(self, job: Questions) -> None:
        #: False where a function uses something that can't be seen into. Every rerun then renders and compares.
        self.complete = True
        self._seen: set[int] = set()
        self._module = getattr(getattr(job.prompt, "func", job.prompt), "__module__", None)
        prompt = job.prompt
        if callable(prompt):
            text = "\n".join(self._describe(prompt))
            prompt = f"a function ({hashlib.sha256(text.encode(errors='replace')).hexdigest()[:12]})"
        variables = {name: as_text(value) for name, value in job.prompt_vars.items()}
        self.value: dict[str, Any] = {"prompt": prompt, "system": job.system, "prompt_vars": variables}

    def _describe(self, value: object) -> Iterator[str]:
        """A function's text, with the plain data and its own module's functions that it uses."""
        if value is None or isinstance(value, str | int | float | bytes):
            yield repr(value)
        elif id(value) not in self._seen:
            self._seen.add(id(value))
            for inner in self._contents(value):
                yield from self._describe(inner)

    def _contents(self, value: object) -> list[object]:
        if isinstance(value, dict):
            return [*value, *value.values()]
        if isinstance(value, list | tuple):
            return list(value)
        if isinstance(value, functools.partial):
            return [value.func, *value.args, value.keywords]
        if inspect.isfunction(value) and value.__module__ == self._module:
            try:
                text, used = inspect.getsource(value), inspect.getclosurevars(value)
                outer = [inner for _, inner in sorted({**used.globals, **used.nonlocals}.items())]
                return [text, *outer, value.__defaults__, value.__kwdefaults__]
            except (OSError, ValueError):
                pass
        home = value.__name__ if inspect.ismodule(value) else getattr(value, "__module__", None)
        is_code = inspect.ismodule(value) or inspect.isroutine(value) or inspect.isclass(value)
        self.complete &= is_code and str(home).partition(".")[0] in sys.stdlib_module_names
        return []
