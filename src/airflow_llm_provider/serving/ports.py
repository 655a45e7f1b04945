"""Ports on loopback for one replica."""

from __future__ import annotations

import contextlib
import random
import socket
from collections.abc import Iterator

import psutil

from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.serving.state import Lock

HOST = "127.0.0.1"
# Below the range from which the kernel picks ports for outgoing connections, and below torch's 29500.
_FIRST, _LAST, _BLOCK = 20_000, 29_000, 100


@contextlib.contextmanager
def reserve(count: int) -> Iterator[int]:
    """The first of ``count`` free ports in a row. An engine binds minutes later, so a lock keeps other tasks off."""
    starts = list(range(_FIRST, _LAST, _BLOCK))
    chance = random.SystemRandom()
    chance.shuffle(starts)
    for block in starts:
        # Anywhere in the block, since containers that share a network may not share the locks.
        start = block + chance.randrange(max(1, _BLOCK - count))
        with contextlib.ExitStack() as locks:
            blocks = [locks.enter_context(Lock(f"port-{first}")) for first in range(block, start + count, _BLOCK)]
            if all(lock.take() for lock in blocks) and all(map(is_free, range(start, start + count))):
                yield start
                return
    raise EngineError(f"No port is free between {_FIRST} and {_LAST}. Run fewer engines on this worker.")


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def listens(ancestor: int, port: int) -> bool:
    """Whether a descendant of this process listens on the port, so that no other server is taken for ours."""
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in psutil.Process(ancestor).children(recursive=True):
            with contextlib.suppress(psutil.Error):
                sockets = process.net_connections("tcp")
                if any(found.status == psutil.CONN_LISTEN and found.laddr.port == port for found in sockets):
                    return True
    return False
