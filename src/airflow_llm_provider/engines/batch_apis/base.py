"""What is asked of every batch API."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import time
from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, TYPE_CHECKING, ClassVar, Literal, TypeVar

import msgspec

from airflow_llm_provider.errors import EngineError, EngineRefused, Overloaded, RowFailed
from airflow_llm_provider.protocols.client import MAX_REPLY_BYTES
from airflow_llm_provider.protocols.decoding import json_or_text
from airflow_llm_provider.protocols.http import HttpClient
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, Request

if TYPE_CHECKING:
    from aiohttp import ClientResponse, Payload

log = logging.getLogger(__name__)

T = TypeVar("T")
Ending = Literal["completed", "failed", "expired", "cancelled"]
#: What became of one request. None says that the batch ended before it came to that.
Result = Answer | RowFailed | EngineRefused | None

_PAUSES = (0.2, 1, 2, 4, 8, 15, 30, 60)
# A token is renewed long before it expires, since a call that makes a batch is not repeated.
_TOKEN_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class BatchStatus:
    id: str
    created_at: float
    requests: int
    #: The requests that have been worked on, and those of them that have an answer.
    done: int
    answered: int
    ending: Ending | None
    #: Whether someone has asked for it to be cancelled.
    cancelled: bool
    #: The uploaded file that it was made from, and the files of its results, at a service that has files.
    input_file: str | None = None
    result_files: tuple[str, ...] = ()
    #: Why it has failed as a whole.
    error: ErrorReply | None = None


class Declined(EngineRefused):
    """The service has said no to a call, and so has certainly not done what was asked."""

    def __init__(self, message: str, reply: ErrorReply) -> None:
        super().__init__(message)
        self.reply = reply


class NoReply(EngineError):
    """A call has broken off, or the service has failed at it. It may have been done all the same."""


class BatchService(HttpClient):
    """A subclass also derives from its engine's live client, which knows the address and how to log in."""

    most_requests: ClassVar[int]
    most_bytes: ClassVar[int]
    #: What stands before, between and after the requests in a batch's file.
    framing: ClassVar[tuple[bytes, bytes, bytes]]
    _renew_at = 0.0

    @abstractmethod
    def line(self, custom_id: str, request: Request, *, renames: bool) -> bytes:
        """Write a request for a batch's file, or raise ``RowFailed``. ``renames`` avoids the name ``max_tokens``."""

    async def upload(self, name: str, file: IO[bytes]) -> str | None:
        """Upload a batch's file and return its id, if the service wants it before the batch is made."""
        return None

    @abstractmethod
    async def create(self, name: str, mode: str, file: IO[bytes], file_id: str | None) -> BatchStatus:
        """Make a batch. This is tried only once, since no service knows a repeat from a new batch."""

    @abstractmethod
    async def page(self, after: str | None, size: int) -> tuple[list[BatchStatus], bool]:
        """List some of the account's batches, the newest first, and say whether there are more."""

    @abstractmethod
    async def status(self, batch_id: str) -> BatchStatus:
        """Say how far a batch is."""

    @abstractmethod
    async def cancel(self, batch_id: str) -> None:
        """Ask for a batch to be cancelled, which takes a while."""

    @abstractmethod
    def results(self, status: BatchStatus, mode: str) -> AsyncGenerator[tuple[str, Result], None]:
        """Download an ended batch's results, each with its ``custom_id``. This is tried only once."""

    @abstractmethod
    async def delete(self, name: str, status: BatchStatus | None, file_id: str | None) -> None:
        """Delete all that the service holds of a batch, which may never have been made."""

    def finished(self, answer: Answer, request: Request) -> Answer:
        """Do to a reply what its request asks for and the service can't."""
        return answer

    async def find(self, batch_id: str) -> BatchStatus | None:
        """Do as ``status`` does, but return None if the service doesn't know the batch."""
        with unless_missing():
            return await self.status(batch_id)
        return None

    async def made_since(self, moment: float) -> AsyncIterator[BatchStatus]:
        after, more = None, True
        while more:
            found, more = await self.page(after, 100)
            for status in found:
                if status.created_at >= moment:
                    yield status
            more, after = more and bool(found) and found[-1].created_at >= moment, found[-1].id if found else None

    async def patiently(self, call: Callable[[], Awaitable[T]]) -> T:
        """Repeat a call that can safely be repeated, while the service is down or busy."""
        for pause in _PAUSES:
            try:
                return await call()
            except (NoReply, Declined) as error:
                if isinstance(error, Declined) and not isinstance(self.failure(error.reply), Overloaded):
                    raise
                log.log(logging.WARNING if pause > 1 else logging.DEBUG, "%s Trying again in %g s.", error, pause)
                await asyncio.sleep(pause)
        try:
            return await call()
        except Declined as error:
            error.retryable = isinstance(self.failure(error.reply), Overloaded)
            raise

    async def call(
        self, method: str, url: str, shape: type[T], query: Mapping[str, str] = {}, body: Payload | None = None
    ) -> T:
        """Make one call, and return its reply."""
        async with self._replying(method, url, query, body) as reply:
            data = await self.http.read(reply)
        try:
            return msgspec.json.decode(data or b"{}", type=shape)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise NoReply(f"The reply of {url} is not that of a batch API ({error}).") from None

    async def lines(self, url: str, shape: type[T]) -> AsyncGenerator[T, None]:
        """Download a file of JSON lines. One that can't be read is left out, and so its request has no result."""
        decoder, rest = msgspec.json.Decoder(shape), b""
        async with self._replying("GET", url, {}, None) as reply:
            while True:
                piece = await reply.content.read(1 << 20)
                *lines, rest = (rest + (piece or b"\n")).split(b"\n")
                if len(rest) > MAX_REPLY_BYTES:
                    raise EngineRefused(f"{url} has a line of over {MAX_REPLY_BYTES >> 20} MiB. Lower max_tokens.")
                for line in lines:
                    try:
                        decoded = decoder.decode(line)
                    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                        continue
                    yield decoded
                if not piece:
                    return

    def judged(self, read: Callable[[], Answer | ErrorReply]) -> Result:
        """Check and redact one request's reply, or look its error up in the table of verdicts, as for a live one."""
        try:
            if isinstance(outcome := read(), Answer):
                return self._checked(outcome)
            raise self.failure(outcome)
        except (RowFailed, EngineRefused) as failure:
            self.redact(failure)
            if isinstance(failure, RowFailed) and failure.answer:
                failure.answer = self._checked(failure.answer)
            return failure.with_traceback(None)

    def declined(self, what: str, reply: ErrorReply) -> Declined:
        """Explain why the service has refused a call, or failed a whole batch."""
        verdict, said = self.failure(reply), f"{reply.label}: {reply.message[:1000]}"
        if reply.status in (404, 405):
            message = f"{self.root} has refused {what} ({said}). Check the URL, and that it has a batch API."
        elif isinstance(verdict, EngineRefused):
            message = str(verdict)
        else:
            message = f"{self.root} has refused {what} ({said})."
        self.redact(error := Declined(message, reply))
        return error

    @contextlib.asynccontextmanager
    async def _replying(
        self, method: str, url: str, query: Mapping[str, str], body: Payload | None
    ) -> AsyncIterator[ClientResponse]:
        if (renew := self.endpoint.renew_key) and time.monotonic() >= self._renew_at:
            await self._renew(renew, self._key)
            self._renew_at = time.monotonic() + _TOKEN_SECONDS
        try:
            async with await self.http.send_once(method, url, query, body) as reply:
                if 200 <= reply.status < 300:
                    yield reply
                    return
                said = ErrorReply.parse(reply.status, json_or_text(await self.http.read(reply)), reply.headers, None)
        except (*self.http.errors, RowFailed) as error:
            failure = NoReply(f"{url} gave no whole reply: {str(error) or type(error).__name__}.")
        else:
            if said.status < 500 and said.status != 408:
                raise self.declined(f"{method} {url.removeprefix(self.root)}", said)
            failure = NoReply(f"{url} has failed ({said.label}: {said.message[:1000]}).")
        self.redact(failure)
        raise failure


@contextlib.contextmanager
def unless_missing() -> Iterator[None]:
    """Go on after the block if the service says that there is no such thing."""
    try:
        yield
    except Declined as error:
        if error.reply.status not in (404, 410):
            raise


def file_body(file: IO[bytes], content_type: str) -> Payload:
    """Make a request's body of a whole file. aiohttp closes what it is given, so it gets a copy of the descriptor."""
    from aiohttp import BufferedReaderPayload

    file.seek(0)
    return BufferedReaderPayload(open(os.dup(file.fileno()), "rb"), content_type=content_type)
