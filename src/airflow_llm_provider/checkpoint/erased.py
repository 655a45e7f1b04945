"""What a destination remembers of an erasure: where the rows stood, and never what they held."""

import uuid
from collections import defaultdict
from collections.abc import Iterable, Mapping

import msgspec

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.plan import FORMAT_VERSION, Plan

_FOLDER = "_erased"


class Erasure(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    #: For each shard that had such rows: its name, its number of rows, and their places in it.
    shards: list[tuple[str, int, list[int]]] = []
    #: If the job wasn't finished, the hashes of the values to look for in each column once it is.
    where: dict[str, list[str]] = {}


def read_erasures(destination: Destination, files: Iterable[str] | None = None) -> dict[str, Erasure]:
    """Return the records by their files' names."""
    names = destination.files(_FOLDER) if files is None else files
    found = {name: destination.read_json(name, Erasure) for name in names if _is_record(name)}
    return {name: erasure for name, erasure in found.items() if erasure}


def write_erasure(destination: Destination, erasure: Erasure, name: str = "") -> None:
    destination.write(name or f"{_FOLDER}/{uuid.uuid4().hex}.json", msgspec.json.encode(erasure))


def shards_without_erased_rows(erasures: Mapping[str, Erasure], old: Plan, new: Plan) -> dict[str, set[int]]:
    """Name the shards that have lost just as many rows as were erased from their results, with those rows' places."""
    erased = defaultdict[tuple[str, int], set[int]](set)
    for name, rows, places in (shard for erasure in erasures.values() for shard in erasure.shards):
        erased[name, rows].update(places)
    now = {shard.name: shard.rows for shard in new.shards}
    return {
        shard.name: gone
        for shard in old.shards
        if (gone := erased[shard.name, shard.rows]) and now.get(shard.name, 0) == shard.rows - len(gone)
    }


def with_rows_left_out(plan: Plan, shards: Mapping[str, set[int]]) -> Plan:
    """Note in a plan that these rows have left their shards."""
    erased = {
        shard: sorted([*plan.erased.get(shard, ()), *(plan.former_row(shard, row) for row in rows)])
        for shard, rows in shards.items()
    }
    return msgspec.structs.replace(plan, erased=plan.erased | erased) if erased else plan


def _is_record(name: str) -> bool:
    return name.startswith(f"{_FOLDER}/") and name.endswith(".json")
