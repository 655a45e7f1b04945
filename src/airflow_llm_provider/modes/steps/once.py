"""Describes and runs what a steps function gives to ``llm.once``."""

import asyncio
import contextlib
import functools
import hashlib
import inspect
import json
from typing import Any

import pydantic_core

from airflow_llm_provider.dispatch.retry import Failures
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.asker import OF_ONE_ROW
from airflow_llm_provider.modes.blame import explain
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.reads import noting_reads
from airflow_llm_provider.types import Answer, Request, RowError


def describe(call: functools.partial[Any], row: Row, steps: object) -> Request:
    """Return the request under which the call's result is saved: the function's name, its arguments and the row.

    A Dag's module has its path in its name, so that is left out.
    """
    name = getattr(call.func, "__qualname__", type(call.func).__qualname__)
    is_inner = name.endswith("<lambda>") or name.startswith(f"{getattr(steps, '__qualname__', '')}.<locals>")
    try:
        given = [call.args, dict(sorted(call.keywords.items())), *([_captured(call.func)] if is_inner else ())]
        arguments = pydantic_core.to_json(given, bytes_mode="base64").decode()
    except ValueError as error:
        raise TypeError(f"The arguments that llm.once gives to {name} must fit in JSON. {error}") from None
    of_row = hashlib.sha256(ascii(dict(row)).encode()).hexdigest()[:24]
    return Request("once", f"{name}{arguments}", OF_ONE_ROW, label=of_row)


def _captured(function: Any) -> list[Any]:
    """List the constant values that an inner function takes from around it, which are as good as arguments."""
    found = [getattr(getattr(function, "__code__", None), "co_names", ())]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(TypeError, ValueError):
            hash(cell.cell_contents)
            found.append(pydantic_core.to_jsonable_python(cell.cell_contents))
    return [*found, pydantic_core.to_jsonable_python(getattr(function, "__defaults__", None), fallback=lambda _: None)]


async def run_once(call: functools.partial[Any], max_attempts: int) -> Answer:
    """Call the function until it returns, or has no try left. The answer's text is its result as JSON."""
    failures = Failures()
    while True:
        try:
            with noting_reads(False):
                value = call() if inspect.iscoroutinefunction(call) else await asyncio.to_thread(call)
                value = await value if inspect.isawaitable(value) else value
        except BaseException as error:
            if (task := asyncio.current_task()) and task.cancelling():  # The row has ended.
                raise
            failed = explain(error, "unavailable")
            if (delay := failures.retry_delay(RowFailed(failed.kind, ""), max_attempts)) is None:
                return Answer(error=failed)
            await asyncio.sleep(delay)
        else:
            return _saved(value)


def _saved(value: object) -> Answer:
    try:
        return Answer(text=json.dumps(pydantic_core.to_jsonable_python(value)))
    except ValueError as error:
        return Answer(error=RowError("step_failed", f"The result of a function in llm.once must fit in JSON. {error}"))
