"""A parser's process. Its argument is the socket on which it gets files, and its input is a pipe from the task."""

import fcntl
import itertools
import os
import pkgutil
import resource
import select
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from typing import IO

import msgspec

from airflow_llm_provider.sources.media.pieces import (
    PARSER_MEMORY,
    TEXT_BYTES,
    Order,
    Pieces,
    Reply,
    Unreadable,
    past_limit,
)

_SECONDS_BETWEEN_REPLIES = 0.1


def main(channel: socket.socket) -> None:
    _end_with_the_task()
    os.nice(5)  # The task must be able to keep the engine busy.
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    resource.setrlimit(resource.RLIMIT_DATA, (min(PARSER_MEMORY, hard) if hard > 0 else PARSER_MEMORY, hard))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    replies, parsers = Connection(os.dup(channel.fileno())), {}
    while (received := socket.recv_fds(channel, 1024, 1))[0]:
        order = msgspec.msgpack.decode(received[0], type=Order)
        if order.parser not in parsers:
            parsers[order.parser] = pkgutil.resolve_name(f"{__package__}.{order.parser}")
            replies.send_bytes(b"loaded")
        # Some libraries expect a file to have a name.
        with open("file", "rb", opener=lambda *_: received[1][0]) as file:
            for reply in _replies(parsers[order.parser], file, order):
                replies.send_bytes(msgspec.msgpack.encode(reply))


def _end_with_the_task() -> None:
    """Have the kernel send a fatal SIGIO when the task's end of the pipe closes, wherever native code is stuck."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGIO])
    fcntl.fcntl(0, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(0, fcntl.F_SETFL, os.O_ASYNC)
    if select.select([0], [], [], 0)[0]:
        sys.exit()


def _replies(parser: Callable[[IO[bytes], Order], Pieces], file: IO[bytes], order: Order) -> Iterator[Reply]:
    reply, sent, size = Reply([]), time.monotonic(), 0
    try:
        for number, (piece, make_media) in enumerate(itertools.islice(parser(file, order), order.stop)):
            if (size := size + len((piece.text or "").encode())) > TEXT_BYTES:
                raise past_limit(f"{TEXT_BYTES >> 20} MiB of text")
            if number >= order.start:
                piece.media = make_media() if make_media and order.with_media else None
                reply.pieces.append(piece)
            if piece.media or time.monotonic() - sent > _SECONDS_BETWEEN_REPLIES:
                yield reply
                reply, sent = Reply([]), time.monotonic()
    except Unreadable as error:
        reply.problem = str(error)
    except MemoryError:
        reply.problem = str(past_limit(f"{PARSER_MEMORY >> 30} GiB of memory for a parser"))
    except Exception as error:  # A library may raise anything at a damaged file.
        said = str(getattr(error, "strerror", None) or error).encode(errors="replace").decode().rstrip(".")[:100]
        reply.problem = f"is damaged, or isn't what its name says ({said or type(error).__name__}). Save it anew."
    reply.is_last = True
    yield reply


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
