"""One row's run of the steps function. The function runs on the steps thread, and its calls on the event loop."""

import asyncio
import contextlib
import contextvars
import copy
import functools
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NoReturn

from msgspec.structs import replace

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import SKIPPED
from airflow_llm_provider.modes.blame import explain
from airflow_llm_provider.modes.expected import Expected, Schema
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.conversations import sendable, size_of
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.reads import noting_reads
from airflow_llm_provider.modes.steps.calls import Calls
from airflow_llm_provider.modes.steps.gate import Gate
from airflow_llm_provider.modes.steps.llm import LLM
from airflow_llm_provider.modes.steps.once import describe, run_once
from airflow_llm_provider.types import Answer, ErrorKind, Request, RowError

# About what a call's tasks and futures take.
_BYTES_OF_A_CALL = 4096
_FREE = Answer(prompt_tokens=0, completion_tokens=0)


class RunningRow:
    """It is made on the event loop. Each method says on which of the two threads it runs.

    :param number: Its place among the job's rows, in the order in which they began.
    """

    def __init__(self, job: ModeOptions, row: Row, asker: Asker, calls: Calls, gate: Gate, number: int) -> None:
        self._job, self._row, self._asker, self._calls, self._gate = job, row, asker, calls, gate
        self.id, self.number = asker.row_id, number
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self.result: asyncio.Future[Answer] = self._loop.create_future()
        #: The calls that are under way, and how many of them wait for the engine.
        self.calls: set[asyncio.Task[None]] = set()
        self.in_engine = 0
        #: The seconds that the function has taken while no call was waiting.
        self.own_seconds = 0.0
        self.has_returned = False
        self._made = Counter[str]()
        self._answered, self._cost = 0, _FREE
        self._model: str | None = None

    # On the steps thread.

    async def run_function(self) -> None:
        assert self._job.steps
        try:
            row = self._own_row()
            with noting_reads():
                try:
                    value = await self._job.steps(row, LLM(self))
                except BaseException as error:  # Even sys.exit() is only this row's error.
                    result = Answer(error=explain(error, "step_failed"))
                else:
                    result = self._as_result(value)
            self.has_returned = True
            self._on_event_loop(self.end, result)
        except Exception as fault:
            self._on_event_loop(self.fail_job, fault)

    async def call(self, prompt: object, sampling: Mapping[str, Any] | None, schema: Schema | None) -> Answer:
        await self.within_limit("calls")
        try:
            request, expected = self._calls.request(self._row, self._asker.sample, prompt, sampling, schema)
        except (RowFailed, InvalidJob):
            raise
        except Exception as fault:
            await self._leave(self.fail_job, fault)
        return await self._send(size_of(request.prompt), self._ask, request, expected)

    async def once(self, call: functools.partial[Any]) -> Answer:
        await self.within_limit("calls of llm.once")
        context, loop = contextvars.copy_context(), asyncio.get_running_loop()

        def run() -> Awaitable[Answer]:
            work = run_once(call, self._job.max_attempts)
            return asyncio.wrap_future(context.run(asyncio.run_coroutine_threadsafe, work, loop))

        # The gate doesn't count it, since the user's function may wait for another row.
        return await self._send(None, self._asker.once, describe(call, self._row, self._job.steps), run)

    async def count_tokens(self, text: str) -> int:
        counted = await self._send(len(text), self._ask, Request("count_tokens", sendable(text), {}), None)
        if counted.error and counted.error.kind != "too_long":
            raise RowFailed(counted.error.kind, counted.error.message)
        # vLLM won't even count a text that is many times longer than its context.
        return 1 << 30 if counted.error else counted.prompt_tokens or 0

    async def within_limit(self, what: str) -> None:
        self._made[what] += 1
        if self._made[what] > self._job.max_calls:
            problem = f"The row has made {self._job.max_calls} {what}, which is all that max_calls allows."
            await self._leave(self.fail, "step_failed", problem)

    async def _leave(self, ending: Callable[..., None], *arguments: object) -> NoReturn:
        """End the row. The function gets no exception, which it might ignore, and waits until it is cancelled."""
        self._on_event_loop(ending, *arguments)
        while True:
            await asyncio.Future()

    def _own_row(self) -> Row:
        """A function may change its row, which must show neither in the system message nor in another sample."""
        is_flat = all(isinstance(value, str | int | float | bytes | None) for value in self._row.values())
        return copy.copy(self._row) if is_flat else copy.deepcopy(self._row)

    def _send(self, size: int | None, ask: Callable[..., Awaitable[Answer]], *arguments: object) -> Awaitable[Answer]:
        answer, size = asyncio.Future[Answer](), 0 if size is None else size + _BYTES_OF_A_CALL
        self._gate.begun += size
        self._on_event_loop(self._begin_call, functools.partial(ask, *arguments), answer, size)
        return answer

    def _as_result(self, value: object) -> Answer:
        reason, output = "stop", self._calls.output
        if isinstance(value, Answer):
            reason = value.finish_reason or reason
            value = value.parsed if output and value.parsed is not None else value.text or ""
        if value is None:
            return SKIPPED
        if output:
            return replace(output.write(value), finish_reason=reason)
        if isinstance(value, str):
            return Answer(text=sendable(value), finish_reason=reason)
        problem = (
            f"The function returned a {type(value).__name__}: it must return text, or the job needs output_schema."
        )
        return Answer(error=RowError("step_failed", problem))

    def _on_event_loop(self, function: Callable[..., None], *arguments: object) -> None:
        with contextlib.suppress(RuntimeError):  # The run is over, and its loop is closed.
            self._loop.call_soon_threadsafe(function, *arguments, context=self._context)

    # On the event loop.

    def end(self, result: Answer) -> None:
        if not self.result.done():
            self.result.set_result(replace(result.with_cost_of(self._cost), calls=self._answered, model=self._model))

    def fail(self, kind: ErrorKind, message: str) -> None:
        self.end(Answer(error=RowError(kind, message)))

    def fail_job(self, error: Exception) -> None:
        """End the row with a failure that isn't its own, such as a fault of ours. The function never sees it."""
        if not self.result.done():
            self.result.set_exception(error)

    def _begin_call(self, ask: Callable[[], Awaitable[Answer]], answer: asyncio.Future[Answer], size: int) -> None:
        def ended(call: asyncio.Task[None]) -> None:
            self.calls.discard(call)
            self._gate.release(size)

        if self.result.done():
            self._gate.release(size)
        else:
            self.calls.add(call := self._loop.create_task(self._call(ask, answer)))
            call.add_done_callback(ended)

    async def _call(self, ask: Callable[[], Awaitable[Answer]], answer: asyncio.Future[Answer]) -> None:
        try:
            self._gate.add(self.number, functools.partial(_deliver, answer, await ask()))
        except Exception as error:  # Such as a store that is down, or a replay that lacks an answer.
            self.fail_job(error)

    async def _ask(self, request: Request, expected: Expected | None) -> Answer:
        self.in_engine += 1
        try:
            if request.mode == "count_tokens":
                return await self._asker.count_tokens(request)
            reply = await self._calls.send(request, self._asker, expected)
        finally:
            self.in_engine -= 1
        self._answered += 1
        self._cost = self._cost.with_cost_of(reply)
        self._model = reply.model or self._model
        return reply


def _deliver(answer: asyncio.Future[Answer], reply: Answer) -> None:
    if not answer.done():
        answer.set_result(reply)
