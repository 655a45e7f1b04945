"""Joins the pieces that share a value. They wait on the worker's disk, and only their places are in memory."""

import dataclasses
import hashlib
import itertools
import threading
from array import array
from collections.abc import Iterator, Sequence

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.scratch import Kept, Scratch, disk_room
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.base import Layout, Shard, Source
from airflow_llm_provider.sources.batches import conform, spans_of
from airflow_llm_provider.sources.bundles import Members
from airflow_llm_provider.sources.columns import require_column
from airflow_llm_provider.sources.derived.base import (
    ERROR,
    DerivedSource,
    error_columns,
    problems_with_errors,
    text_column,
)
from airflow_llm_provider.sources.derived.order import PieceOrder
from airflow_llm_provider.sources.roles import PROBLEM
from airflow_llm_provider.sources.schemas import unify
from airflow_llm_provider.threads import in_parallel

_ROWS_IN_A_BUNDLE, _BUNDLE_BYTES = 10_000, 64 << 20
_LOST = (
    "Some of its pieces were mended late, and nothing says where they belong. Have the job that read Chunks keep the "
    "row_id column of the job before it, in keep_columns."
)


class JoinedSource(DerivedSource):
    def __init__(self, inner: Source, by: str, column: str, separator: str) -> None:
        super().__init__(inner)
        self._arguments, self._lock = (by, column, separator), threading.Lock()
        self._previous: Sequence[Shard] = ()
        self._found: _Groups | None = None

    def recall(self, shards: Sequence[Shard]) -> None:
        self._previous = shards

    def shards(self) -> list[Shard]:
        """Put the failed rows into a shard that holds no answer. One that has been mended is then a new row."""
        if not (groups := self._groups()):
            return []
        members, url = groups.members, f"Joined({self})"
        whole = array("Q", (place for place in range(len(groups)) if place not in groups.failed))
        bundles = members.bundle(whole, self._previous, _ROWS_IN_A_BUNDLE, _BUNDLE_BYTES)
        shards = [members.shard(f"joined-{number:06}", url, number, places) for number, places in bundles]
        failed = [members.shard("joined-failed", url, None, sorted(groups.failed))] if groups.failed else []
        return sorted(shards + failed, key=lambda shard: shard.name)

    def describe(self, shard: Shard) -> Layout:
        groups = self._groups()
        sizes = pa.array([groups.members.sizes[place] + 50 for place in groups.members.open(shard)[1]], pa.int64())
        return Layout(groups.schema, spans_of(sizes), shard.contents)

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        groups, some, size = self._groups(), [], 0
        for place in (places := groups.members.open(shard)[1][start:stop]):
            some.append(place)
            if (size := size + groups.members.sizes[place]) > limits.BATCH_BYTES // 4 or place == places[-1]:
                yield conform(groups.batch(some), schema, shard)
                some, size = [], 0

    def _groups(self) -> "_Groups":
        with self._lock:
            if self._found is None:
                shards = self._inner_shards()
                described = zip(shards, in_parallel(self._inner.describe, shards), strict=True)
                filled = [(shard, layout) for shard, layout in described if layout.rows]
                self._found = _Groups(self._inner, filled, *self._arguments)
            return self._found


