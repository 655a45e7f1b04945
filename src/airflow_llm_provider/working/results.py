"""Gets each result to safety: into the journal within seconds, and into its part once that is complete."""

import asyncio
import logging
from collections.abc import Awaitable
from typing import NoReturn

import msgspec

from airflow_llm_provider.checkpoint.classifier import Classifier
from airflow_llm_provider.checkpoint.destination import PAUSED
from airflow_llm_provider.checkpoint.journal import (
    FILE_BYTES,
    Journal,
    JournalEntry,
    encode_answers,
    journal_files,
    write_journal,
)
from airflow_llm_provider.checkpoint.plan import Provenance
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.scratch import Kept, Scratch
from airflow_llm_provider.threads import all_of, first_of, off_loop
from airflow_llm_provider.types import Answer
from airflow_llm_provider.working.share import OpenPart, WorkerShare

log = logging.getLogger(__name__)

_UPLOADS = 4
_MOST_UNSAVED_BYTES = 6 * FILE_BYTES


class ResultWriter:
    """Holds one worker's open parts. It is used only on the event loop."""

    def __init__(self, share: WorkerShare, classifier: Classifier) -> None:
        self._destination, self._share = share.planned.destination, share
        self._reuse, self._mode = classifier.reuse, classifier.mode
        self._journal = Journal(self._destination, share.inventory.journal_needs(share.plan))
        #: The seconds between two saves.
        self.interval = self._journal.interval
        #: The open parts, by their position in the share.
        self.parts: dict[int, OpenPart] = {}
        self._complete: asyncio.Queue[int] = asyncio.Queue()
        #: The bytes of the answers that are in memory, and of those among them that no save has begun for.
        self._in_memory = self._recent = 0
        self._save_due, self._changed, self._preparing = asyncio.Event(), asyncio.Event(), asyncio.Lock()
        self._cleared = False

    @property
    def is_behind(self) -> bool:
        """Whether so many answers wait for the destination that no more should be asked for."""
        calls = self._reuse.calls
        return self._in_memory + (calls.unsaved_bytes if calls else 0) > _MOST_UNSAVED_BYTES

    @property
    def unwritten(self) -> int:
        """The number of complete parts that wait for their turn to be written."""
        return self._complete.qsize()

    def add(self, position: int, number: int, answer: Answer) -> None:
        self.parts[position].recent[number] = answer
        size = answer.size
        self._in_memory += size
        self._recent += size
        if self._recent > FILE_BYTES:
            self._save_due.set()
        self.count_off(position, 1)

    def count_off(self, position: int, rows: int) -> None:
        """Note that so many of a part's rows have their result."""
        opened = self.parts[position]
        opened.missing -= rows
        if rows and not opened.missing:
            self._complete.put_nowait(position)

    async def changed(self) -> None:
        """Wait until a part is written or the journal is saved, or for a second at most."""
        self._changed.clear()
        await first_of(self._changed.wait(), asyncio.sleep(1, True))

    async def keep_saving(self) -> NoReturn:
        writers = [self._write_parts() for _ in range(_UPLOADS)]
        await first_of(self._save_often(), self._save_cache_often(), self._clean_often(), *writers)
        raise AssertionError

    async def all_written(self) -> None:
        await self._complete.join()

    async def settle(self) -> None:
        """After the last part, see to it that nothing is still on its way to the destination or the cache."""
        await all_of(self._journal.settle(), *self._saving_stores())
        if self._reuse.calls and self._reuse.calls.has_written:
            await off_loop(self._reuse.calls.merge)

    async def save_for_pause(self) -> None:
        """Save all results, also those from the cache, so that the destination shows how many rows are left."""
        await all_of(self._save_journal(), off_loop(self._destination.write, PAUSED, b""))
        entries = (
            (opened.part.name, JournalEntry(self._provenance(opened), msgspec.Raw(encode_answers(opened.known()))))
            for opened in self.parts.values()
            if opened.has_unasked
        )
        await off_loop(write_journal, self._destination, journal_files(entries))

    async def save_what_is_left(self, seconds: float) -> None:
        saves: list[Awaitable[None]] = [self._save_journal(), *self._saving_stores()]
        for error in await asyncio.gather(*(asyncio.wait_for(save, seconds) for save in saves), return_exceptions=True):
            if isinstance(error, ProviderError | TimeoutError):
                cause = str(error) or "the store is too slow."
                log.warning("The last few seconds' answers could not be saved: %s", cause)
            elif error:
                raise error

    async def _write_parts(self) -> NoReturn:
        while True:
            opened = self.parts[position := await self._complete.get()]
            # Encoding takes several times a part's size in memory, so only the uploads overlap.
            async with self._preparing:
                # Replaced results go only now, so that a job that can't even start costs none of them.
                if not self._cleared:
                    await off_loop(self._share.clear)
                    self._cleared = True
                data = await off_loop(self._share.encode, opened, self._provenance(opened))
            await self._save_calls()
            await off_loop(self._destination.write_result, opened.part.name, data)
            self._journal.written(opened.part.name)
            del self.parts[position], opened, data
            self._changed.set()
            self._complete.task_done()

    async def _save_often(self) -> NoReturn:
        while True:
            self._save_due.clear()
            await all_of(self._save_journal(), first_of(self._save_due.wait(), asyncio.sleep(self.interval, True)))

    async def _save_journal(self) -> None:
        entries, to_move, size, self._recent = [], [], self._recent, 0
        for opened in self.parts.values():
            if opened.recent:
                held, opened.recent = opened.keep(opened.recent), {}
                entries.append((opened.part.name, JournalEntry(self._provenance(opened), msgspec.Raw(held.read()))))
                to_move.append((held, opened.scratch))
        self._journal.add(entries)
        await self._save_calls()
        await self._journal.save()
        if to_move:
            await off_loop(_move, to_move)
        self._in_memory -= size
        self._changed.set()

    async def _save_calls(self) -> None:
        """A row's calls are saved before its result, so that a finished row can always be replayed."""
        if (calls := self._reuse.calls) and calls.unsaved_bytes:
            await off_loop(calls.save)

    def _saving_stores(self) -> list[Awaitable[None]]:
        stores = (self._reuse.calls, self._reuse.cache, self._share.wordings)
        return [off_loop(store.save) for store in stores if store]

    def _provenance(self, opened: OpenPart) -> Provenance:
        reads = self._mode.reads()
        return opened.provenance.having_read(None if reads is None else reads.items())

    async def _save_cache_often(self) -> None:
        """A slow cache must not hold the journal up, so it has a task of its own."""
        while cache := self._reuse.cache:
            await asyncio.sleep(self._journal.interval)
            await off_loop(cache.save)
        await asyncio.Future()

    async def _clean_often(self) -> NoReturn:
        """Delete the journal's files whose parts are written, and stop if another run has replaced the plan."""
        while True:
            await asyncio.sleep(self._journal.interval)
            await off_loop(self._destination.check_plan)
            if self._cleared:  # Until then, the journal may hold replaced results that a job which can't start leaves.
                await self._journal.prune()
            if wordings := self._share.wordings:
                await off_loop(wordings.save)
            for store in self._reuse.stores:
                await off_loop(store.merge, only_if_due=True)


def _move(entries: list[tuple[Kept, Scratch]]) -> None:
    for held, scratch in entries:
        held.move_to(scratch)
