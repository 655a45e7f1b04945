"""Runs a steps function in a unit test, against a scripted model and with no engine."""

import asyncio
import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.job import InferenceOptions
from airflow_llm_provider.modes.asker import Asker, Check
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.options import check_keys
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Answer, Request

__all__ = ["run_steps"]

Reply = str | Mapping[str, Any] | Answer | RowFailed
_OPTIONS = ("output_schema", "system", "prompt_vars", "mode", "sampling", "allowed_addresses")
_LIMITS = ("max_calls", "max_attempts", "row_timeout", "stall_timeout")


def run_steps(
    steps: Callable[..., Any],
    rows: Iterable[Mapping[str, Any]],
    replies: Sequence[Reply] | Callable[[Any], Reply],
    **options: Any,
) -> list[dict[str, Any]]:
    """Run the function on each row in turn, as a job would. ``llm.split`` counts a word as a token.

    A function that is given to ``llm.once`` is really called.

    :param replies: The model's replies in order, or a function from a call's messages to its reply. A reply is text, a
        value to send as JSON, an ``Answer``, or a ``RowFailed`` for a call that fails.
    :param options: A job's ``output_schema``, ``system``, ``prompt_vars``, ``mode``, ``sampling`` and limits.
    :return: Each row with its result columns, and with ``prompts``, which lists what its calls sent.
    """
    check_keys(options, (*_OPTIONS, *_LIMITS), "run_steps call")
    job = InferenceOptions.parse({**options, "steps": steps, "engine": VLLM(model="scripted")})
    table = pa.Table.from_pylist([dict(row) for row in rows])
    mode, script = job.make_mode(table.schema), replies if callable(replies) else _in_order(replies)

    async def run_row(number: int, row: dict[str, Any]) -> dict[str, Any]:
        asker = _ScriptedAsker(script, f"row {number}")
        answer = await mode.answer(Prepared((), row, direct=False), asker)
        results = {f"llm_{name}": column.array(name, [answer])[0].as_py() for name, column in mode.columns().items()}
        return {**row, **results, "prompts": asker.prompts}

    async def run_rows() -> list[dict[str, Any]]:
        return [await run_row(number, row) for number, row in enumerate(mode.rows(table))]

    return run_until_stopped(run_rows(), Stop())


def _in_order(replies: Sequence[Reply]) -> Callable[[Any], Reply]:
    left = list(replies)

    def next_reply(prompt: Any) -> Reply:
        if not left:
            raise AssertionError(f"The script's {len(replies)} replies are used up, and the function asks: {prompt!r}")
        return left.pop(0)

    return next_reply


class _ScriptedAsker(Asker):
    def __init__(self, script: Callable[[Any], Reply], row_id: str) -> None:
        super().__init__(None, row_id)
        self._script = script
        self.prompts: list[Any] = []

    async def follow_up(self, request: Request, check: Check | None = None) -> Answer:
        self.prompts.append(request.prompt)
        reply = self._script(copy.deepcopy(request.prompt))
        await asyncio.sleep(0)
        if isinstance(reply, RowFailed):
            return Answer(error=reply.error)
        if not isinstance(reply, Answer):
            text = reply if isinstance(reply, str) else msgspec.json.encode(reply).decode()
            reply = Answer(text=text, finish_reason="stop")
        return await check(reply) if check else reply

    async def count_tokens(self, request: Request) -> Answer:
        return Answer(prompt_tokens=len(str(request.prompt).split()))
