"""Delta Lake and Iceberg tables. Dag files import this module, so the readers beside it load only when a task runs."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources.spec import SourceSpec, location

if TYPE_CHECKING:
    from airflow_llm_provider.sources.base import Pin, Source, Surroundings


@dataclass
class Delta(SourceSpec):
    """A Delta Lake table as a job's ``source``.

    :param url: The table's folder.
    :param version: The version to read. By default it is the latest.
    :param partitions: Maps a partition column to the value, or the list of values, to read.
    """

    kind = "delta"

    url: str | os.PathLike[str]
    _: KW_ONLY
    version: int | str | None = None
    partitions: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return os.fspath(self.url)

    def checked(self) -> Self:
        if self.version is not None and not str(self.version).strip().isdecimal():
            raise InvalidJob(f"A Delta table's version is a number from 0, and this is {self.version!r}.")
        return replace(self, url=location(self.url))

    def urls(self) -> list[str]:
        return [str(self)]

    def open(self, surroundings: Surroundings) -> Source:
        from airflow_llm_provider.sources.lake.table import LakeSource

        def snapshot(pin: Pin | None) -> Source | None:
            from airflow_llm_provider.sources.lake.delta import open_delta

            return open_delta(str(self), self.version, self.partitions, surroundings.storage, pin)

        return LakeSource(self.kind, str(self), self.version is not None, snapshot)


@dataclass
class Iceberg(SourceSpec):
    """An Iceberg table as a job's ``source``.

    :param table: Its name in the catalog, such as ``shop.reviews``, or else its folder or one of its metadata files.
    :param catalog_conn_id: A Connection to the catalog.
    :param snapshot: The id of the snapshot to read, or the name of a tag or branch. By default it is the current one.
    :param partitions: Maps a partition field to the value, or the list of values, to read.
    """

    kind = "iceberg"

    table: str | os.PathLike[str]
    _: KW_ONLY
    catalog_conn_id: str | None = None
    snapshot: int | str | None = None
    partitions: Mapping[str, Any] | None = None

    def __str__(self) -> str:
        return os.fspath(self.table)

    def checked(self) -> Self:
        return replace(self, table=str(self).strip() if self.catalog_conn_id else location(self.table))

    def urls(self) -> list[str]:
        return [] if self.catalog_conn_id else [str(self)]

    def open(self, surroundings: Surroundings) -> Source:
        from airflow_llm_provider.sources.lake.table import LakeSource

        def snapshot(pin: Pin | None) -> Source | None:
            from airflow_llm_provider.sources.lake.iceberg import open_iceberg

            catalog = surroundings.logins[self.catalog_conn_id] if self.catalog_conn_id else None
            return open_iceberg(str(self), self.snapshot, self.partitions, surroundings.storage, pin, catalog)

        return LakeSource(self.kind, str(self), self.snapshot is not None, snapshot)
