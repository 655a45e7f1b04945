"""Every store has the ``Store`` interface. The three object stores also share ``ObjectStore``."""

from __future__ import annotations

import os
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import IO, Any, Protocol

from airflow_llm_provider.errors import InvalidJob, NotFound
from airflow_llm_provider.storage.faults import Fault, Retrier
from airflow_llm_provider.storage.reader import RangeReader
from airflow_llm_provider.storage.urls import Location
from airflow_llm_provider.types import Login

CONNECT_TIMEOUT = 5
READ_TIMEOUT = 30
CONNECTIONS = 32
PAGE_SIZE = 1000


@dataclass(frozen=True)
class Entry:
    """An entry describes a file. Its stamp changes whenever the file's content does."""

    url: str
    size: int
    stamp: str

    @classmethod
    def of(cls, location: Location, key: str, size: int, version: object) -> Entry:
        tag = str(version).strip('"')
        return cls(replace(location, key=key).url, size, f"{size}-{tag}")

    @property
    def version(self) -> str:
        return self.stamp.partition("-")[2]


@dataclass(frozen=True)
class SignedUrl:
    """Lets whoever holds it read one version of one object for a while."""

    url: str = field(repr=False)
    #: What a request must send so that the store refuses any other version.
    headers: dict[str, str] = field(default_factory=dict)


class Store(Protocol):
    """A method makes one try and raises the SDK's errors, unless it makes many requests and so takes ``retry``."""

    def check(self, location: Location) -> None:
        """Raise ``InvalidJob`` if the store's Connection doesn't suit the location."""
        return

    def stat(self, location: Location) -> Entry | None:
        """Describe a file, or return None for a folder."""

    def get(self, location: Location) -> bytes: ...

    def put(self, location: Location, data: IO[bytes]) -> None:
        """Make all of ``data`` visible, from its start, or none of it."""

    def delete(self, location: Location) -> None: ...

    def open(self, location: Location, entry: Entry | None, retry: Retrier) -> RangeReader:
        """Open the version of a file that ``entry`` describes, or else its current one."""

    def scan(self, location: Location, prefix: str, enter: Callable[[str], bool], retry: Retrier) -> Iterator[Entry]:
        """Yield the files that ``Storage.scan`` describes."""

    def object_store(self, location: Location) -> tuple[str, dict[str, str]]:
        """Return the URL and the options with which Rust's ``object_store`` reaches the location as we do."""
        return location.url, {}

    def classify(self, error: BaseException) -> Fault | None:
        """Say which fault an error stands for, or return None if the error isn't this store's."""


class ObjectStore(Store, Protocol):
    def get(self, location: Location, span: range | None = None, version: str | None = None) -> bytes:
        """Return the whole object, or a span of one version of it."""

    def page(self, location: Location, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        """Return some of the objects whose key starts with ``prefix``, and the token for the next ones."""

    def sign(self, location: Location, version: str, seconds: int) -> SignedUrl: ...

    def writer(self, location: Location, size: int) -> Any:
        """Return one of smart-open's writers."""

    def put(self, location: Location, data: IO[bytes]) -> None:
        writer = self.writer(location, size=data.seek(0, os.SEEK_END))
        data.seek(0)
        try:
            shutil.copyfileobj(data, writer, 1 << 20)
            writer.close()
        except BaseException:
            # Some writers would upload what they hold when they are collected, perhaps over newer content.
            writer.close = lambda: None
            with suppress(Exception):
                writer.terminate()
            raise

    def open(self, location: Location, entry: Entry | None, retry: Retrier) -> RangeReader:
        with suppress(NotFound):
            if found := entry or (location.key and retry("read", location, self.stat)):
                get = partial(self.get, version=found.version)
                return RangeReader(found.url, found.size, lambda span: retry("read", location, partial(get, span=span)))
        raise NotFound(f"Can't read {location.url}: there is no such file. {Fault.MISSING.value}")

    def scan(self, location: Location, prefix: str, enter: Callable[[str], bool], retry: Retrier) -> Iterator[Entry]:
        prefix, token = f"{location.key}/{prefix}" if location.key else prefix, None
        while True:
            entries, token = retry("list", location, partial(self.page, prefix=prefix, token=token))
            yield from (entry for entry in entries if not entry.url.endswith(("/", "_$folder$")))
            if not token:
                return


def extras(login: Login | None, conn_types: tuple[str, ...], unsupported: Iterable[str] = ()) -> dict[str, Any]:
    """Return the extras that a Connection sets, without the prefix that old versions of Airflow gave them."""
    if login is None:
        return {}
    if login.conn_type not in (*conn_types, "generic", "", None):
        raise InvalidJob(
            f"Connection {login.conn_id!r} has the type {login.conn_type!r}, "
            f"and this store needs one of the type {' or '.join(map(repr, conn_types))}."
        )
    prefix = f"extra__{login.conn_type}__"
    found = {key.removeprefix(prefix): value for key, value in login.extra.items() if value not in (None, "", {})}
    for name in unsupported:
        if found.get(name):
            raise refusal(login, f"sets {name!r}, which is not supported")
    return found


def refusal(login: Login | None, problem: str) -> InvalidJob:
    subject = f"Connection {login.conn_id!r}" if login else "The worker's environment"
    return InvalidJob(f"{subject} {problem}. The manual's page on storage lists the ways to sign in.")
