"""Keeps the record of a worker's try up to date in the destination."""

import asyncio
import logging
from concurrent.futures import Future
from datetime import UTC, datetime
from typing import NoReturn

import msgspec

from airflow_llm_provider.checkpoint.paid import paid_by
from airflow_llm_provider.checkpoint.tries import Try
from airflow_llm_provider.dispatch.queue import RequestQueue
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.reporting.progress import Progress
from airflow_llm_provider.threads import in_thread
from airflow_llm_provider.working.share import WorkerShare

log = logging.getLogger(__name__)


class Recorder:
    def __init__(self, share: WorkerShare, progress: Progress) -> None:
        self._destination, self._progress = share.planned.destination, progress
        self.record = Try.begin(
            share.planned.job,
            share.planned.run,
            share.plan.id,
            worker=share.index,
            workers=share.workers,
            rows=share.rows,
            done_rows=progress.counts.rows,
            stats=progress.stats,
        )
        progress.cost = lambda: paid_by([self.record]).cost
        #: The worker's queue, for as long as it is asking.
        self.queue: RequestQueue | None = None
        self._upload: Future[None] | None = None
        self._saved = paid_by([self.record])

    def update(self) -> Try:
        if self.queue:
            self._progress.note(self.queue)
        self.record.done_rows = self._progress.counts.rows
        return self.record

    async def save_if_paid(self) -> None:
        if paid_by([self.update()]) != self._saved:
            await self.save()

    async def save(self) -> None:
        while self._upload and not self._upload.done():  # An older record must not land after a newer one.
            await asyncio.sleep(0.01)
        self.record.saved_at, self._saved = datetime.now(UTC), paid_by([self.update()])
        self._upload = in_thread(self._destination.write, self.record.name, msgspec.json.encode(self.record))
        await asyncio.wrap_future(self._upload)

    async def keep_saving(self, interval: float) -> NoReturn:
        while True:
            await self.save()
            await asyncio.sleep(interval)

    async def save_end(self) -> None:
        self.record.state = "paused" if self.record.stats.paused else "finished"
        await self.save()

    async def save_failure(self, error: BaseException, seconds: float) -> None:
        self.record.state = "failed" if isinstance(error, Exception) else "stopped"
        try:
            await asyncio.wait_for(self.save(), seconds)
        except (ProviderError, TimeoutError) as failure:
            log.debug("The record of this try could not be saved: %r", failure)
