"""A local or mounted disk."""

from __future__ import annotations

import errno
import logging
import os
import re
import shutil
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import IO

from airflow_llm_provider.storage.base import Enter, Entry, Fault
from airflow_llm_provider.storage.urls import Place

log = logging.getLogger(__name__)

_FAULTS = {
    errno.ENOENT: Fault.MISSING,
    errno.EACCES: Fault.DENIED,
    errno.EPERM: Fault.DENIED,
    errno.EROFS: Fault.DENIED,
    errno.ENOSPC: Fault.FULL,
    errno.EDQUOT: Fault.FULL,
    errno.EFBIG: Fault.FULL,
    # Network file systems recover from these.
    errno.ESTALE: Fault.BUSY,
    errno.ETIMEDOUT: Fault.BUSY,
    errno.EAGAIN: Fault.BUSY,
}


#: What a killed writer leaves behind.
DRAFT_NAME = re.compile(r"(^|/)\.[0-9a-f]{32}\.tmp$")


def entry(path: str, status: os.stat_result) -> Entry:
    # The ctime shows a rewrite that put the old mtime back, as `cp -p` and `rsync -t` do.
    return Entry(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}")


class Local:
    def stat(self, place: Place) -> Entry | None:
        status = _status(place.key)
        return entry(place.key, status) if status and stat.S_ISREG(status.st_mode) else None

    def walk(self, place: Place, prefix: str, enter: Enter) -> Iterator[Entry]:
        def below(folder: str, above: frozenset[tuple[int, int]]) -> Iterator[Entry]:
            try:
                names = os.listdir(os.path.join(place.key, folder))
            except (FileNotFoundError, NotADirectoryError):
                return
            for name in (folder + name for name in names if (folder + name).startswith(prefix)):
                path = os.path.join(place.key, name)
                if (status := _status(path)) is None:
                    if os.path.islink(path):
                        log.warning("Skipping %s: it is a link to a file that doesn't exist.", path)
                elif stat.S_ISREG(status.st_mode):
                    yield entry(path, status)
                elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in above and enter(name):
                    yield from below(name + "/", above | {(status.st_dev, status.st_ino)})

        if root := _status(place.key):
            yield from below("", frozenset({(root.st_dev, root.st_ino)}))

    def put(self, place: Place, data: IO[bytes], size: int) -> None:
        folder = os.path.dirname(place.key)
        os.makedirs(folder, exist_ok=True)
        draft = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
        try:
            with open(draft, "xb") as file:
                shutil.copyfileobj(data, file, 1 << 20)
                file.flush()
                os.fsync(file.fileno())
            os.replace(draft, place.key)
        except BaseException:
            with suppress(OSError):
                os.unlink(draft)
            raise
        # Without this a power cut could keep a later delete and lose the rename. Some mounts can't sync a folder.
        with suppress(OSError), _descriptor(folder) as descriptor:
            os.fsync(descriptor)

    def delete(self, place: Place) -> None:
        with suppress(NotADirectoryError):
            os.unlink(place.key)

    def judge(self, error: BaseException) -> Fault | None:
        return _FAULTS.get(error.errno or 0, Fault.OTHER) if isinstance(error, OSError) else None


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextmanager
def _descriptor(folder: str) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)
