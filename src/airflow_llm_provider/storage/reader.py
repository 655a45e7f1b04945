"""A seekable file over ranged reads."""

from __future__ import annotations

import io
import os
from collections import deque
from collections.abc import Callable
from typing import Any

#: A request costs about as much as this many bytes, so no read asks for less.
_WINDOW = 2 << 20
#: A failed request repeats no more than this.
_LARGEST = 32 << 20


class RangeReader(io.RawIOBase):
    """No connection stays open between reads, which may be hours apart. A read is short only at the end."""

    def __init__(self, size: int, fetch: Callable[[range], bytes], release: Callable[[], None] | None = None) -> None:
        self._size = size
        self._fetch = fetch
        self._release = release
        self._position = 0
        # Several, since the columns of a Parquet file are read in turns.
        self._windows: deque[tuple[int, bytes]] = deque(maxlen=4)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        if position < 0:
            raise ValueError("negative seek position")
        self._position = position
        return position

    def read(self, size: int | None = -1) -> bytes:
        if self.closed:
            raise ValueError("read of closed file")
        stop = self._size if size is None or size < 0 else min(self._size, self._position + size)
        pieces = []
        while self._position < stop:
            pieces.append(self._piece(self._position, stop))
            self._position += len(pieces[-1])
        return b"".join(pieces)

    def readall(self) -> bytes:
        return self.read()

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer).cast("B")
        data = self.read(len(view))
        view[: len(data)] = data
        return len(data)

    def _piece(self, start: int, stop: int) -> bytes:
        for first, data in self._windows:
            if first <= start < first + len(data):
                return data[start - first : stop - first]
        if stop - start >= _WINDOW:
            return self._fetch(range(start, min(stop, start + _LARGEST)))
        first = max(0, min(start, self._size - _WINDOW))
        data = self._fetch(range(first, min(first + _WINDOW, self._size)))
        self._windows.append((first, data))
        return data[start - first : stop - first]

    def close(self) -> None:
        if self._release and not self.closed:
            self._release()
        self._windows.clear()
        super().close()
