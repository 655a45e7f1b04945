"""Runs one job's rows on the steps thread, and holds them to their time limits."""

import asyncio
import logging
import threading
import time

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.steps.row import RunningRow
from airflow_llm_provider.modes.steps.thread import StepsThread
from airflow_llm_provider.types import Answer

log = logging.getLogger(__name__)

_TICK, _BLOCKED_SECONDS, _SECONDS_BETWEEN_WARNINGS = 0.2, 2, 120


class RunningRows:
    """All of this runs on the event loop."""

    def __init__(self, job: ModeOptions) -> None:
        self._job, self._thread = job, StepsThread.shared()
        self._rows: set[RunningRow] = set()
        self._watching: asyncio.Task[None] | None = None
        self._warned_at = -float("inf")

    async def run(self, row: RunningRow) -> Answer:
        self._rows.add(row)
        self._watching = self._watching or asyncio.create_task(self._watch())
        self._thread.start(row)
        try:
            return await row.result
        finally:
            self._rows.discard(row)
            for call in row.calls:
                call.cancel()
            self._thread.cancel(row)
            if not self._rows and self._watching:
                self._watching.cancel()
                self._watching = None

    async def _watch(self) -> None:
        responded, blocker = threading.Event(), None
        responded.set()
        responded_at = checked_at = since = time.monotonic()
        while True:
            await asyncio.sleep(_TICK)
            seconds, checked_at = (now := time.monotonic()) - checked_at, now
            task = asyncio.current_task(self._thread.loop)
            if responded.is_set():
                responded.clear()
                self._thread.loop.call_soon_threadsafe(responded.set)
                responded_at = since = now
                self._count_own_time(seconds)
            elif task is not blocker:
                blocker, since = task, now
            if now - since > self._job.stall_timeout:
                return self._give_up()
            if now - responded_at > _BLOCKED_SECONDS and now - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = now
                advice = "Move slow work into `await asyncio.to_thread(...)`."
                log.warning("The steps function blocks all other rows, %s. %s", self._thread.where(), advice)

    def _count_own_time(self, seconds: float) -> None:
        limit = self._job.row_timeout
        for row in self._rows:
            row.own_seconds += 0 if row.in_engine else seconds
            if row.own_seconds > limit:
                row.fail(
                    "timeout", f"The function has run for row_timeout, {limit:g} s, besides its time in the engine."
                )

    def _give_up(self) -> None:
        error = ProviderError(
            f"The steps function has blocked for stall_timeout, {self._job.stall_timeout:g} s, "
            f"{self._thread.where()}. Finished calls are kept. Mend the function, and run the job again."
        )
        self._thread.abandon()
        for row in self._rows:
            row.fail_job(error)