class _Groups:
    """The joined rows, in the order of their values."""

    def __init__(
        self, source: Source, shards: Sequence[tuple[Shard, Layout]], by: str, column: str, separator: str
    ) -> None:
        self._separator, self._scratch = separator, Scratch(bool(disk_room()))
        self._kept: list[Kept] = []
        #: For each group, the row of the index at which it ends.
        self._ends: Sequence[int] = ()
        self.failed: set[int] = set()
        self.members = Members(())
        if not shards:
            return
        schema = unify((shard.name, layout.schema) for shard, layout in shards)
        by, column = require_column(by, schema, "Joined's by"), text_column(column, schema, "Joined's column")
        errors = error_columns(schema)
        if pa.types.is_nested(kind := schema.field(by).type) or pa.types.is_null(kind):
            raise InvalidJob(f"Joined's by names {by!r}, which is {kind}. Name a column of plain values.")
        if any(name.removesuffix("error") + "sample" in schema.names for name in errors):
            raise InvalidJob(f"{source} has several samples of each piece, so Joined can't say which belong together.")
        order = PieceOrder(schema, by)
        fields = {name: schema.field(name) for name in order.columns} | {column: pa.field(column, pa.large_string())}
        needed = pa.schema([*fields.values(), *(pa.field(name, ERROR) for name in errors), PROBLEM], schema.metadata)

        def read(pair: tuple[Shard, Layout]) -> Iterator[pa.RecordBatch]:
            batches = source.read(dataclasses.replace(pair[0], contents=pair[1].contents), needed)
            return itertools.chain(list(itertools.islice(batches, 1)), batches)

        batches = itertools.chain.from_iterable(in_parallel(read, shards, 4))
        index = pa.Table.from_batches(self._keep(batch, order, column, errors) for batch in batches)
        self._index = order.sort(index, ["key 0", "kept", "offset", "size"]).combine_chunks().to_batches()[0]
        values = self._index["key 0"]
        differs = pc.not_equal(values[:-1], values[1:]).fill_null(pc.xor(values[:-1].is_null(), values[1:].is_null()))
        self._ends = array("Q", [*pc.add(pc.indices_nonzero(differs), 1).to_pylist(), len(values)])
        self.schema = pa.schema([schema.field(by), ("text", pa.string()), PROBLEM])
        self.members = Members(map(self._member, range(len(self))))

    def __len__(self) -> int:
        return len(self._ends)

    def batch(self, places: list[int]) -> pa.RecordBatch:
        texts, problems = zip(*map(self._joined, places), strict=True)
        values = self._index["key 0"].take([self._ends[place] - 1 for place in places]).cast(self.schema[0].type)
        return pa.record_batch([values, pa.array(texts, pa.string()), pa.array(problems, pa.string())], self.schema)

    def _keep(self, batch: pa.RecordBatch, order: PieceOrder, column: str, errors: list[str]) -> pa.RecordBatch:
        """Move a batch's pieces to the disk, and return their rows of the index."""
        pieces = zip(batch[column].to_pylist(), problems_with_errors(batch, errors), strict=True)
        encoded = list(map(msgspec.msgpack.encode, pieces))
        sizes = list(map(len, encoded))
        self._kept.append(self._scratch.keep(b"".join(encoded)))
        index, offsets = order.keys(batch), [0, *itertools.accumulate(sizes)][:-1]
        return pa.record_batch(index | {"kept": [len(self._kept) - 1] * len(batch), "offset": offsets, "size": sizes})

    def _member(self, place: int) -> tuple[bytes, bytes, int]:
        text, problem = joined = self._joined(place)
        if problem:
            self.failed.add(place)
        name = repr((self.schema[0].name, self._index["key 0"][self._ends[place] - 1].as_py())).encode()
        return name, hashlib.sha256(msgspec.msgpack.encode(joined)).digest(), len(text or "")

    def _joined(self, place: int) -> tuple[str | None, str | None]:
        """Return a group's text and its problem."""
        rows = self._index[self._ends[place - 1] if place else 0 : self._ends[place]]
        kept, offsets, sizes = (rows[name].to_pylist() for name in ("kept", "offset", "size"))
        if not rows["key 0"][0].is_valid:
            return None, f"{self.schema[0].name} is null in {len(rows):,} piece(s)."
        if sum(sizes) + len(sizes) * len(self._separator) > limits.ROW_BYTES:
            return None, f"Its pieces are larger than the limit of {limits.ROW_BYTES >> 20} MiB for a row."
        places = zip(kept, offsets, sizes, strict=True)
        pieces = [msgspec.msgpack.decode(self._kept[at].read(offset, offset + size)) for at, offset, size in places]
        if failed := [(number, problem) for number, (_, problem) in enumerate(pieces, 1) if problem]:
            return None, f"Piece {failed[0][0]:,} of {len(pieces):,} is missing. {failed[0][1]}"
        if rows["lost"][0].as_py():
            return None, _LOST
        text = self._separator.join(text for text, _ in pieces if text and not text.isspace())
        return text, None if text else ""
