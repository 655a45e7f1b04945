"""Finds an Iceberg table, in a catalog or in a folder, and has pyiceberg read its files through our storage."""

import io
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from pyiceberg.catalog import Catalog, load_catalog
from pyiceberg.exceptions import NoSuchNamespaceError, NoSuchTableError
from pyiceberg.io import FileIO, InputFile, OutputFile
from pyiceberg.table import StaticTable, Table

from airflow_llm_provider.errors import InvalidInput, InvalidJob, ProviderError, StorageError
from airflow_llm_provider.storage import Storage, join, normalise
from airflow_llm_provider.storage.urls import parse
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)

_STORAGE = "airflow-llm-storage"
_METADATA = re.compile(r"v?(\d+)(-[^/]*)?(\.gz)?\.metadata\.json")


def storage_url(location: str) -> str:
    """Iceberg's locations are plain text, so a % in a ``file:`` location isn't to be decoded."""
    return normalise(re.sub(r"^file:(//(?=/))?", "", location))


class StorageIO(FileIO):
    """pyiceberg makes this from its properties, one of which is the ``Storage``."""

    @classmethod
    def properties_for(cls, storage: Storage) -> dict[str, Any]:
        return {"py-io-impl": f"{cls.__module__}.{cls.__name__}", _STORAGE: storage}

    @property
    def storage(self) -> Storage:
        storage: Storage = self.properties[_STORAGE]
        return storage

    def new_input(self, location: str) -> InputFile:
        return _StoredFile(location, self.storage)

    def new_output(self, location: str) -> OutputFile:
        raise PermissionError("A source is only read.")

    def delete(self, location: str | InputFile | OutputFile) -> None:
        raise PermissionError("A source is only read.")


class _StoredFile(InputFile):
    def __init__(self, location: str, storage: Storage) -> None:
        super().__init__(location)
        self._storage, self._url = storage, storage_url(location)

    def __len__(self) -> int:
        return entry.size if (entry := self._storage.stat(self._url)) else len(self._storage.read(self._url))

    def exists(self) -> bool:
        return self._storage.stat(self._url) is not None

    def open(self, seekable: bool = True) -> Any:
        return io.BytesIO(self._storage.read(self._url))


def load_table(name: str, storage: Storage, catalog: Login | None) -> Table | None:
    """Return the table as it is now. None means that its folder holds nothing."""
    properties = StorageIO.properties_for(storage)
    if catalog:
        return _from_catalog(name, catalog, properties)
    if name.endswith(".metadata.json"):
        return StaticTable.from_metadata(name, properties)
    if (newest := _newest_metadata(storage, name)) is None:
        return None
    found = StaticTable.from_metadata(newest, properties)
    if _place(storage_url(found.location())) != _place(name):
        raise InvalidInput(
            f"{name} is a copy of the Iceberg table at {found.location()}, and its metadata names the files there. "
            "Read that table instead, or rewrite the copy's paths."
        )
    log.info("Reading the newest metadata file in the table's folder, %s.", newest)
    return found


def _place(url: str) -> tuple[str, str]:
    location = parse(url)
    return location.bucket, location.key if location.bucket else os.path.realpath(location.key)


def _newest_metadata(storage: Storage, folder: str) -> str | None:
    urls = (entry.url for entry in storage.scan(join(folder, "metadata")))
    found = sorted((int(match[1]), url) for url in urls if (match := _METADATA.fullmatch(url.rpartition("/")[2])))
    if not found and not any(storage.scan(folder)):
        return None
    # A commit that lost a race leaves a second file with the last number, and a table made anew one with the first.
    if not found or (found[1:] and (found[0][0] == found[1][0] or found[-1][0] == found[-2][0])):
        raise InvalidInput(
            f"The files in {folder}/metadata don't show which Iceberg table is the current one. "
            "Name it with Iceberg(table, catalog_conn_id=...), or give the URL of its metadata file as the table."
        )
    return found[-1][1]


def _from_catalog(name: str, login: Login, properties: dict[str, Any]) -> Table:
    with catalog_errors(name, login):
        return open_catalog(login, properties).load_table(name)


def open_catalog(login: Login, properties: dict[str, Any], *, writable: bool = False) -> Catalog:
    given: dict[str, Any] = {
        "init_catalog_tables": str(writable).lower(),
        **({"uri": login.host} if login.host else {}),
    }
    if login.password:
        given |= {"credential": f"{login.login}:{login.password}"} if login.login else {"token": login.password}
    given |= {**login.extra, **properties}
    return load_catalog(given.pop("name", login.conn_id), **given)


@contextmanager
def catalog_errors(name: str, login: Login) -> Iterator[None]:
    try:
        yield
    except (NoSuchTableError, NoSuchNamespaceError):
        raise InvalidJob(
            f"The catalog of Connection {login.conn_id!r} has no table {name!r}. Write it as namespace.table. "
            "For a SQL catalog, give the catalog's own name as the extra 'name'."
        ) from None
    except ProviderError:
        raise
    except Exception as error:  # Each kind of catalog raises the errors of its own client.
        cause = f"{type(error).__name__}: {error}"
        secrets = [login.password, *re.findall(r"://[^/:]*:([^@]+)@", str(login.extra.get("uri", login.host)))]
        secrets += [value for key, value in login.extra.items() if re.search("token|secret|credential|password", key)]
        for secret in filter(None, secrets):
            cause = cause.replace(str(secret), "***")
        raise StorageError(
            f"Can't use {name} in the catalog of Connection {login.conn_id!r} ({cause[:500]}). "
            "Check the Connection, and that pyiceberg's extra for this kind of catalog is installed."
        ) from None
