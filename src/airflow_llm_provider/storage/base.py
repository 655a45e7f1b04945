"""What each store provides. A store makes one try and raises its SDK's errors; ``Storage`` does the rest."""

from __future__ import annotations

import enum
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import IO, Any, Protocol

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.storage.urls import Place
from airflow_llm_provider.types import Login

CONNECT_TIMEOUT = 5
READ_TIMEOUT = 30
CONNECTIONS = 32
PAGE_SIZE = 1000


@dataclass(frozen=True)
class Entry:
    """A file. Its stamp changes whenever its content does."""

    url: str
    size: int
    stamp: str

    @classmethod
    def of(cls, place: Place, key: str, size: int, version: object) -> Entry:
        tag = str(version).strip('"')
        return cls(replace(place, key=key).url, size, f"{size}-{tag}")

    @property
    def version(self) -> str:
        return self.stamp.partition("-")[2]


class Fault(enum.Enum):
    """Why a call failed, and what the user can do about it."""

    MISSING = "Check the path."
    NO_BUCKET = "Check the name of the bucket or container, and the Connection's account and endpoint."
    DENIED = "Check the credentials, and that they may list, read, write and delete there."
    FULL = "The disk or quota is full. Free some space and run it again: what was saved is kept."
    CHANGED = "The file changed while it was in use. Run it again once nothing writes to it."
    BUSY = "The store is throttling or failing. Run it again later: what was saved is kept."
    UNREACHABLE = "Check the endpoint and the network."
    OTHER = "Check the path and the Connection."

    @classmethod
    def of_status(cls, status: int | None) -> Fault:
        known = {401: cls.DENIED, 403: cls.DENIED, 404: cls.MISSING, 412: cls.CHANGED, 416: cls.CHANGED, 507: cls.FULL}
        return cls.BUSY if status in (408, 429, 500, 502, 503, 504) else known.get(status or 0, cls.OTHER)


#: Told a folder's path below the one being listed, says whether anything in it is wanted.
Enter = Callable[[str], bool]


class Store(Protocol):
    def stat(self, place: Place) -> Entry | None:
        """None for a folder."""

    def put(self, place: Place, data: IO[bytes], size: int) -> None:
        """Make all of ``data`` visible, or none of it."""

    def delete(self, place: Place) -> None: ...

    def judge(self, error: BaseException) -> Fault | None:
        """None for an error that isn't this store's."""


class ObjectStore(Store, Protocol):
    def page(self, place: Place, prefix: str, token: str | None) -> tuple[list[Entry], str | None]:
        """Some of the objects whose key starts with ``prefix``, and the token for the next ones."""

    def get(self, place: Place, span: range | None = None, version: str | None = None) -> bytes:
        """The whole object, or a span of one version of it."""


def upload(data: IO[bytes], writer: Any) -> None:
    """Copy to one of smart-open's writers, so that nothing lands after a failure."""
    try:
        shutil.copyfileobj(data, writer, 1 << 20)
        writer.close()
    except BaseException:
        # Some would upload what they hold when they are collected, perhaps over newer content.
        writer.close = lambda: None
        with suppress(Exception):
            writer.terminate()
        raise


def options(login: Login | None, conn_types: tuple[str, ...], unsupported: Iterable[str] = ()) -> dict[str, Any]:
    """A Connection's extras that are set, less the prefix that old versions of Airflow gave them."""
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
