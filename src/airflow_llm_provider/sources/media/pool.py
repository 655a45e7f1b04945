"""Parsers run in processes of their own, so that one which crashes or hangs costs only its file."""

import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Generator
from multiprocessing.connection import Connection
from typing import IO

import msgspec

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.sources.media.pieces import Order, Piece, Reply, Unreadable

PROCESSES = min(16, len(os.sched_getaffinity(0)))

_decode = msgspec.msgpack.Decoder(Reply).decode


class Parsers:
    """Any thread may use it. A process starts when one is needed, and ends at the latest when this one does."""

    def __init__(self, timeout: float) -> None:
        self._timeout, self._room = timeout, threading.Semaphore(PROCESSES)
        self._idle: list[_Process] = []

    def parse(self, file: IO[bytes], order: Order) -> Generator[list[Piece], None, None]:
        """Yield a file's pieces as they come, or raise ``Unreadable``. The process is taken until the end."""
        with self._room:
            process = self._take()
            try:
                process.send(file, order)
                while not (reply := process.receive(self._timeout)).is_last:
                    yield reply.pieces
            except BaseException:
                process.end()
                raise
            self._idle.append(process)
        yield reply.pieces
        if reply.problem:
            raise Unreadable(reply.problem)

    def close(self) -> None:
        """End the processes that are idle."""
        self._idle.clear()

    def _take(self) -> "_Process":
        try:
            while not (process := self._idle.pop()).is_alive:
                pass
        except IndexError:
            return _Process()
        return process


class _Process:
    def __init__(self) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.parser", str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                # It reads strangers' files, so it gets none of the task's secrets.
                env={name: os.environ[name] for name in ("HOME", "LD_LIBRARY_PATH") if name in os.environ}
                | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
                start_new_session=True,
            )
        self._replies = Connection(os.dup(self._socket.fileno()), writable=False)
        self.end = weakref.finalize(self, _end, self._process, self._socket, self._replies)
        self._loaded: set[str] = set()

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def send(self, file: IO[bytes], order: Order) -> None:
        """Hand a file over. That the parser can't be loaded is no file's fault."""
        try:
            socket.send_fds(self._socket, [msgspec.msgpack.encode(order)], [file.fileno()])
            if order.parser not in self._loaded:
                self._replies.recv_bytes()
                self._loaded.add(order.parser)
        except (EOFError, OSError):
            self.end()
            raise ProviderError(f"The parser {order.parser} didn't start. Its error is above in the log.") from None

    def receive(self, timeout: float) -> Reply:
        try:
            if self._replies.poll(timeout):
                return _decode(self._replies.recv_bytes())
        except (EOFError, OSError, msgspec.DecodeError):
            self.end()
            if (status := self._process.returncode) == -signal.SIGTERM:
                raise ProviderError("A parser was told to stop, as when the worker shuts down.") from None
            how = signal.strsignal(-status) if status < 0 else f"status {status}"
            raise Unreadable(f"made its parser crash ({how}). Save it anew, or leave it out.") from None
        raise Unreadable(f"held its parser up for parse_timeout, {timeout:g} s. Raise that, or leave the file out.")


def _end(process: subprocess.Popen[bytes], *channels: socket.socket | Connection) -> None:
    with process:
        process.kill()
    for channel in channels:
        channel.close()
