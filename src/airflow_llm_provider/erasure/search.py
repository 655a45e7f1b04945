"""Finds the matching rows in one destination, with the keys of their answers. This writes nothing."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.destination import COPIES, Destination
from airflow_llm_provider.checkpoint.in_use import KeysInUse
from airflow_llm_provider.checkpoint.inventory import Inventory, Saved
from airflow_llm_provider.checkpoint.plan import Part, Plan, Provenance
from airflow_llm_provider.checkpoint.replaced import STRAYS
from airflow_llm_provider.checkpoint.row_keys import is_erased, keys_of, split_keys
from airflow_llm_provider.erasure.inputs import read_inputs
from airflow_llm_provider.erasure.where import Where
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.threads import in_parallel

#: A part's name and the hash of its rows, which together say what the numbers of its results stand for.
Rows = tuple[str, str]


def rows_of(name: str, provenance: Provenance) -> Rows:
    return name, provenance.digest.partition("-")[0]


@dataclass
class Found:
    url: str
    #: It is None if the destination has lost its plan.
    plan: Plan | None
    is_finished: bool
    #: The numbers of the matching output rows, for all the results that could be searched.
    results: dict[Rows, set[int]] = field(default_factory=dict)
    #: How many of those have a result that isn't erased yet.
    count: int = 0
    #: The matching rows' places in each of the plan's shards, and their ids.
    in_shards: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))
    ids: set[str] = field(default_factory=set)
    #: The keys of their answers, and whether they may have others of which there is no record.
    keys: set[bytes] = field(default_factory=set)
    has_unknown_keys: bool = False
    #: Whether its calls may hold answers of which nothing says whose they are, such as a cancelled batch's.
    has_strays: bool = False
    #: The files in the copy of a query that hold such rows, each with how many.
    copies: dict[str, int] = field(default_factory=dict)
    has_columns: bool = False
    #: Whether the plan names the columns, which holds also when nothing could be read.
    in_plan: bool = False
    #: Whether only the source could tell, so that the source must not be erased before this is.
    needed_source: bool = False
    #: The parts whose results may hold such rows, and couldn't be searched.
    unsearched: list[str] = field(default_factory=list)
    #: Whether some parts that are still to be made couldn't be read from the source as they were planned.
    has_unread: bool = False

    @property
    def rows(self) -> int:
        return max(self.count, len(self.ids), sum(self.copies.values()))

    @property
    def lacks_columns(self) -> bool:
        if not (self.plan and self.plan.parts) or self.has_columns or self.unsearched:
            return False
        return not (self.has_unread and self.in_plan)


def search(storage: Storage, destination: Destination, where: Where, in_use: KeysInUse) -> Found:
    """Search a destination, and add the keys of all its other rows to ``in_use``."""
    inventory = Inventory(destination)
    found = Found(destination.url, inventory.plan, inventory.is_finished)
    _search_parts(storage, inventory, where, found)
    if found.plan:
        found.in_plan = bool(where.columns_in(found.plan.schema))
        _search_source(storage, inventory, found.plan, where, found)
    for name in (name for name in inventory.files if name.startswith(f"{COPIES}/") and name.endswith(".parquet")):
        if (copied := matching_rows(storage, join(found.url, name), where)) is not None:
            found.has_columns = True
            found.copies |= {name: len(copied)} if copied else {}
    found.unsearched += [name for name, footer in inventory.footers.items() if not footer]
    if inventory.has_calls and STRAYS in inventory.files and not found.is_finished:
        found.has_strays = found.has_columns or bool(found.plan and _may_have_columns(found.plan, where))
    with_result = set[tuple[Rows, int]]()
    for saved, (keys, erased) in zip(inventory, in_parallel(_keys_reader(inventory), inventory, 8), strict=True):
        numbers = found.results.get(rows := rows_of(saved.name, saved.provenance), set()) & keys.keys()
        with_result.update((rows, number) for number in numbers - erased)
        found.keys.update(key for number in numbers for key in split_keys(keys[number]))
        found.has_unknown_keys |= bool(numbers - erased and not saved.provenance.plan)
        if found.plan and found.plan.accepts(saved.name, saved.provenance):  # The source still has these.
            found.ids -= {found.plan.row_id(found.plan.parts[saved.name], number) for number in erased}
        in_use.add(b"".join(joined for number, joined in keys.items() if number not in numbers))
    found.count = len(with_result)
    found.has_unknown_keys |= found.count < len(found.ids) * (found.plan.samples if found.plan else 1)
    return found


def matching_rows(storage: Storage, url: str, where: Where) -> list[int] | None:
    """Return the matching rows of a Parquet file, or None if it lacks one of the columns."""
    with storage.open(url, "rb") as file:
        parquet = pq.ParquetFile(file, pre_buffer=False)
        columns = where.columns_in(parquet.schema_arrow)
        return where.rows_in(parquet.read(columns, use_threads=False)) if columns else None


def _search_parts(storage: Storage, inventory: Inventory, where: Where, found: Found) -> None:
    footers = {name: footer for name, footer in inventory.footers.items() if footer}
    matches = in_parallel(lambda name: matching_rows(storage, join(found.url, name), where), footers, 8)
    for (name, footer), rows in zip(footers.items(), matches, strict=True):
        if rows is None:
            continue
        counts, plan, found.has_columns = footer.counts, found.plan, True
        places = inventory.destination.read_keys(name).stored_rows(counts.rows - counts.forgotten) if rows else []
        numbers = found.results[rows_of(name, footer.provenance)] = {places[row] for row in rows}
        if plan and plan.accepts(name, footer.provenance):
            _note_rows(found, plan, plan.parts[name], numbers)


def _search_source(storage: Storage, inventory: Inventory, plan: Plan, where: Where, found: Found) -> None:
    if not (found.has_columns or _may_have_columns(plan, where)):
        return
    waiting = {rows_of(saved.name, saved.provenance) for saved in inventory} - found.results.keys()
    names = {name for name, _ in waiting} | (plan.parts.keys() - inventory.right_parts(plan).keys())
    parts = [part for name, part in plan.parts.items() if name in names]
    for read in read_inputs(storage, inventory.destination, plan, parts, where):
        if not ((rows := (read.part.name, read.of_rows)) in waiting or read.is_unchanged):
            continue
        waiting.discard(rows)
        names.discard(read.part.name)
        if read.rows is not None:
            numbers = {row * plan.samples + sample for row in read.rows for sample in range(plan.samples)}
            found.results[rows], found.has_columns = numbers, True
            found.needed_source |= bool(numbers)
            _note_rows(found, plan, read.part, numbers)
    found.has_unread = bool(unread := {part.name for part in parts} & names)
    # A row that has no result yet may have calls.
    under_way = unread if inventory.has_calls and not found.is_finished else set()
    # What the journal has of a replaced plan isn't searched, but dropped.
    kept = (saved for saved in inventory if not saved.entry or plan.accepts(saved.name, saved.provenance))
    lost = (saved for saved in kept if saved.provenance.digest and rows_of(saved.name, saved.provenance) in waiting)
    found.unsearched += sorted({saved.name for saved in lost} | under_way)


def _may_have_columns(plan: Plan, where: Where) -> bool:
    """A plan knows all of its source's columns only if the job has kept them all."""
    return plan.wanted is not None or bool(where.columns_in(plan.schema))


def _note_rows(found: Found, plan: Plan, part: Part, numbers: set[int]) -> None:
    for number in numbers:
        found.in_shards[part.shard.name].add(part.start + number // plan.samples)
        found.ids.add(plan.row_id(part, number))


def _keys_reader(inventory: Inventory) -> Callable[[Saved], tuple[dict[int, bytes], set[int]]]:
    """Make a function that gives the keys of each result, and the numbers of those that are erased already."""

    def read(saved: Saved) -> tuple[dict[int, bytes], set[int]]:
        if saved.entry or not (footer := inventory.footers[saved.name]):
            answers = inventory.read(saved)
            erased = {number for number, answer in answers.items() if is_erased(answer)}
            return {number: keys_of(answer) for number, answer in answers.items()}, erased
        keys, rows = inventory.destination.read_keys(saved.name), range(footer.counts.rows)
        return {row: keys.of_row(row) for row in rows}, set(keys.erased_rows())

    return read
