"""One row's run of the steps function. The function runs on the steps thread, and its calls on the event loop."""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import copy
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from msgspec.structs import replace

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import SKIPPED
from airflow_llm_provider.modes.blame import explain
from airflow_llm_provider.modes.expected import Expected, Schema
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.reads import noting_reads
from airflow_llm_provider.modes.steps.calls import Calls
from airflow_llm_provider.modes.steps.llm import LLM
from airflow_llm_provider.modes.steps.once import describe, run_once
from airflow_llm_provider.types import Answer, ErrorKind, Request, RowError


class RunningRow:
    """It is made on the event loop. Each method says on which of the two threads it runs."""

    def __init__(self, job: ModeOptions, row: Row, asker: Asker, calls: Calls, output: Expected | None) -> None:
        self._job, self._row, self._asker, self._calls, self._output = job, row, asker, calls, output
        self.id = asker.row_id
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self.result: asyncio.Future[Answer] = self._loop.create_future()
        #: The calls that are under way, and how many of them wait for the engine.
        self.calls: set[asyncio.Task[None]] = set()
        self.in_engine = 0
        self.has_returned = False
        #: The seconds that the function has taken while no call was waiting.
        self.own_seconds = 0.0
        self._made = Counter[str]()
        self._answered = self._prompt_tokens = self._completion_tokens = 0

    # On the steps thread.

    async def run_function(self) -> None:
        assert self._job.steps
        self._steps_loop = asyncio.get_running_loop()
        try:
            with noting_reads():
                result = self._as_result(await self._job.steps(self._own_row(), LLM(self)))
        except BaseException as error:  # Even sys.exit() is only this row's error.
            result = Answer(error=explain(error, "step_failed"))
        self.has_returned = True
        self._on_event_loop(self.end, result)

    async def call(self, prompt: object, sampling: Mapping[str, Any] | None, schema: Schema | None) -> Answer:
        await self.within_limit("calls")
        request, expected = self._calls.request(self._row, self._asker.sample, prompt, sampling, schema)
        answer = await self._send(self._ask, request, expected)
        return expected.parse(answer) if expected else answer

    async def once(self, call: functools.partial[Any]) -> Answer:
        await self.within_limit("calls of llm.once")
        context = contextvars.copy_context()

        def run() -> Awaitable[Answer]:
            work = run_once(call, self._job.max_attempts)
            return asyncio.wrap_future(context.run(asyncio.run_coroutine_threadsafe, work, self._steps_loop))

        return await self._send(self._asker.once, describe(call, self._row, self._job.steps), run)

    async def count_tokens(self, text: str) -> int:
        counted = await self._send(self._ask, Request("count_tokens", text, {}), None)
        if counted.error and counted.error.kind != "too_long":
            raise RowFailed(counted.error.kind, counted.error.message)
        # vLLM won't even count a text that is many times longer than its context.
        return 1 << 30 if counted.error else counted.prompt_tokens or 0

    async def within_limit(self, what: str) -> None:
        """End the row if it has made too many calls. The function gets no exception, which it might ignore."""
        self._made[what] += 1
        if self._made[what] > self._job.max_calls:
            problem = f"The row has made {self._job.max_calls} {what}, which is all that max_calls allows."
            self._on_event_loop(self.fail, "step_failed", problem)
            await self._steps_loop.create_future()

    def _own_row(self) -> Row:
        """A function may change its row, which must show neither in the system message nor in another sample."""
        return copy.deepcopy(self._row) if self._job.samples > 1 else copy.copy(self._row)

    def _send(self, ask: Callable[..., Awaitable[Answer]], *arguments: object) -> asyncio.Future[Answer]:
        answer = asyncio.Future[Answer]()
        self._on_event_loop(self._begin_call, functools.partial(ask, *arguments), answer)
        return answer

    def _as_result(self, value: object) -> Answer:
        reason = "stop"
        if isinstance(value, Answer):
            reason = value.finish_reason or reason
            value = value.parsed if self._output and value.parsed is not None else value.text or ""
        if value is None:
            return SKIPPED
        if self._output:
            return replace(self._output.write(value), finish_reason=reason)
        if isinstance(value, str):
            return Answer(text=value.encode().decode(), finish_reason=reason)
        problem = (
            f"The function returned a {type(value).__name__}: it must return text, or the job needs output_schema."
        )
        return Answer(error=RowError("step_failed", problem))

    def _on_event_loop(self, function: Any, *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The run is over, and its loop is closed.
            self._loop.call_soon_threadsafe(function, *arguments, context=self._context)

    # On the event loop.

    def end(self, result: Answer) -> None:
        if not self.result.done():
            tokens = {"prompt_tokens": self._prompt_tokens, "completion_tokens": self._completion_tokens}
            self.result.set_result(replace(result, calls=self._answered, **tokens))

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.end(Answer(error=RowError(kind, message)))

    def fail_job(self, error: Exception) -> None:
        """End the row with a failure that isn't its own. The function never sees it."""
        if not self.result.done():
            self.result.set_exception(error)

    def _begin_call(self, ask: Callable[[], Awaitable[Answer]], answer: asyncio.Future[Answer]) -> None:
        if not self.result.done():
            self.calls.add(self._loop.create_task(self._call(ask, answer)))

    async def _call(self, ask: Callable[[], Awaitable[Answer]], answer: asyncio.Future[Answer]) -> None:
        try:
            self._steps_loop.call_soon_threadsafe(_deliver, answer, await ask())
        except Exception as error:  # Such as a store that is down, or a replay that lacks an answer.
            self.fail_job(error)
        finally:
            self.calls.discard(asyncio.current_task())

    async def _ask(self, request: Request, expected: Expected | None) -> Answer:
        self.in_engine += 1
        try:
            if request.mode == "count_tokens":
                return await self._asker.count_tokens(request)
            reply = await self._calls.send(request, self._asker, expected)
        finally:
            self.in_engine -= 1
        self._answered += 1
        self._prompt_tokens += reply.prompt_tokens or 0
        self._completion_tokens += reply.completion_tokens or 0
        return reply


def _deliver(answer: asyncio.Future[Answer], reply: Answer) -> None:
    if not answer.done():
        answer.set_result(reply)
