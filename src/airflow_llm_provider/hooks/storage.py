"""Files by URL, with an Airflow Connection."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Literal, cast

from airflow.sdk import BaseHook

from airflow_llm_provider.hooks.connections import login_for, logins

if TYPE_CHECKING:
    import pyarrow as pa

    from airflow_llm_provider.sources.spec import SourceSpec
    from airflow_llm_provider.storage import Entry, Storage

Location = str | os.PathLike[str]


class StorageHook(BaseHook):
    """Local folders, ``s3://``, ``gs://`` and ``azure://``.

    :param conn_id: A Connection to the store. Without one, the SDK finds its own credentials.
    """

    def __init__(self, conn_id: str | None = None) -> None:
        super().__init__()
        self.conn_id = conn_id

    def open(self, url: Location, mode: Literal["rb", "wb"] = "rb") -> Any:
        """A binary file, for a ``with`` block. One that is written appears whole when the block ends, or not at all."""
        return self._storage.open(os.fspath(url), mode)

    def read_batches(
        self, url: Location | SourceSpec, *, csv: Mapping[str, Any] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """The rows of a file, folder, glob or table, streamed in one schema, as a job's ``source`` would read them.

        :param csv: How to read CSV files: their ``delimiter``, ``skip_rows``, ``quote`` and ``escape``.
        """
        from airflow_llm_provider.sources.opening import Surroundings, open_source
        from airflow_llm_provider.sources.spec import parse_spec
        from airflow_llm_provider.sources.tables import read_batches

        table = parse_spec(url)
        given, found = table or [os.fspath(cast(Location, url))], logins(table.conn_ids() if table else [])
        return read_batches(open_source(given, Surroundings(storage=self._storage, logins=found, csv=csv or {})))

    def list(self, url: Location) -> list[Entry]:
        """Every file below a folder, in order, each with its ``url`` and ``size``."""
        return self._storage.list(os.fspath(url))

    @functools.cached_property
    def _storage(self) -> Storage:
        from airflow_llm_provider.storage import Storage

        return Storage(login_for(self.conn_id))
