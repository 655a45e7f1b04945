"""Takes files from their store to a parser. Their pieces wait on the worker's disk, in files that have no name."""

import os
import shutil
import tempfile
import threading
from collections import deque
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from queue import SimpleQueue

import msgspec
from msgspec.structs import replace

from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.scratch import Kept, Scratch, disk_room
from airflow_llm_provider.sources.media import text
from airflow_llm_provider.sources.media.folder import extension
from airflow_llm_provider.sources.media.kinds import PLAIN_TEXT, Kind
from airflow_llm_provider.sources.media.pieces import Order, Piece, Unreadable, past_limit
from airflow_llm_provider.sources.media.pool import PROCESSES, Parsers
from airflow_llm_provider.storage import Entry, Storage
from airflow_llm_provider.threads import in_thread

#: More files are fetched than parsed at once, so that no parser waits for the store.
FILES_AT_ONCE = PROCESSES + 6

encode_pieces, decode_pieces = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(list[Piece]).decode


class FileReader:
    def __init__(self, storage: Storage, kind: Kind, timeout: float) -> None:
        self._storage, self._kind, self._room = storage, kind, threading.Semaphore(FILES_AT_ONCE)
        self.parsers = Parsers(timeout)

    def read(self, entry: Entry, order: Order) -> Generator[list[Piece], None, None]:
        """Yield a file's pieces, or raise ``Unreadable``. Others wait until it ends, so don't pause in it."""
        order = replace(order, parser=self._kind.parsers[extension(entry.url)])
        if entry.size > self._kind.file_bytes:
            raise past_limit(f"{self._kind.file_bytes >> 30} GiB for a file")
        if entry.url != entry.url.encode(errors="replace").decode():
            raise Unreadable("has a name that isn't UTF-8. Rename it.")
        with self._room, self._storage.open(entry.url, entry=entry) as file:
            if order.parser == PLAIN_TEXT:
                yield [piece for piece, _ in text.plain(file, order)]
                return
            with tempfile.TemporaryFile() as copy:
                try:
                    shutil.copyfileobj(file, copy, 1 << 20)
                    copy.flush()
                except OSError as error:
                    where = tempfile.gettempdir()
                    raise StorageError(f"Can't copy {entry.url} to {where}: {error}. Free some space.") from error
                os.lseek(copy.fileno(), 0, os.SEEK_SET)
                yield from self.parsers.parse(copy, order)

    def read_ahead(self, files: Iterable[tuple[Entry, Order]]) -> Generator[Iterator[Piece], None, None]:
        """Yield for each file an iterator of the wanted pieces. The next files are parsed meanwhile."""
        begun, abandoned = deque[Iterator[Piece]](), threading.Event()
        try:
            for entry, order in files:
                begun.append(self._begin(entry, order, abandoned))
                if len(begun) == FILES_AT_ONCE:
                    yield begun.popleft()
            while begun:
                yield begun.popleft()
        finally:
            abandoned.set()

    def _begin(self, entry: Entry, order: Order, abandoned: threading.Event) -> Iterator[Piece]:
        arrived, scratch = SimpleQueue[Kept | None](), Scratch(bool(disk_room()))

        def drain() -> None:
            left = (order.stop or 0) - order.start
            with closing(self.read(entry, order)) as replies:
                for pieces in replies:
                    arrived.put(scratch.keep(encode_pieces(pieces)))
                    # A parser that has nothing left to do is kept for the next file.
                    if (left := left - len(pieces)) and abandoned.is_set():
                        return

        def pieces() -> Iterator[Piece]:
            while kept := arrived.get():
                yield from decode_pieces(kept.read())
            draining.result()

        (draining := in_thread(drain)).add_done_callback(lambda _: arrived.put(None))
        return pieces()
