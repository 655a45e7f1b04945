"""Notes which files the user's code opens, and whether it touches anything else, by an audit hook.

There is one record for the process, because one job's code may use what another's has read and kept.
"""

import contextlib
import functools
import hashlib
import importlib.util
import os
import site
import stat
import sys
import sysconfig
import threading
import time
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

INSTALLED = tuple(
    folder + os.sep for folder in (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), *site.getsitepackages())
)
_OPENS = {"open", "os.listdir", "os.scandir"}
_UNSTAMPABLE = {
    *("socket.connect", "socket.getaddrinfo", "socket.gethostbyname", "socket.sendmsg", "socket.sendto"),
    *("socket.__new__", "subprocess.Popen", "os.exec", "os.fork", "os.posix_spawn", "os.system", "os.chdir"),
    *("sqlite3.connect", "ctypes.dlopen", "_thread.start_new_thread", "_thread.start_joinable_thread"),
}
_EVENTS = _OPENS | _UNSTAMPABLE
# Past these, looking at the files again would take longer than a replay.
_MOST_FILES, _MOST_BYTES = 1000, 256 << 20

_noting = ContextVar("noting", default=False)


class _Read(NamedTuple):
    status: object
    content: str
    at: float


class _Record:
    def __init__(self) -> None:
        self.files: dict[str, _Read] = {}
        #: The record is whole for jobs that began after this time.
        self.whole_since = 0.0
        self.lock = threading.Lock()

    def add(self, path: str) -> None:
        status, known = _status(path), self.files.get(path)
        content = known.content if known and known.status == status else _content(path)
        with self.lock:
            if content is None or len(self.files) >= _MOST_FILES:
                self.files.clear()
                note_unstampable()
                return
            if known and known.content != content:
                self.whole_since = max(self.whole_since, known.at)
            self.files[path] = _Read(status, content, time.monotonic())


_record = _Record()


def is_installed(path: str) -> bool:
    """Say whether a file is part of Python, or of an installed package."""
    return path.startswith(INSTALLED)


@contextlib.contextmanager
def noting_reads(noting: bool = True) -> Iterator[None]:
    """Note, or stop noting, what this block reads. That holds for the tasks that it begins too."""
    if noting:
        listen()
    before = _noting.get()
    _noting.set(noting)
    try:
        yield
    finally:
        _noting.set(before)


def note_unstampable() -> None:
    """Take note that results depend on something that can't be looked at again."""
    _record.whole_since = time.monotonic()


def reads_since(began: float) -> dict[str, str] | None:
    """Return a hash of each file that was read since then, or None if something else was touched."""
    with _record.lock:
        if _record.whole_since >= began:
            return None
        return {path: read.content for path, read in _record.files.items() if read.at >= began}


def reads_unchanged(reads: Mapping[str, str] | None) -> bool:
    """Say whether each of the files still has the content that was read. This blocks."""
    return reads is not None and all(_content(path) == content for path, content in reads.items())


@functools.cache
def listen() -> None:
    sys.addaudithook(_on_event)


def is_listening() -> bool:
    """Say whether this process has code whose reads count, which may use what any other code has read."""
    return listen.cache_info().currsize > 0


def _on_event(event: str, arguments: tuple[Any, ...]) -> None:
    if event not in _EVENTS or not _noting.get():
        return
    with noting_reads(False):
        try:
            if event in _UNSTAMPABLE:
                note_unstampable()
            elif path := _path_read(event, arguments, sys._getframe(1).f_code.co_filename):
                _record.add(path)
        except Exception:  # An error here would be raised in the user's code.
            note_unstampable()


def _path_read(event: str, arguments: tuple[Any, ...], caller: str) -> str | None:
    if isinstance(arguments[0], int) or (event == "open" and arguments[2] & os.O_ACCMODE == os.O_WRONLY):
        return None
    path = os.fsdecode(arguments[0] or ".")
    path.encode()  # A name that isn't text couldn't be stored.
    if caller.startswith("<frozen importlib"):
        if event != "open" or is_installed(path):
            return None
        return importlib.util.source_from_cache(path) if "__pycache__" in path else path
    return path


def _status(path: str) -> object:
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _content(path: str) -> str | None:
    """Hash a file, or the names in a folder. A pipe, a device and a very large file have no hash."""
    try:
        status = os.stat(path)
        if stat.S_ISDIR(status.st_mode):
            return hashlib.sha256(repr(sorted(os.listdir(path))).encode()).hexdigest()[:24]
        if not stat.S_ISREG(status.st_mode) or status.st_size > _MOST_BYTES:
            return None
        with open(path, "rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:24]
    except OSError as error:
        return type(error).__name__
