"""Reads parts from their shards, and prepares their rows' requests."""

import functools
import hashlib
import itertools
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import pyarrow as pa

from airflow_llm_provider.checkpoint.plan import Part, Plan, row_id, short_hash
from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.modes.base import SKIPPED, Mode, Prepared
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.planning.sizes import SLICE_BYTES
from airflow_llm_provider.scratch import Kept, Scratch, disk_room
from airflow_llm_provider.sources.base import Source
from airflow_llm_provider.sources.roles import problems
from airflow_llm_provider.sources.tables import digest
from airflow_llm_provider.types import Answer, RowError

Slice = list[Prepared | Answer]

_encode_into = msgspec.msgpack.Encoder(order="deterministic").encode_into


class RenderedRows:
    """For each output row, its requests, or its result if there is nothing to ask. Only the last slice is in memory."""

    def __init__(self) -> None:
        self._slices: list[tuple[Kept | Slice, int]] = []
        self._scratch: Scratch | None = None
        self._count = 0

    def add(self, rows: Slice, size: int, *, last: bool) -> None:
        self._count += len(rows)
        if last:
            self._slices.append((rows, size))
        else:
            self._scratch = self._scratch or Scratch(bool(disk_room()))
            self._slices.append((self._scratch.keep(pickle.dumps(rows, 5)), size))

    def slices(self) -> Iterator[tuple[Slice, int]]:
        """Yield the rows in slices, each with the bytes of its requests."""
        return ((pickle.loads(rows.read()) if isinstance(rows, Kept) else rows, size) for rows, size in self._slices)

    def __iter__(self) -> Iterator[Prepared | Answer]:
        return itertools.chain.from_iterable(rows for rows, _ in self.slices())

    def __len__(self) -> int:
        return self._count


@dataclass(frozen=True)
class RenderedPart:
    part: Part
    table: pa.Table
    rows: RenderedRows
    #: A hash of the rows, and one of the fingerprint and the requests.
    of_rows: str
    of_requests: str
    #: The mode that can stamp the files which the rows name. It is None if they name none.
    with_files: Mode | None

    @property
    def names_files(self) -> bool:
        return self.with_files is not None

    @functools.cached_property
    def digest(self) -> str:
        """The first use blocks, if the rows name files."""
        if self.with_files is None:
            return f"{self.of_rows}-{self.of_requests}"
        stamps = [self.with_files.file_stamps(rows) for rows, _ in self.rows.slices()]
        return f"{self.of_rows}-{self.of_requests}-{short_hash(list(itertools.chain(*stamps)))}"


def read_parts(source: Source, plan: Plan, mode: Mode, parts: Iterable[Part]) -> Iterator[RenderedPart]:
    for _, of_shard in itertools.groupby(parts, lambda part: part.shard.number):
        yield from (render_part(plan, mode, part, table) for part, table in read_tables(source, plan, list(of_shard)))


def read_tables(source: Source, plan: Plan, parts: Sequence[Part]) -> Iterator[tuple[Part, pa.Table]]:
    """Read some parts of one shard, in order, in one pass over it."""
    shard = parts[0].shard
    changed = StorageError(f"{shard.url} changed while the job ran. Run it again once the source is complete.")
    position = parts[0].start
    batches = source.read(shard.source_shard(), plan.schema, start=position, stop=parts[-1].stop)
    batch = None
    for part in parts:
        pieces = []
        while position < part.stop:
            if not batch and (batch := next(batches, None)) is None:
                raise changed
            count = min(len(batch), (part.start if position < part.start else part.stop) - position)
            if position >= part.start:
                pieces.append(batch.slice(0, count))
            batch, position = batch.slice(count), position + count
        yield part, pa.Table.from_batches(pieces, plan.schema)


def render_part(
    plan: Plan, mode: Mode, part: Part, table: pa.Table, note: Callable[[Prepared, Row], None] | None = None
) -> RenderedPart:
    """Prepare a part's rows. Its digest is that of one MessagePack array of their requests, taken a slice at a time.

    :param note: It is shown each row with what that asks.
    """
    rendered, count, watched = RenderedRows(), len(table) * mode.job.samples, callable(mode.job.prompt)
    of_requests = hashlib.sha256(msgspec.msgpack.encode([None] * count)[:-count])
    rows: Slice = []
    names_files = False
    encoded, kept_bytes = bytearray(), table.nbytes // len(table)
    for number, (row, problem) in enumerate(zip(mode.rows(table), problems(table), strict=True), 1):
        if watched:
            mode.rendering = row_id(part.shard.name, part.start + number - 1)
        samples = mode.prepare(row) if problem is None else [_unasked(problem)] * mode.job.samples
        mode.rendering = None
        if isinstance(first := samples[0], Prepared) and first.requests:
            names_files = names_files or not first.direct
            if note:
                note(first, row)
        for sample in samples:
            rows.append(sample)
            _encode_into(_plain(sample), encoded, -1)
        if number == len(table) or len(encoded) >= SLICE_BYTES:
            of_requests.update(encoded)
            keeps_rows = isinstance(rows[-1], Prepared) and rows[-1].row is not None
            rendered.add(rows, len(encoded) + keeps_rows * kept_bytes * len(rows), last=number == len(table))
            rows, encoded = [], bytearray()
    of_requests.update(short_hash(plan.sealed).encode())
    if mode.job.steps:  # Its rows begin with no request that would show the system message.
        of_requests.update(short_hash(plan.prompt).encode())
    of_rows = rows_hash(part, table)
    return RenderedPart(part, table, rendered, of_rows, of_requests.hexdigest()[:24], mode if names_files else None)


def _unasked(problem: str) -> Answer:
    return Answer(error=RowError("invalid_input", problem)) if problem else SKIPPED


def rows_hash(part: Part, table: pa.Table) -> str:
    return short_hash([part.shard.name, part.start, digest(table)])


def _plain(row: Prepared | Answer) -> object:
    """These are plain lists, so that a field added to a request, or a reworded error, changes no digest."""
    if isinstance(row, Answer):
        return row.finish_reason
    return [(request.prompt, request.sampling, request.continuation) for request in row.requests]
