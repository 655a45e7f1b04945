"""Takes a job's fingerprint and stamps, and says how two jobs differ in them."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.checkpoint.plan import short_hash
from airflow_llm_provider.engines import Engine
from airflow_llm_provider.job import InferenceOptions, Job, Mark
from airflow_llm_provider.modes.prompts.template import as_text
from airflow_llm_provider.planning.code_stamp import CodeStamp

_PLACEMENT = {"runtime", "replicas", "startup_timeout", "hf_conn_id", "model_conn_id"}


def fingerprint(job: Job, weights: str | None, carried: pa.Schema) -> dict[str, Any]:
    """List all that changes answers. Defaults are left out, so that a later release's new argument changes nothing."""
    found = {
        "engine": job.engine.identity(),
        "revision": weights,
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


class PromptStamp:
    """While a prompt's stamp is unchanged, so are the rendered prompts, and no shard need be read to know that.

    Take it before any row is rendered, because a prompt function may change its own globals.
    """

    def __init__(self, job: InferenceOptions) -> None:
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
        if job.query:  # Without one, the stamp is the same as in releases that had none.
            self.value["query"] = job.query
        schema = job.schema_as_given("output_schema" if job.steps else "response_schema")
        model = {"model": schema} if isinstance(schema, type) else {}
        if job.steps:
            self.value["steps"] = CodeStamp(function=job.steps, **model).value
        elif job.ask_again and model:
            self.value["validators"] = CodeStamp(**model).value

    def _describe(self, value: object) -> Iterator[str]:
        """Yield a function's text, with the plain data and its own module's functions that it uses."""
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
