"""One object for every store."""

from __future__ import annotations

import builtins
import io
import os
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO, Literal, cast, overload

from airflow_llm_provider.errors import InvalidJob, NotFound, StorageError, needs_extra
from airflow_llm_provider.storage import local
from airflow_llm_provider.storage.base import Enter, Entry, Fault, ObjectStore, Store
from airflow_llm_provider.storage.reader import RangeReader
from airflow_llm_provider.storage.retrying import Caller
from airflow_llm_provider.storage.urls import Place, parse
from airflow_llm_provider.types import Login

_SPOOL = 64 << 20
_CLOUD_TYPES = ("aws", "s3", "google_cloud_platform", "wasb", "adls")


class Storage:
    """Files by URL. Threads may share one.

    :param login: The Connection for the object store. Without one, the SDK finds its own credentials.
    :param patience: For how many seconds throttling, time-outs and outages are retried.
    """

    def __init__(self, login: Login | None = None, *, patience: float = 300) -> None:
        self._login = login
        self._patience = patience
        self._callers: dict[tuple[str, str], Caller] = {}
        self._lock = threading.Lock()
        self._given_up = threading.Event()

    def check(self, url: str) -> None:
        """Raise ``InvalidJob`` for an unknown scheme, a missing extra or a Connection that doesn't suit the URL."""
        place, _ = self._find(url)
        if place.scheme == "file" and self._login and self._login.conn_type in _CLOUD_TYPES:
            raise InvalidJob(
                f"{place.url} is a local path, but Connection {self._login.conn_id!r} is for an object store. "
                "Start the URL with s3://, gs:// or azure://, or leave the Connection out."
            )

    def give_up(self) -> None:
        """Stop waiting for a failing store: from now on each call, in any thread, makes one last try."""
        self._given_up.set()

    @overload
    def open(self, url: str, mode: Literal["rb"] = "rb", *, entry: Entry | None = None) -> IO[bytes]: ...
    @overload
    def open(self, url: str, mode: str) -> AbstractContextManager[IO[bytes]]: ...
    def open(self, url: str, mode: str = "rb", *, entry: Entry | None = None) -> AbstractContextManager[IO[bytes]]:
        """Read one version of a file (``entry``'s, if given), or write one that appears when the block ends well."""
        if mode == "rb":
            return cast(IO[bytes], io.BufferedReader(self._reader(url, entry), 64 << 10))
        if mode == "wb":
            return self._writer(url)
        raise ValueError(f"mode is 'rb' or 'wb', not {mode!r}")

    def read(self, url: str) -> bytes:
        place, call = self._find(url)
        if isinstance(call.store, local.Local):
            return call("read", place, partial(_read_file, place.key))
        return call("read", place, partial(cast(ObjectStore, call.store).get, place))

    def write(self, url: str, data: bytes) -> None:
        """Replace a file in one step."""
        self._put(url, io.BytesIO(data))

    def stat(self, url: str) -> Entry | None:
        """None where there is no such file, as for a folder."""
        place, call = self._find(url)
        with suppress(NotFound):
            return call("read", place, partial(call.store.stat, place)) if place.key else None
        return None

    def delete(self, url: str) -> None:
        place, call = self._find(url)
        with suppress(NotFound):
            call("delete", place, partial(call.store.delete, place))

    def list(self, url: str) -> builtins.list[Entry]:
        """Every file below a folder, sorted by URL."""
        return sorted(self.scan(url), key=lambda entry: entry.url)

    def scan(self, url: str, *, prefix: str = "", enter: Enter = lambda folder: True) -> Iterator[Entry]:
        """The files below a folder whose name there starts with ``prefix``, in any order, a page at a time.

        ``enter`` spares a disk the folders that the caller has no use for. An object store lists them anyway.
        """
        place, call = self._find(url)
        if isinstance(call.store, local.Local):
            try:
                yield from call.store.walk(place, prefix, enter)
            except OSError as error:
                raise call.failure("list", place, error) from None
            return
        page = partial(cast(ObjectStore, call.store).page, place, f"{place.key}/{prefix}" if place.key else prefix)
        token = None
        while True:
            entries, token = call("list", place, partial(page, token))
            yield from (entry for entry in entries if not entry.url.endswith(("/", "_$folder$")))
            if not token:
                return

    def _reader(self, url: str, entry: Entry | None) -> RangeReader:
        place, call = self._find(url)
        fetch: Callable[[range], bytes]
        if isinstance(call.store, local.Local):
            file = call("read", place, lambda: open(place.key, "rb", buffering=0))  # noqa: SIM115
            found = local.entry(place.key, os.fstat(file.fileno()))
            if entry and entry.stamp != found.stamp:
                file.close()
                raise _changed(place)
            fetch, release = lambda span: os.pread(file.fileno(), len(span), span.start), file.close
        elif pinned := entry or self.stat(url):
            found = pinned
            fetch, release = partial(cast(ObjectStore, call.store).get, place, version=found.version), None
        else:
            raise NotFound(f"Can't read {place.url}: there is no such file. {Fault.MISSING.value}")

        def whole(span: range) -> bytes:
            data = call("read", place, partial(fetch, span))
            if len(data) != len(span):
                raise _changed(place)
            return data

        return RangeReader(found.size, whole, release)

    @contextmanager
    def _writer(self, url: str) -> Iterator[IO[bytes]]:
        self._find(url)
        # The bytes are kept until the end, so that a failed upload can start again.
        with tempfile.SpooledTemporaryFile(_SPOOL) as spool:
            yield cast(IO[bytes], _KeptOpen(spool))
            self._put(url, spool)

    def _put(self, url: str, data: IO[bytes]) -> None:
        place, call = self._find(url)
        size = data.seek(0, os.SEEK_END)

        def attempt() -> None:
            data.seek(0)
            call.store.put(place, data, size)

        call("write", place, attempt)

    def _find(self, url: str) -> tuple[Place, Caller]:
        place = parse(url)
        key = (place.scheme, place.account)
        with self._lock:
            if key not in self._callers:
                self._callers[key] = Caller(_connect(place, self._login), self._patience, self._given_up)
            return place, self._callers[key]


class _KeptOpen(io.RawIOBase):
    """Writes to a file that outlives it: wrappers such as ``TextIOWrapper`` close what they are given."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def writable(self) -> bool:
        return True

    def tell(self) -> int:
        return self._file.tell()

    def write(self, data: bytes) -> int:  # type: ignore[override]
        try:
            return self._file.write(data)
        except OSError as error:
            raise StorageError(f"Can't keep an upload in {tempfile.gettempdir()}: {error}. Free some space.") from error


def _read_file(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()


def _changed(place: Place) -> StorageError:
    return StorageError(f"Can't read {place.url}. {Fault.CHANGED.value}")


def _connect(place: Place, login: Login | None) -> Store:
    match place.scheme:
        case "s3":
            with needs_extra("s3", "An s3:// URL"):
                from airflow_llm_provider.storage.s3 import S3
            return S3(login)
        case "gs":
            with needs_extra("gcs", "A gs:// URL"):
                from airflow_llm_provider.storage.gcs import GCS
            return GCS(login)
        case "azure":
            with needs_extra("azure", "An azure:// URL"):
                from airflow_llm_provider.storage.azure import Azure
            return Azure(login, place.account)
    return local.Local()
