"""This store is a local or mounted disk."""

import errno
import os
import re
import shutil
import stat
import uuid
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.storage.base import Entry, Store
from airflow_llm_provider.storage.faults import Fault, Retrier
from airflow_llm_provider.storage.reader import RangeReader, file_changed
from airflow_llm_provider.storage.urls import Location
from airflow_llm_provider.types import Login

#: A file has such a name until it is complete, so a killed writer leaves one behind.
TEMPORARY_NAME = re.compile(r"(^|/)\.[0-9a-f]{32}\.tmp$")
_FAULTS = {
    errno.ENOENT: Fault.MISSING,
    **dict.fromkeys((errno.EACCES, errno.EPERM, errno.EROFS), Fault.DENIED),
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), Fault.FULL),
    # Network file systems recover from these.
    **dict.fromkeys((errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN), Fault.BUSY),
}


class Local(Store):
    def __init__(self, login: Login | None) -> None:
        self._login = login

    def check(self, location: Location) -> None:
        if self._login and self._login.conn_type in ("aws", "s3", "google_cloud_platform", "wasb", "adls"):
            raise InvalidJob(
                f"{location.url} is a local path, but Connection {self._login.conn_id!r} is for an object store. "
                "Start the URL with s3://, gs:// or azure://, or leave the Connection out."
            )

    def stat(self, location: Location) -> Entry | None:
        status = _status(location.key)
        return _entry(location.key, status) if status and stat.S_ISREG(status.st_mode) else None

    def get(self, location: Location) -> bytes:
        return Path(location.key).read_bytes()

    def open(self, location: Location, entry: Entry | None, retry: Retrier) -> RangeReader:
        file = retry("read", location, lambda _: open(location.key, "rb", buffering=0))  # noqa: SIM115
        found = _entry(location.key, os.fstat(file.fileno()))
        if entry and entry.stamp != found.stamp:
            file.close()
            raise file_changed(location.url)

        def fetch(span: range) -> bytes:
            data = retry("read", location, lambda _: os.pread(file.fileno(), len(span), span.start))
            # A file can be rewritten in place while it is open. One that another has replaced keeps its content.
            status = retry("read", location, lambda _: os.fstat(file.fileno()))
            if status.st_nlink and _entry(location.key, status).stamp != found.stamp:
                raise file_changed(location.url)
            return data

        return RangeReader(location.url, found.size, fetch, file.close)

    def scan(self, location: Location, prefix: str, enter: Callable[[str], bool], retry: Retrier) -> Iterator[Entry]:
        def below(folder: str, above: frozenset[tuple[int, int]]) -> Iterator[Entry]:
            try:
                names = os.listdir(os.path.join(location.key, folder))
            except (FileNotFoundError, NotADirectoryError):
                return
            for name in (folder + name for name in names if (folder + name).startswith(prefix)):
                path = os.path.join(location.key, name)
                if (status := _status(path)) is None:
                    if os.path.islink(path) and enter(name):
                        raise InvalidInput(f"{path} is a link to something that doesn't exist. Mend or remove it.")
                elif stat.S_ISREG(status.st_mode):
                    yield _entry(path, status)
                elif stat.S_ISDIR(status.st_mode) and (status.st_dev, status.st_ino) not in above and enter(name):
                    yield from below(name + "/", above | {(status.st_dev, status.st_ino)})

        try:
            if root := _status(location.key):
                yield from below("", frozenset({(root.st_dev, root.st_ino)}))
        except OSError as error:
            raise retry.translate("list", location, error) from None

    def put(self, location: Location, data: IO[bytes]) -> None:
        data.seek(0)
        folder = os.path.dirname(location.key)
        os.makedirs(folder, exist_ok=True)
        temporary = os.path.join(folder, f".{uuid.uuid4().hex}.tmp")
        try:
            with open(temporary, "xb") as file:
                shutil.copyfileobj(data, file, 1 << 20)
                file.flush()
                os.fsync(file.fileno())
            os.replace(temporary, location.key)
        except BaseException:
            with suppress(OSError):
                os.unlink(temporary)
            raise
        # Without this a power cut could keep a later delete and lose the rename. Some mounts can't sync a folder.
        with suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)

    def delete(self, location: Location) -> None:
        with suppress(NotADirectoryError):
            os.unlink(location.key)

    def classify(self, error: BaseException) -> Fault | None:
        return _FAULTS.get(error.errno or 0, Fault.OTHER) if isinstance(error, OSError) else None


def _entry(path: str, status: os.stat_result) -> Entry:
    # The ctime shows a rewrite that put the old mtime back, as `cp -p` and `rsync -t` do.
    return Entry(path, status.st_size, f"{status.st_size}-{status.st_mtime_ns}-{status.st_ctime_ns}")


def _status(path: str) -> os.stat_result | None:
    try:
        return os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None
