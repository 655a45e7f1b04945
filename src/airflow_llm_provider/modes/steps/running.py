"""Runs one job's rows on the steps thread, and holds them to their time limits."""

import asyncio
import functools
import itertools
import logging
import threading
import time

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.steps.calls import Calls
from airflow_llm_provider.modes.steps.gate import Gate
from airflow_llm_provider.modes.steps.row import RunningRow
from airflow_llm_provider.modes.steps.thread import StepsThread
from airflow_llm_provider.modes.watchdog import CodeWatch
from airflow_llm_provider.types import Answer

log = logging.getLogger(__name__)

_TICK, _BLOCKED_SECONDS, _SECONDS_BETWEEN_WARNINGS = 0.2, 2, 120


class RunningRows:
    """All of this runs on the event loop."""

    def __init__(self, job: ModeOptions, calls: Calls) -> None:
        self._job, self._calls, self._thread = job, calls, StepsThread.shared()
        self._gate, self._numbers = Gate(self._thread.loop), itertools.count()
        self._rows: set[RunningRow] = set()
        self._watch = CodeWatch("The steps function", job.stall_timeout)
        self._checking: asyncio.Task[None] | None = None
        self._warned_at = -float("inf")

    async def run(self, values: Row, asker: Asker) -> Answer:
        self._rows.add(row := RunningRow(self._job, values, asker, self._calls, self._gate, next(self._numbers)))
        if not self._checking:
            self._watch.begin()
            self._checking = asyncio.create_task(self._keep_checking())
        self._gate.add(row.number, functools.partial(self._thread.start, row))
        try:
            return await row.result
        finally:
            self._rows.discard(row)
            for call in row.calls:
                call.cancel()
            self._thread.cancel(row)
            if not self._rows and self._checking:
                self._watch.end()
                self._checking.cancel()
                self._checking = None

    async def _keep_checking(self) -> None:
        responded, blocker, passed = threading.Event(), None, None
        responded.set()
        responded_at = checked_at = blocked_since = still_since = time.monotonic()
        while True:
            await asyncio.sleep(_TICK)
            seconds, checked_at = (now := time.monotonic()) - checked_at, now
            task = asyncio.current_task(self._thread.loop)
            if passed != self._gate.passed or any(row.in_engine for row in self._rows):
                passed, still_since = self._gate.passed, now
            if responded.is_set():
                responded.clear()
                self._thread.loop.call_soon_threadsafe(responded.set)
                responded_at = blocked_since = now
                self._end_late_rows(seconds, now - still_since)
            elif task is not blocker:
                blocker, blocked_since = task, now
            if now - blocked_since > self._job.stall_timeout:
                self._give_up()
            if now - responded_at > _BLOCKED_SECONDS and now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = now
                advice = "Move slow work into `await asyncio.to_thread(...)`."
                log.warning("The steps function blocks all other rows, %s. %s", self._thread.where(), advice)

    def _end_late_rows(self, seconds: float, still_for: float) -> None:
        """:param still_for: For how long no row has begun, had an answer, or waited for the engine."""
        job = self._job
        for row in self._rows:
            row.own_seconds += 0 if row.in_engine or self._gate.is_shut else seconds
            if row.own_seconds > job.row_timeout:
                problem = f"has run for row_timeout, {job.row_timeout:g} s, besides its time in the engine"
            elif still_for > job.stall_timeout:
                problem = f"has waited for stall_timeout, {job.stall_timeout:g} s, while the engine had nothing to do"
            else:
                continue
            row.fail("timeout", f"The function {problem}{self._thread.line_awaited(row)}.")

    def _give_up(self) -> None:
        error = ProviderError(
            f"The steps function has blocked for stall_timeout, {self._job.stall_timeout:g} s, "
            f"{self._thread.where()}. Finished calls are kept. Mend the function, and run the job again."
        )
        self._thread.abandon()
        for row in self._rows:
            row.fail_job(error)
