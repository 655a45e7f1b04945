"""The one connection between a task and an agent. Both ends run this module.

It carries calls in both directions, and all the task's connections to the engine. Each end keeps what it has sent until
the other confirms it. So when the connection breaks and a new one is made, nothing is lost, and nothing else notices.
"""

from __future__ import annotations

import asyncio
import contextlib
import inspect
import itertools
import json
import struct
import time
from collections.abc import Callable, Coroutine, Mapping
from typing import Any, cast

from airflow_llm_provider import errors
from airflow_llm_provider.runtimes.far.tls import Reader, Writer
from airflow_llm_provider.runtimes.local.state import HOST
from airflow_llm_provider.threads import first_of

# A frame's kind, its stream or call, and the length of what follows.
_HEAD = struct.Struct("!BQI")
_CONFIRM, _OPEN, _DATA, _CLOSE, _CALL, _REPLY, _TAKEN = range(7)
_CONFIRM_EVERY, _MOST_UNCONFIRMED = 1 << 20, 32 << 20
# A stream stops reading while this much of it lies at the other end, and hears of each quarter that is passed on.
_WINDOW = 1 << 20


class LinkClosed(errors.EngineError):
    """The other end is gone for good."""


class Link:
    """:param handlers: The functions that the other end may call.
    :param as_agent: Only the agent opens connections when it is asked to, so a pod can't reach into the worker.
    """

    def __init__(self, handlers: Mapping[str, Callable[..., Any]], *, as_agent: bool) -> None:
        self.heard_at = time.monotonic()
        self._handlers, self._as_agent = handlers, as_agent
        self._writer: Writer | None = None
        self._closed = False
        #: What the other end hasn't confirmed yet. The last ``_unsent`` bytes of it have not been written.
        self._kept = bytearray()
        self._unsent = self._confirmed = self._received = self._reported = 0
        self._numbers = itertools.count(1)
        self._streams: dict[int, _Stream] = {}
        self._paused: set[_Stream] = set()
        self._calls: dict[int, asyncio.Future[Any]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def connected(self) -> bool:
        return self._writer is not None

    @property
    def congested(self) -> bool:
        return len(self._kept) > _MOST_UNCONFIRMED

    async def carry(self, reader: Reader, writer: Writer, silence: float) -> None:
        """Use this connection until it ends, or has been silent for that many seconds."""
        self.heard_at = time.monotonic()
        try:
            await first_of(self._beat(writer, silence), self._read(reader, writer))
        finally:
            self._writer = None

    async def call(self, function: str, /, **arguments: Any) -> Any:
        """Call one of the other end's handlers."""
        if self._closed:
            raise LinkClosed("The link is closed.")
        number = next(self._numbers)
        self._calls[number] = asyncio.Future()
        self._send(_CALL, number, json.dumps([function, arguments]).encode())
        try:
            return await self._calls[number]
        finally:
            del self._calls[number]

    def tell(self, function: str, /, **arguments: Any) -> None:
        """Call a handler without waiting for it."""
        self._send(_CALL, 0, json.dumps([function, arguments]).encode())

    async def forward(self, port: int) -> asyncio.Server:
        """Listen on this machine's loopback, and pass each connection on to a port on the agent's."""

        def accept() -> _Stream:
            self._send(_OPEN, number := next(self._numbers), str(port).encode())
            return _Stream(self, number)

        return await asyncio.get_running_loop().create_server(accept, HOST, 0, backlog=4096)

    def close(self) -> None:
        self._closed = True
        for task in self._tasks:
            task.cancel()
        for stream in list(self._streams.values()):
            stream.close()
        for call in self._calls.values():
            if not call.done():
                call.set_exception(LinkClosed("The link is closed."))

    def _send(self, kind: int, number: int, body: bytes = b"") -> None:
        if self._closed:
            return
        if not self._unsent:  # All that one turn of the loop sends is written at once.
            asyncio.get_running_loop().call_soon(self._flush)
        self._kept += _HEAD.pack(kind, number, len(body)) + body
        self._unsent += _HEAD.size + len(body)

    def _flush(self) -> None:
        if self._writer and self._unsent:
            _write(self._writer, bytes(self._kept[-self._unsent :]))
            self._unsent = 0

    def _confirm(self, writer: Writer) -> None:
        self._reported = self._received
        _write(writer, _HEAD.pack(_CONFIRM, self._received, 0))

    async def _beat(self, writer: Writer, silence: float) -> None:
        """The confirmations are the heartbeat too."""
        while time.monotonic() - self.heard_at < silence:
            self._confirm(writer)
            await asyncio.sleep(min(1, silence / 4))

    async def _read(self, reader: Reader, writer: Writer) -> None:
        buffer = bytearray()
        while data := await reader.read(1 << 18):
            self.heard_at = time.monotonic()
            buffer += data
            while len(buffer) >= _HEAD.size:
                kind, number, length = _HEAD.unpack_from(buffer)
                if len(buffer) < (size := _HEAD.size + length):
                    break
                if kind == _CONFIRM:
                    self._forget_up_to(number, writer)
                else:
                    self._received += size
                    self._handle(kind, number, bytes(buffer[_HEAD.size : size]))
                del buffer[:size]
            if self._received - self._reported > _CONFIRM_EVERY:
                self._confirm(writer)

    def _forget_up_to(self, confirmed: int, writer: Writer) -> None:
        del self._kept[: confirmed - self._confirmed]
        self._confirmed = confirmed
        if not self._writer:  # A connection's first confirmation says from where to send again.
            self._writer, self._unsent = writer, len(self._kept)
            self._flush()
        while self._paused and not self.congested:
            self._paused.pop().regulate()

    def _handle(self, kind: int, number: int, body: bytes) -> None:
        if kind == _DATA and number in self._streams:
            self._streams[number].write(body)
        elif kind == _TAKEN and number in self._streams:
            self._streams[number].taken(int(body))
        elif kind == _CLOSE and number in self._streams:
            self._streams[number].close()
        elif kind == _OPEN and self._as_agent:
            self._spawn(_Stream(self, number).connect(int(body)))
        elif kind == _CALL:
            self._spawn(self._answer(number, *json.loads(body)))
        elif kind == _REPLY and (call := self._calls.get(number)) and not call.done():
            failure, value = json.loads(body)
            if failure:
                known = (errors.InvalidJob, errors.StorageError)
                call.set_exception({kind.__name__: kind for kind in known}.get(failure, errors.EngineError)(value))
            else:
                call.set_result(value)

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _answer(self, number: int, function: str, arguments: dict[str, Any]) -> None:
        try:
            result = self._handlers[function](**arguments)
            reply = [None, await result if inspect.isawaitable(result) else result]
        except Exception as error:
            reply = [type(error).__name__, str(error) if isinstance(error, errors.ProviderError) else repr(error)]
        if number:
            self._send(_REPLY, number, json.dumps(reply).encode())


def _write(writer: Writer, data: bytes) -> None:
    with contextlib.suppress(OSError, RuntimeError):  # The connection has ended, as its reader is about to find.
        writer.write(data)


class _Stream(asyncio.Protocol):
    """This end of one forwarded connection."""

    def __init__(self, link: Link, number: int) -> None:
        self._link, self._number = link, number
        self._transport: asyncio.Transport | None = None
        self._early = bytearray()
        #: The bytes that we have sent and the other end hasn't passed on, and those that we owe it word of.
        self._outstanding = self._owed = 0
        self._blocked = False
        link._streams[number] = self

    async def connect(self, port: int) -> None:
        try:
            await asyncio.get_running_loop().create_connection(lambda: self, HOST, port)
        except OSError:
            self.connection_lost(None)

    def write(self, data: bytes) -> None:
        if not self._transport:
            self._early += data
        elif not self._transport.is_closing():
            self._transport.write(data)
            self._owed += len(data)
            self._report()

    def taken(self, count: int) -> None:
        self._outstanding -= count
        self.regulate()

    def regulate(self) -> None:
        """Read only while both the link and the reader at its other end keep up."""
        if not self._transport or self._transport.is_closing():
            return
        if self._link.congested:
            self._link._paused.add(self)
        if self._link.congested or self._outstanding > _WINDOW:
            self._transport.pause_reading()
        else:
            self._transport.resume_reading()

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        self._report()

    def _report(self) -> None:
        if self._owed >= _WINDOW // 4 and not self._blocked:
            self._link._send(_TAKEN, self._number, str(self._owed).encode())
            self._owed = 0

    def close(self) -> None:
        del self._link._streams[self._number]
        if self._transport:
            self._transport.close()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.write(bytes(self._early))
        self._early.clear()
        if self._link._closed or self._number not in self._link._streams:
            transport.close()

    def data_received(self, data: bytes) -> None:
        self._link._send(_DATA, self._number, data)
        self._outstanding += len(data)
        self.regulate()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._link._streams.pop(self._number, None):
            self._link._send(_CLOSE, self._number)
