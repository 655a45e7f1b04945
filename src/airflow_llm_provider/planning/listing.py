"""Lists the source, gives each shard its number and its parts, and finds the schema."""

import contextlib
import dataclasses
import itertools
import zlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from airflow_llm_provider.checkpoint.destination import COPIES
from airflow_llm_provider.checkpoint.plan import PART_NAME, READING_VERSION, Plan, PlannedShard
from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.job import Job
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.modes.prompts.batch_file import is_batch_file
from airflow_llm_provider.modes.prompts.reader import columns_read
from airflow_llm_provider.planning import sizes
from airflow_llm_provider.planning.opened import OpenJob
from airflow_llm_provider.planning.parts import divide
from airflow_llm_provider.sources.as_written import AS_WRITTEN, typed_columns, widened, with_as_written
from airflow_llm_provider.sources.base import Layout, Shard, Source, Span
from airflow_llm_provider.sources.columns import folded, only_columns
from airflow_llm_provider.sources.files import is_json
from airflow_llm_provider.sources.schemas import check_fits, unify
from airflow_llm_provider.threads import in_parallel

_SHARDS_SAMPLED, _ROWS_SAMPLED = 8, 500


@dataclass(frozen=True)
class Listing:
    shards: list[PlannedShard]
    next_number: int
    schema: pa.Schema
    wanted: list[str] | None
    #: Every column that was seen, wanted or not, to suggest in place of a misspelt one.
    seen: pa.Schema


@dataclass(frozen=True, slots=True)
class _Described:
    """A shard's layout. Its schema is packed, since thousands of wide ones would fill the memory."""

    packed_schema: bytes
    rows: int
    spans: Sequence[Span]
    gaps: tuple[int, ...]
    contents: bytes


def list_shards(opened: OpenJob, previous: Plan | None) -> list[Shard]:
    opened.source.recall([shard.source_shard() for shard in previous.shards] if previous else [])
    # A glob can reach into the destination.
    found = [file for file in opened.source.shards() if not _is_result(file, opened.job)]
    return _named_as_before(found, previous.shards if previous else ())


def plan_shards(opened: OpenJob, files: list[Shard], previous: Plan | None) -> Listing:
    job = opened.job
    known = {shard.name: shard for shard in previous.shards} if previous else {}
    counted = known if previous and previous.reading == READING_VERSION else {}
    layouts = dict(_describe(opened, [file for file in files if not _unchanged(file, counted.get(file.name))]))
    if job.preview:
        files = files[: len(layouts)]
    wanted = wanted_columns(job)
    # What an older reading counted again is no new source, whose columns could be chosen anew at no cost.
    all_new = len(layouts) == len(files) and not any(_same_file(file, known.get(file.name)) for file in files)
    afresh = previous is None or previous.wanted != wanted or (job.overwrite is True and all_new)
    schema = typed_columns(previous.schema) if previous else pa.schema([])
    filled = [name for name, layout in layouts.items() if layout.rows]
    if afresh or not all(_fits(schema, wanted, *entry) for entry in _schemas(layouts, filled)):
        layouts |= _describe(opened, [file for file in files if file.name not in layouts])
        filled = [file.name for file in files if layouts[file.name].rows] or list(layouts)
        schema = unify((name, only_columns(own, wanted)) for name, own in _schemas(layouts, filled))
    every_schema = itertools.chain((own for _, own in _schemas(layouts, layouts)), [schema])
    seen = pa.schema({field.name: field for some in every_schema for field in some}.values())
    read = only_columns(schema, columns_read(job))
    differ = any(widened(own, read) for _, own in _schemas(layouts, layouts))
    if differ or (previous and AS_WRITTEN in previous.schema.names) or any(is_json(file.url) for file in files):
        schema, seen = (with_as_written(some, only_columns(some, columns_read(job)).names) for some in (schema, seen))

    rows = {file.name: (layouts.get(file.name) or known[file.name]).rows for file in files}
    rows_wanted = sizes.rows_wanted(sum(rows.values()) * job.samples)
    by_name = {file.name: file for file in files}
    described = [dataclasses.replace(by_name[name], contents=layouts[name].contents) for name in filled]
    answer_bytes = _answer_bytes(opened, schema, described)
    numbers = itertools.count(previous.next_number if previous else 0)
    shards, left = [], job.preview or sum(rows.values())
    for file in files:
        old, layout, count = known.get(file.name), layouts.get(file.name), min(left, rows[file.name])
        if old and (layout is None or _same_file(file, old)):
            part_rows, cuts = old.part_rows, old.cuts
        else:
            part_rows, cuts = divide(layouts[file.name].spans, old, rows_wanted, answer_bytes, job.samples)
        number = old.number if old else next(numbers)
        shard = PlannedShard(number, file.name, file.url, file.size, file.stamp, count, part_rows)
        found = layout or known[file.name]
        shards.append(replace(shard, cuts=cuts, read_as=file.read_as, gaps=found.gaps, contents=found.contents))
        left -= count
    shards.sort(key=lambda shard: shard.number)
    return Listing(shards, next(numbers), schema, wanted, seen)


