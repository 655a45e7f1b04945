"""Fetches the files that rows name. The task does that itself, so that a row can't make the engine read anything."""

import asyncio
import contextlib
import hashlib
import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

from msgspec.structs import replace

from airflow_llm_provider.dispatch.retry import Failures
from airflow_llm_provider.errors import InvalidJob, NotFound, RowFailed, StorageError
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.conversations import size_of
from airflow_llm_provider.modes.prompts.images import MAX_FILE_BYTES, addresses, data_url, with_contents
from airflow_llm_provider.modes.web import is_web_address, read_from_web, shown
from airflow_llm_provider.storage import Storage, normalise
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Request

T = TypeVar("T")

_AT_ONCE, _MOST_SECONDS = 32, 60
# No further file is fetched while requests that wait for their answers hold more than this.
_MOST_BYTES_HELD = 256 << 20


class NamedFiles:
    """:param storage: Reads with the source's Connection."""

    def __init__(self, job: ModeOptions, storage: Storage) -> None:
        self._storage, self._allowed, self._attempts = storage, job.allowed_addresses, job.max_attempts
        self._source_is_local = bool(job.source_urls) and all(url.startswith("/") for url in job.source_urls)
        self._seconds = min(_MOST_SECONDS, job.row_timeout)
        self._fetching = self._held = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    @contextlib.asynccontextmanager
    async def holding(self, request: Request) -> AsyncIterator[Request]:
        """Do as ``put_into`` does, once there is room in memory. The files count until the block ends."""
        try:
            while not self._has_room():
                self._waiting.append(turn := asyncio.Future[None]())
                await turn
            self._fetching += 1
            self._pass_turn_on()
            try:
                request = await self.put_into(request)
            finally:
                self._fetching -= 1
            self._held += (size := size_of(request.prompt))
            self._pass_turn_on()
            try:
                yield request
            finally:
                self._held -= size
        finally:
            self._pass_turn_on()

    def _has_room(self) -> bool:
        return self._fetching < _AT_ONCE and self._held < _MOST_BYTES_HELD

    def _pass_turn_on(self) -> None:
        while self._waiting and self._has_room():
            if not (turn := self._waiting.popleft()).done():
                turn.set_result(None)
                return

    async def put_into(self, request: Request) -> Request:
        """Return the request with the content of each file that it names, or raise ``RowFailed``."""
        if not (named := addresses(request.prompt)):
            return request
        files, size = {}, 0
        for address in named:
            if address not in files:
                files[address] = await _retried(self._read, address, self._attempts)
            if (size := size + len(files[address])) > MAX_FILE_BYTES:
                raise RowFailed("too_long", f"With {shown(address)}, the files exceed {MAX_FILE_BYTES >> 20} MiB.")
        prompt = with_contents(request.prompt, lambda address, medium: data_url(files[address], shown(address), medium))
        return replace(request, prompt=prompt)

    def stamps(self, named: list[str]) -> list[str]:
        """Return for each address a text that changes whenever the file's content does. This blocks."""
        stamps, left = {}, iter(set(named))

        async def take_stamps() -> None:
            for address in left:
                try:
                    stamps[address] = await _retried(self._stamp, address, min(2, self._attempts))
                except RowFailed as failure:
                    stamps[address] = "unreachable" if failure.error.transient else "missing"

        async def take_all() -> None:
            await asyncio.gather(*(take_stamps() for _ in range(_AT_ONCE)))

        asyncio.run(take_all())
        return [stamps[address] for address in named]

    async def _read(self, address: str) -> bytes:
        if is_web_address(address):
            return await read_from_web(address, self._allowed, self._seconds)
        return await self._from_storage(self._read_stored, address)

    async def _stamp(self, address: str) -> str:
        if is_web_address(address):
            return hashlib.sha256(
                await read_from_web(address, self._allowed, self._seconds, etag_will_do=True)
            ).hexdigest()[:24]
        entry = await self._from_storage(self._storage.stat, address)
        return entry.stamp if entry else "missing"

    def _read_stored(self, url: str) -> bytes:
        if url.startswith("/") and not os.path.isfile(url):  # Opening a pipe would wait for ever.
            raise NotFound(f"There is no file {url}.")
        with self._storage.open(url, "rb") as file:
            return file.read(MAX_FILE_BYTES + 1)

    async def _from_storage(self, read: Callable[[str], T], address: str) -> T:
        try:
            return await off_loop(lambda: read(self._if_allowed(normalise(address))))
        except (NotFound, InvalidJob) as error:
            raise RowFailed("invalid_input", str(error)) from error
        except StorageError as error:
            raise _StoreFailed("unavailable", str(error)) from error

    def _if_allowed(self, url: str) -> str:
        if self._source_is_local or not url.startswith("/"):
            return url
        path = os.path.realpath(url)
        folders = [os.path.realpath(normalise(each)) for each in self._allowed if each.startswith(("/", "file:"))]
        if any(os.path.commonpath([path, folder]) == folder for folder in folders):
            return path
        raise RowFailed(
            "invalid_input",
            f"{url} is a file on the worker, and the row comes from elsewhere. To allow that, add its folder to "
            "allowed_addresses.",
        )


class _StoreFailed(RowFailed):
    """A store has failed, and ``Storage`` has tried again already."""


async def _retried(fetch: Callable[[str], Awaitable[T]], address: str, attempts: int) -> T:
    failures = Failures()
    while True:
        try:
            return await fetch(address)
        except RowFailed as failure:
            if isinstance(failure, _StoreFailed) or (delay := failures.retry_delay(failure, attempts)) is None:
                raise
        await asyncio.sleep(delay)
