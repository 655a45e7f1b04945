"""What the tasks on one worker share: records of running engines, and locks on ports and devices."""

import contextlib
import copy
import fcntl
import os
import random
import socket
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from airflow_llm_provider.errors import EngineError

HOST = "127.0.0.1"
# Below the range from which the kernel picks ports for outgoing connections, and below torch's 29500.
_FIRST, _LAST, _BLOCK = 20_000, 29_000, 100


def _root() -> Path:
    # Not TMPDIR, which two tasks on one worker may set differently.
    return Path(os.environ.get("AIRFLOW_LLM_STATE_DIR", "/tmp"))


def private_folder() -> Path:
    """Return the folder of this user's engine records. The next run acts on those, so nobody else may write there."""
    folder = _root() / f"airflow-llm-{os.getuid()}"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    found = folder.lstat()
    if found.st_uid != os.getuid() or stat.S_IMODE(found.st_mode) & 0o022:
        raise EngineError(f"{folder} can be written by another user. Remove it, or set AIRFLOW_LLM_STATE_DIR.")
    return folder


class Lock:
    """An exclusive claim on a name, across the worker's users. It ends when all who hold its descriptor have."""

    def __init__(self, name: str) -> None:
        self._ours = True
        folder = _root() / "airflow-llm-locks"
        try:
            folder.mkdir(parents=True)
            folder.chmod(0o1777)
        except FileExistsError:
            pass
        try:
            self.fd = os.open(folder / name, os.O_RDWR | os.O_CREAT | os.O_EXCL)
            os.fchmod(self.fd, 0o666)
        except FileExistsError:  # With O_CREAT, Linux refuses another user's file in a shared folder.
            self.fd = os.open(folder / name, os.O_RDWR | os.O_NOFOLLOW)

    def take(self) -> bool:
        try:
            fcntl.flock(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def read(self) -> str:
        """Return what its last holder wrote."""
        return os.pread(self.fd, 4096, 0).decode(errors="replace")

    def write(self, note: str) -> None:
        os.ftruncate(self.fd, os.pwrite(self.fd, note.encode(errors="replace"), 0))

    def hand_over(self) -> Self:
        """Pass the claim on to a ``with`` block that lasts longer than this one."""
        heir, self._ours = copy.copy(self), False
        return heir

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._ours:
            fcntl.flock(self.fd, fcntl.LOCK_UN)
            os.close(self.fd)


@contextlib.contextmanager
def reserve_ports(count: int) -> Iterator[int]:
    """Give the first of ``count`` free ports in a row. An engine binds minutes later, so a lock keeps others off."""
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


def accepts(port: int) -> bool:
    """Say whether a server is at this port. Docker's proxy accepts at once, and hangs up while there is none."""
    try:
        with socket.create_connection((HOST, port), timeout=0.2) as probe, contextlib.suppress(TimeoutError):
            return bool(probe.recv(1))
    except OSError:
        return False
    return True


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True
