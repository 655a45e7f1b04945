"""Looks for the rows in a job's source, where its results don't hold the columns, or aren't in a part yet."""

import itertools
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from msgspec.structs import replace as replace_field

from airflow_llm_provider.checkpoint.destination import MANIFEST, Destination
from airflow_llm_provider.checkpoint.plan import Part, Plan, PlannedShard
from airflow_llm_provider.erasure.where import Where
from airflow_llm_provider.errors import NotFound, ProviderError
from airflow_llm_provider.planning.reading import read_tables, rows_hash
from airflow_llm_provider.sources.base import Source, Surroundings
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.opening import open_source
from airflow_llm_provider.storage import Storage

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Read:
    """One part's rows, as the source has them now."""

    part: Part
    #: Their hash, which says whether stored results are of these very rows.
    of_rows: str
    is_unchanged: bool
    #: The matching rows' places in the part. It is None if the source lacks one of the columns.
    rows: list[int] | None


def read_inputs(
    storage: Storage, destination: Destination, plan: Plan, parts: Sequence[Part], where: Where
) -> Iterator[Read]:
    """Yield those of the parts that can still be read."""
    csv = (destination.read_json(MANIFEST, dict[str, Any]) or {}).get("job", {}).get("csv") or {}
    table: Source | None = None
    for shard, of_shard in itertools.groupby(parts, lambda part: part.shard):
        try:
            if plan.pin and plan.pin.kind in ("delta", "iceberg"):
                if table is None:
                    (table := open_source([plan.pin.table], Surroundings(storage=storage))).stay_at(plan.pin)
                    table.shards()
                source, now = table, shard
            elif entry := storage.stat(shard.url):
                source = FileSource(storage, [shard.url], csv, plan.schema.names)
                now = replace_field(shard, size=entry.size, stamp=entry.stamp)
            else:
                raise NotFound("It is no file, or is gone.")
            yield from _read(source, plan, list(of_shard), now, where)
        except ProviderError as error:
            log.info("%s, in the source of %s, can't be read as it was. %s", shard.name, destination.url, error)


def _read(source: Source, plan: Plan, parts: list[Part], now: PlannedShard, where: Where) -> Iterator[Read]:
    own = source.describe(now.source_shard()).schema
    further = [own.field(name) for name in where.columns_in(own) or () if name not in plan.schema.names]
    wider = replace_field(plan, columns=pa.schema([*plan.schema, *further]).serialize().to_pybytes())
    tables = read_tables(source, wider, [replace(part, shard=now) for part in parts])
    for part, (_, table) in zip(parts, tables, strict=True):
        rows = where.rows_in(table) if where.columns_in(table.schema) else None
        yield Read(part, rows_hash(part, table.select(plan.schema.names)), now.stamp == part.shard.stamp, rows)