def _answer_bytes(opened: OpenJob, schema: pa.Schema, files: Sequence[Shard]) -> int:
    """Say how large an answer may be. Where rows bring their own sampling, some rows from all over show that."""
    mode = opened.mode(schema)
    most = mode.answer_bytes
    if opened.job.sampling_column or is_batch_file(opened.job, schema):
        with contextlib.suppress(InvalidJob):  # The check of the columns says it better.
            for file in files[:: len(files) // _SHARDS_SAMPLED + 1]:
                for batch in itertools.islice(opened.source.read(file, schema, stop=_ROWS_SAMPLED), 1):
                    rows = [mode.prepare(row)[0] for row in mode.rows(pa.Table.from_batches([batch]))]
                    most = max([most, *(row.requests[0].reply_bytes for row in rows if isinstance(row, Prepared))])
    return most


def _is_result(file: Shard, job: Job) -> bool:
    """A source may keep copies of its own in the destination."""
    return file.url.startswith(f"{job.destination}/") and not file.url.startswith(f"{job.folder}/{COPIES}/")


def _named_as_before(files: list[Shard], known: Iterable[PlannedShard]) -> list[Shard]:
    """Keep known shards' names. They start from the folder that all sources share, which one more source can move."""
    before = {shard.url: shard.source_shard() for shard in known}
    renamed = [
        dataclasses.replace(file, name=old.name) if old and old.partitions == file.partitions else file
        for file in files
        for old in [before.get(file.url)]
    ]
    return renamed if len({file.name for file in renamed}) == len(files) else files


def _same_file(file: Shard, old: PlannedShard | None) -> bool:
    return old is not None and old.stamp == file.stamp


def _unchanged(file: Shard, old: PlannedShard | None) -> bool:
    return old is not None and (old.stamp, old.read_as) == (file.stamp, file.read_as)


def _describe(opened: OpenJob, files: list[Shard]) -> Iterator[tuple[str, _Described]]:
    """Describe the files. A preview looks no further than its rows."""
    rows, preview = 0, opened.job.preview
    distinct: dict[bytes, bytes] = {}

    def describe(file: Shard) -> tuple[Shard, Layout, tuple[int, ...]]:
        layout = opened.source.describe(file)
        return file, layout, _gaps(opened.source, dataclasses.replace(file, contents=layout.contents), layout.schema)

    for file, layout, gaps in in_parallel(describe, files, width=1 if preview else 8):
        packed = zlib.compress(layout.schema.serialize(), 1)
        packed = distinct.setdefault(packed, packed)
        yield file.name, _Described(packed, layout.rows, layout.spans, gaps, layout.contents)
        if preview and (rows := rows + layout.rows) >= preview:
            return


def _gaps(source: Source, file: Shard, schema: pa.Schema) -> tuple[int, ...]:
    """Find the failed rows of a shard that another job wrote."""
    errors = pa.schema(field for field in schema if field.name.endswith("error") and pa.types.is_struct(field.type))
    if not (errors and is_result_part(file.url)):
        return ()
    columns = pa.Table.from_batches(source.read(file, errors), errors).columns
    return tuple(sorted({row for column in columns for row in pc.indices_nonzero(column.is_valid()).to_pylist()}))


def is_result_part(url: str) -> bool:
    return bool(PART_NAME.fullmatch(url.rpartition("/")[2]))


def _schemas(layouts: dict[str, _Described], names: Iterable[str]) -> Iterator[tuple[str, pa.Schema]]:
    """Yield each of these shards' schemas once, with the name of the first shard that has it."""
    first: dict[bytes, str] = {}
    for name in names:
        first.setdefault(layouts[name].packed_schema, name)
    return ((name, pa.ipc.read_schema(pa.py_buffer(zlib.decompress(packed)))) for packed, name in first.items())


def wanted_columns(job: Job) -> list[str] | None:
    read = columns_read(job)
    return None if read is None or job.keep_columns is None else sorted(read.union(map(folded, job.keep_columns)))


def _fits(schema: pa.Schema, wanted: list[str] | None, name: str, own: pa.Schema) -> bool:
    try:
        check_fits(schema, name, own)
    except InvalidInput:
        return False
    return set(only_columns(own, wanted).names) <= set(schema.names)
