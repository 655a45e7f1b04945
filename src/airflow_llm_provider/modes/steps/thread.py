"""Steps functions run on a thread of their own, so that one that blocks can't stop the journal or a shutdown.

All jobs of a process share its event loop, because a module's lock or semaphore works only with one.
"""

from __future__ import annotations

import asyncio
import contextlib
import contextvars
import os
import selectors
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, ClassVar

from airflow_llm_provider.modes.blame import at_line, line_of_thread
from airflow_llm_provider.modes.reads import noting_reads
from airflow_llm_provider.modes.steps.row import RunningRow
from airflow_llm_provider.threads import THREAD_NAME, in_thread

_SECONDS_BETWEEN_POLLS = 0.005
_row = contextvars.ContextVar[RunningRow | None]("row", default=None)


class _DaemonThreads(ThreadPoolExecutor):
    """Runs ``asyncio.to_thread``. In the usual pool, a call that hangs would hold up other rows, and the exit."""

    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        context = contextvars.copy_context()
        with noting_reads(False):
            return in_thread(context.run, function, *args, **kwargs)


class _Selector(selectors.DefaultSelector):
    """Polls seldom while the loop has work. Each poll lets go of the GIL, which takes milliseconds to get back."""

    _polled_at = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout == 0 and time.monotonic() - self._polled_at < _SECONDS_BETWEEN_POLLS:
            return []
        ready = super().select(timeout)
        self._polled_at = time.monotonic()
        return ready


class StepsThread:
    _of_process: ClassVar[dict[int, StepsThread]] = {}

    def __init__(self) -> None:
        # Unlike uvloop's, this loop opens sockets and starts processes through Python, where that is seen.
        self.loop = asyncio.SelectorEventLoop(_Selector())
        self.loop.set_task_factory(self._make_task)
        self.loop.set_default_executor(_DaemonThreads())
        #: Each task on the thread, with the row whose function began it.
        self._row_of: dict[asyncio.Task[Any], RunningRow] = {}
        self._tasks_of: dict[RunningRow, dict[asyncio.Task[Any], None]] = {}
        self._thread = threading.Thread(target=self._run_loop, name=THREAD_NAME, daemon=True)
        self._thread.start()

    @classmethod
    def shared(cls) -> StepsThread:
        return cls._of_process.get(os.getpid()) or cls._of_process.setdefault(os.getpid(), cls())

    def abandon(self) -> None:
        """Give later jobs a new thread, since a function has blocked this one."""
        if self._of_process.get(os.getpid()) is self:
            del self._of_process[os.getpid()]

    def cancel(self, row: RunningRow) -> None:
        if not row.has_returned or row in self._tasks_of:
            self.loop.call_soon_threadsafe(self._cancel, row)

    def where(self) -> str:
        """Say what the thread is doing."""
        task = asyncio.current_task(self.loop)
        row = self._row_of.get(task) if task else None
        return f"on {f'the row {row.id}' if row else 'a row that has ended'}{line_of_thread(self._thread.ident)}"

    def line_awaited(self, row: RunningRow) -> str:
        """Say where the row's function is waiting."""
        frames = []
        work: Any = next((task.get_coro() for task in list(self._tasks_of.get(row, ()))), None)
        while frame := getattr(work, "cr_frame", None):
            frames.append((frame, frame.f_lineno))
            work = work.cr_await
        return at_line(traceback.StackSummary.extract(frames))

    # The rest runs on the steps thread.

    def _run_loop(self) -> None:
        while True:
            with contextlib.suppress(SystemExit, KeyboardInterrupt):  # A task that the function began has raised it.
                self.loop.run_forever()

    def start(self, row: RunningRow) -> None:
        if not row.result.done():
            context = contextvars.Context()
            context.run(_row.set, row)
            context.run(self.loop.create_task, row.run_function())

    def _cancel(self, row: RunningRow) -> None:
        for task in self._tasks_of.get(row, ()):
            task.cancel()

    def _make_task(self, loop: asyncio.AbstractEventLoop, work: Any, **options: Any) -> asyncio.Task[Any]:
        task = asyncio.Task(work, loop=loop, **options)
        if row := _row.get():
            self._row_of[task] = row
            self._tasks_of.setdefault(row, {})[task] = None
            task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        tasks = self._tasks_of[row := self._row_of.pop(task)]
        del tasks[task]
        if not tasks:
            del self._tasks_of[row]
