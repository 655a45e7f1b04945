"""Takes a destination's batches through their lives at one service, and keeps their records true."""

import asyncio
import contextlib
import hashlib
import logging
import os
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from typing import IO

from airflow_llm_provider.checkpoint.batches import Batch, Batches
from airflow_llm_provider.engines.batch_apis.base import BatchService, BatchStatus, Declined, NoReply, Result
from airflow_llm_provider.errors import EngineError, EngineRefused, Overloaded
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.storage import join
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer
from airflow_llm_provider.working.batches.waiting import Watch, poll_seconds

log = logging.getLogger(__name__)

_QUEUE_IS_FULL = re.compile("token_limit_exceeded|enqueued token", re.IGNORECASE)
_STATED_LIMIT = re.compile(r"Limit: ([\d,]+)|configured limit of ([\d,]+) tokens")
_REPLIES_FOR_NAMES, _DOWNLOADS = 200, 3


def account_of(service: BatchService) -> str:
    """Return a checksum of the login, which is too short to say anything about it but whether it has changed."""
    endpoint = service.endpoint  # A header may name the project, or be a gateway's key.
    return hashlib.sha256(repr([endpoint.api_key, sorted(endpoint.headers.items())]).encode()).hexdigest()[:4]


class Tracker:
    """:param owner: Names the try that is running."""

    def __init__(self, service: BatchService, batches: Batches, owner: str) -> None:
        self.service, self.batches, self.owner = service, batches, owner

    async def save(self, batch: Batch) -> None:
        await off_loop(self.batches.save, batch)

    async def submit(self, batch: Batch, keys: bytes, file: IO[bytes], confirm: Callable[[], Awaitable[bool]]) -> None:
        """Make a batch. Its record always says whether it may exist, so a kill at any point leaves no doubt unseen.

        :param confirm: Is asked once the record is stored. If it says no, the record goes, and nothing is sent.
        """
        service = self.service
        newest, _ = await service.page(None, 1)
        batch.since, batch.others = newest[0].created_at if newest else 0, [one.id for one in newest]
        await off_loop(self.batches.add, batch, keys)
        if not await confirm():
            batch.state = "deleted"
            await off_loop(self.batches.remove, batch)
            return
        try:
            batch.file_id = await service.upload(batch.name, file)
            batch.state = "asked"
            await self.save(batch)
            batch.id, batch.state = (await service.create(batch.name, batch.mode, file, batch.file_id)).id, "running"
        except Declined as refusal:
            self.note_refusal(batch, refusal)
            await self.close(batch, None)
        except NoReply as failure:
            if batch.state == "intended":
                raise
            log.warning("%s The batch may have been made, so it is looked for, and not sent again.", failure)
        else:
            await self.save(batch)
            log.info("Sent %s requests as the batch %s.", f"{batch.requests:,}", batch.id)

    def note_refusal(self, batch: Batch, refusal: Declined) -> None:
        reply = refusal.reply
        is_full = _QUEUE_IS_FULL.search(f"{reply.code} {reply.message}")
        if not (is_full or isinstance(self.service.failure(reply), Overloaded)):
            batch.refusal = str(refusal)
            return
        stated = _STATED_LIMIT.search(reply.message) if is_full else None
        batch.queue_limit = int((stated[1] or stated[2]).replace(",", "")) if stated else 0
        if batch.requests == 1 and 0 < batch.queue_limit < batch.prompt_tokens:
            batch.refusal = f"{refusal} One request alone is larger than the account's queue."
        log.info("The account's queue has no room for %s requests, which are sent later.", f"{batch.requests:,}")

    async def look(self, batch: Batch) -> None:
        """Bring a record up to date with the service."""
        if batch.state == "asked":
            await self._search(batch)
        if batch.state == "intended":
            await self.service.delete(batch.name, None, batch.file_id)
            await off_loop(self.batches.remove, batch)
        elif batch.state == "collected":
            await self.close(batch, await self.service.find(batch.id) if batch.id else None)
        elif batch.state == "running":
            status = await self.status(batch)
            if status is None or status.ending:
                batch.state, batch.models = "ended", await self._names(batch, status) if status else []
                await self.save(batch)
            elif batch.owner != self.owner and not status.cancelled:
                log.info("Taking up the batch %s, which an earlier try has sent.", batch.id)
                batch.owner = self.owner
                await self.save(batch)

    async def status(self, batch: Batch) -> BatchStatus | None:
        """Return None if the service has deleted the batch."""
        status = await self.service.find(batch.id or "")
        if status is None and batch.account != account_of(self.service):
            raise self._unsure(
                batch, f"doesn't know the batch {batch.id}, which was made with another API key or headers"
            )
        return status

    async def cancel(self, batches: Sequence[Batch], reason: str) -> None:
        for batch in batches:
            if batch.state == "running" and batch.id:
                if not batch.unwanted:
                    log.info("Cancelling the batch %s, because %s. Its finished rows are kept.", batch.id, reason)
                    batch.unwanted = True
                    await self.save(batch)
                with contextlib.suppress(Declined):  # It has ended, or is being cancelled already.
                    await self.service.cancel(batch.id)

    async def download(self, batch: Batch, status: BatchStatus, take: Callable[[int, Result], None]) -> None:
        """Give ``take`` each request's number and result. Only an answer comes after another result for a request."""
        taken, prefix = bytearray(batch.requests), f"{batch.name}-"

        async def read() -> None:
            async with contextlib.aclosing(self.service.results(status, batch.mode)) as results:
                async for custom_id, result in results:
                    digits = custom_id[len(prefix) :] if custom_id.startswith(prefix) else ""
                    number = int(digits) if digits.isdecimal() and len(digits) < 10 else batch.requests
                    rank = 2 if isinstance(result, Answer) else 1
                    if number < batch.requests and taken[number] < rank:
                        taken[number] = rank
                        take(number, result)

        # A download can end early with no sign but the count, and a new file may not be there at once.
        for attempt in range(_DOWNLOADS):
            await asyncio.sleep(attempt * min(10, poll_seconds(parse_engine(batch.engine))))
            await self.service.patiently(read)
            if (missing := status.done - (batch.requests - taken.count(0))) <= 0:
                return
        log.warning("%s of the results of the batch %s are not at the service.", f"{missing:,}", batch.id)

    async def close(self, batch: Batch, status: BatchStatus | None) -> None:
        """Note that a batch's answers are safe, and only then delete what the service holds of it."""
        if batch.is_open:
            batch.state = "collected"
            await self.save(batch)
        try:
            await self.service.delete(batch.name, status, batch.file_id)
        except EngineError as error:
            log.warning("The batch %s is not deleted at the service. The next run tries again. %s", batch.id, error)
            return
        batch.state = "deleted"
        await self.save(batch)

    async def watch(self, batches: Sequence[Batch], watch: Watch) -> Watch:
        """Add these batches to what is waited for."""
        for batch in batches:
            if batch.state == "running" and batch.id:
                watch |= Watch(engine=watch.engine, ids=[batch.id])
            elif batch.state == "asked" and not batch.file_id and (found := await self._candidates(batch)):
                watch |= Watch(engine=watch.engine, doubtful=[status.id for status in found])
            elif batch.is_open:
                settled = batch.missed_at + _settling_seconds() if batch.missed_at and not batch.id else time.time()
                watch |= Watch(engine=watch.engine, until=settled)
        return watch

    async def _search(self, batch: Batch) -> None:
        """Find a batch whose id never reached us. It counts as never made only once the service has had its time."""
        if batch.account != account_of(self.service):
            raise self._unsure(batch, "may have been given a batch under another API key or headers")
        is_settled = batch.missed_at is not None and time.time() >= batch.missed_at + _settling_seconds()
        undecided = False
        for status in await self._candidates(batch):
            if not (batch.file_id or status.ending):  # Without a file, only its results say whose it is.
                undecided = True
            elif batch.file_id or await self._has_our_ids(batch, status):
                log.info("Found the batch %s, whose making was never confirmed.", status.id)
                batch.id, batch.state = status.id, "running"
                break
            else:
                batch.others.append(status.id)
        if not batch.id and not undecided:
            if is_settled:
                log.info("A batch of %s requests was never made, so they are sent again.", f"{batch.requests:,}")
                batch.state = "intended"
            elif batch.missed_at is None:
                log.info("A batch that may have been made isn't listed. It has %g s to appear.", _settling_seconds())
                batch.missed_at = time.time()
        await self.save(batch)

    async def _candidates(self, batch: Batch) -> list[BatchStatus]:
        known = {*batch.others, *(one.id for one in self.batches.all)}
        return [
            status
            async for status in self.service.made_since(batch.since)
            if status.id not in known
            if (status.input_file == batch.file_id if batch.file_id else status.requests == batch.requests)
        ]

    async def _has_our_ids(self, batch: Batch, status: BatchStatus) -> bool:
        if not (first := await self._first_results(batch, status)):
            raise self._unsure(batch, f"has the batch {status.id}, which may be ours, and whose results are gone")
        return first[0][0].startswith(batch.name)

    async def _names(self, batch: Batch, status: BatchStatus) -> list[str]:
        first = await self._first_results(batch, status)
        return sorted({result.model for _, result in first if isinstance(result, Answer) and result.model})

    async def _first_results(self, batch: Batch, status: BatchStatus) -> list[tuple[str, Result]]:
        async def read() -> list[tuple[str, Result]]:
            first = []
            async with contextlib.aclosing(self.service.results(status, batch.mode)) as results:
                async for result in results:
                    first.append(result)
                    if len(first) == _REPLIES_FOR_NAMES:
                        break
            return first

        return await self.service.patiently(read)

    def _unsure(self, batch: Batch, problem: str) -> EngineRefused:
        made = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(batch.made_at))
        return EngineRefused(
            f"{self.service.root} {problem}. Its {batch.requests:,} requests, from {made}, may be paid for, so they "
            "are not sent again. Check the Connection's key, and the service's list of batches. If the batch is gone "
            f"for good, delete {join(self.batches.destination.url, batch.file)}, and run the job again."
        )


def _settling_seconds() -> float:
    """How long a service may still be making a batch after the call has broken off."""
    return float(os.environ.get("AIRFLOW_LLM_BATCH_SETTLE_SECONDS") or 120)
