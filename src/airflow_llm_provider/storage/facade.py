"""``Storage`` finds the store for a URL, and retries the calls to it."""

import builtins
import io
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO, Literal, cast, overload

from airflow_llm_provider.errors import NotFound, StorageError, needs_extra
from airflow_llm_provider.storage.base import Entry, ObjectStore, SignedUrl, Store
from airflow_llm_provider.storage.faults import Retrier
from airflow_llm_provider.storage.local import Local
from airflow_llm_provider.storage.urls import Location, parse
from airflow_llm_provider.types import Login


class Storage:
    """Reads and writes files by URL. Threads may share one.

    :param login: The Connection for the object store. Without one, the SDK finds its own credentials.
    :param patience: For how many seconds throttling, time-outs and outages are retried.
    """

    def __init__(self, login: Login | None = None, *, patience: float = 300) -> None:
        self._login = login
        self._patience = patience
        self._stores: dict[tuple[str, str], tuple[Store, Retrier]] = {}
        self._lock = threading.Lock()
        self._given_up = threading.Event()

    def check(self, url: str) -> None:
        """Raise ``InvalidJob`` for an unknown scheme, a missing extra or a Connection that doesn't suit the URL."""
        location, store, _ = self._find(url)
        store.check(location)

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
            location, store, retry = self._find(url)
            return cast(IO[bytes], io.BufferedReader(store.open(location, entry, retry), 64 << 10))
        if mode == "wb":
            return self._writer(url)
        raise ValueError(f"mode is 'rb' or 'wb', not {mode!r}")

    def read(self, url: str) -> bytes:
        location, store, retry = self._find(url)
        return retry("read", location, store.get)

    def write(self, url: str, data: bytes) -> None:
        """Replace a file in one step."""
        location, store, retry = self._find(url)
        retry("write", location, partial(store.put, data=io.BytesIO(data)))

    def stat(self, url: str) -> Entry | None:
        """Describe a file. The result is None for a folder, or if there is no such file."""
        location, store, retry = self._find(url)
        with suppress(NotFound):
            return retry("read", location, store.stat) if location.key else None
        return None

    def sign(self, entry: Entry, seconds: int) -> SignedUrl:
        """Return a URL at which that version of an object can be read for that long, without credentials."""
        location, store, retry = self._find(entry.url)
        sign = partial(cast(ObjectStore, store).sign, version=entry.version, seconds=seconds)
        return retry("sign a URL for", location, sign)

    def object_store(self, url: str) -> tuple[str, dict[str, str]]:
        """Return a URL and ``storage_options`` for deltalake, which can't write through us. They hold secrets."""
        location, store, retry = self._find(url)
        return retry("get credentials for", location, store.object_store)

    def delete(self, url: str) -> None:
        location, store, retry = self._find(url)
        with suppress(NotFound):
            retry("delete", location, store.delete)

    def list(self, url: str) -> builtins.list[Entry]:
        """Return every file below a folder, sorted by URL."""
        return sorted(self.scan(url), key=lambda entry: entry.url)

    def scan(self, url: str, *, prefix: str = "", enter: Callable[[str], bool] = lambda path: True) -> Iterator[Entry]:
        """Yield the files below a folder whose path there starts with ``prefix``, in any order.

        :param enter: Says whether the subfolder at a path is wanted. A store may list the others anyway.
        """
        location, store, retry = self._find(url)
        return store.scan(location, prefix, enter, retry)

    @contextmanager
    def _writer(self, url: str) -> Iterator[IO[bytes]]:
        location, store, retry = self._find(url)
        # The bytes are kept until the end, so that a failed upload can start again.
        with tempfile.SpooledTemporaryFile(64 << 20) as spool:
            yield cast(IO[bytes], _KeptOpen(spool))
            retry("write", location, partial(store.put, data=spool))

    def _find(self, url: str) -> tuple[Location, Store, Retrier]:
        location = parse(url)
        key = (location.scheme, location.account)
        with self._lock:
            if key not in self._stores:
                store = _connect(location, self._login)
                self._stores[key] = store, Retrier(store.classify, self._patience, self._given_up)
            return location, *self._stores[key]


class _KeptOpen(io.RawIOBase):
    """Writes to a file without ever closing it, since wrappers such as ``TextIOWrapper`` close what they are given."""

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


def _connect(location: Location, login: Login | None) -> Store:
    match location.scheme:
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
            return Azure(login, location.account)
    return Local(login)
