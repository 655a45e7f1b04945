"""TLS over any route to an agent. Each end trusts one certificate, which the task has made for the other."""

import contextlib
import ssl
import tempfile
from typing import Protocol


class Reader(Protocol):
    async def read(self, n: int, /) -> bytes: ...


class Writer(Protocol):
    def write(self, data: bytes, /) -> None: ...


def pinned(own: str, theirs: str, *, as_agent: bool) -> ssl.SSLContext:
    """Make one end's context, from its own key and certificate and the other end's certificate, as PEM."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if as_agent else ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version, context.check_hostname = ssl.TLSVersion.TLSv1_3, False
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=theirs)
    with tempfile.NamedTemporaryFile("w") as file:  # Python takes a key only from a file.
        print(own, file=file, flush=True)
        context.load_cert_chain(file.name)
    return context


class Secured:
    """A reader and a writer in one. A route may be a channel of SSH or a WebSocket, where asyncio's TLS can't go."""

    def __init__(self, reader: Reader, writer: Writer, context: ssl.SSLContext) -> None:
        self._reader, self._writer = reader, writer
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._incoming, self._outgoing, context.protocol == ssl.PROTOCOL_TLS_SERVER)

    async def shake_hands(self) -> None:
        while True:
            try:
                self._tls.do_handshake()
                return self._flush()
            except ssl.SSLWantReadError:
                self._flush()
            except ssl.SSLError:
                raise ConnectionError("something else answers at that address") from None
            if not await self._receive(1 << 16):
                raise ConnectionError("the connection was closed at once")

    async def read(self, n: int, /) -> bytes:
        """Return all that has arrived, which is about ``n`` bytes at most, and nothing at the end."""
        while True:
            records = []
            with contextlib.suppress(ssl.SSLWantReadError):
                while record := self._tls.read(1 << 14):
                    records.append(record)
            if records or not await self._receive(n):
                return b"".join(records)

    def write(self, data: bytes, /) -> None:
        left = memoryview(data)
        while left:
            left = left[self._tls.write(left) :]
        self._flush()

    async def _receive(self, n: int) -> int:
        return self._incoming.write(await self._reader.read(n))

    def _flush(self) -> None:
        if self._outgoing.pending:
            self._writer.write(self._outgoing.read())
