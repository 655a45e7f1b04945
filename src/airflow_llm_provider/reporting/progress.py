"""Shows how a run is going: a bar on a terminal, and a line every 30 s in a log."""

import asyncio
import logging
import sys
import time
from collections.abc import Callable
from typing import NoReturn

from tqdm import tqdm

from airflow_llm_provider.checkpoint.counts import Counts
from airflow_llm_provider.checkpoint.paid import money
from airflow_llm_provider.checkpoint.tries import RunStats
from airflow_llm_provider.dispatch.queue import RequestQueue
from airflow_llm_provider.types import Answer

log = logging.getLogger(__name__)

LOG_SECONDS = 30
_MOST_POINTS = 120


class Progress:
    def __init__(self, rows: int, finished: Counts, name: str | None = None) -> None:
        self._prefix = f"{name}: " if name else ""
        self.counts = finished
        self.stats = RunStats()
        self._rows = rows
        #: Says what the try has cost so far, if it has a price.
        self.cost: Callable[[], float | None] = lambda: None

    def answered(self, answer: Answer, stored_tokens: int, *, reused: bool) -> None:
        """Count a row's result, some of whose tokens may have come from stored answers."""
        stats = self.stats
        stats.reused += reused
        stats.new_rows += not reused
        stats.new_tokens += max(0, (answer.completion_tokens or 0) - stored_tokens)
        stats.cached_tokens += answer.cached_tokens or 0

    def note(self, queue: RequestQueue) -> None:
        """Bring the figures that come from the queue up to date."""
        stats, now = self.stats, time.monotonic()
        stats.paid_tokens, stats.bill = queue.paid_tokens, queue.bill
        stats.restarts, stats.retries, stats.engine_version = queue.restarts, queue.retries, queue.engine.version
        if queue.needed_at:
            stats.startup_seconds = (queue.ready_at or now) - queue.needed_at
            stats.run_seconds = now - (queue.ready_at or now)

    async def show(self, queue: RequestQueue) -> NoReturn:
        while (start := queue.ready_at) is None:
            self.note(queue)
            await asyncio.sleep(0.1)
        timeline, step = self.stats.timeline, 1.0
        timeline.append(logged := (0.0, 0, 0))
        with tqdm(total=self._rows, initial=self.counts.rows, unit="row", disable=not sys.stderr.isatty()) as bar:
            try:
                while True:
                    await asyncio.sleep(0.5)
                    self.note(queue)
                    tokens = max(self.stats.new_tokens, round(queue.generated))
                    now = (round(time.monotonic() - start, 1), self.stats.new_rows, tokens)
                    if now[0] - timeline[-1][0] >= step:
                        timeline.append(now)
                    if len(timeline) > _MOST_POINTS:
                        timeline[:], step = timeline[::2], step * 2
                    speed = (now[2] - logged[2]) / (now[0] - logged[0])
                    state = f"{self.counts.failed:,} failed, {speed:,.0f} tokens/s, {queue.in_flight:,} in flight"
                    state += "" if (cost := self.cost()) is None else f", {money(cost)} paid"
                    bar.set_postfix_str(state, refresh=False)
                    bar.update(self.counts.rows - bar.n)
                    if now[0] - logged[0] >= LOG_SECONDS:
                        logged = now
                        if bar.disable:
                            log.info(
                                "%s%s, %s, %s.", self._prefix, self._done(), state, self._left(now[0], queue.in_flight)
                            )
            finally:
                bar.update(self.counts.rows - bar.n)

    def _done(self) -> str:
        reused = f", {self.stats.reused:,} reused" if self.stats.reused else ""
        return rows_of(self.counts.rows, self._rows) + reused

    def _left(self, seconds: float, in_flight: int) -> str:
        if not self.stats.new_rows:
            return "no answer yet"
        # Rows in flight count as half done, or the first few answers of a wide window would promise hours.
        done, left = self.stats.new_rows + in_flight / 2, self._rows - self.counts.rows - in_flight / 2
        return f"about {duration(max(0, left) * seconds / done)} left"


def rows_of(done: int, rows: int) -> str:
    return f"{done:,} of {rows:,} rows ({done * 100 // rows if rows else 100}%)"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    hours, minutes = divmod(round(seconds / 60), 60)
    return f"{hours} h {minutes} min" if hours else f"{minutes} min"
