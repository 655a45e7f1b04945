"""Cuts the text of another source's rows into chunks. Each of that source's shards stays one shard."""

import dataclasses
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec
import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob, StorageError
from airflow_llm_provider.models.tokenizer import explaining_failures, load_tokenizer, read_files
from airflow_llm_provider.scratch import Kept, Scratch, disk_room
from airflow_llm_provider.sources.as_written import AS_WRITTEN, typed_columns, with_as_written
from airflow_llm_provider.sources.base import Layout, Shard, Source, Span, Surroundings
from airflow_llm_provider.sources.bundles import contents_of, number_for
from airflow_llm_provider.sources.columns import find_column
from airflow_llm_provider.sources.derived.base import (
    ERROR,
    DerivedSource,
    error_columns,
    problems_with_errors,
    text_column,
)
from airflow_llm_provider.sources.derived.borders import borders
from airflow_llm_provider.sources.roles import IMAGE, PROBLEM, brings

#: Where each of a row's chunks starts and ends. A row without any stays one row.
Borders = list[tuple[int, int]]

_CHUNK, _PAGE = pa.field("chunk", pa.int64()), pa.field("page", pa.int64())
# Raise this whenever a text would now be cut elsewhere.
_VERSION = 1
_LANDMARKS, _BATCH_ROWS = 64, 256


class _Contents(msgspec.Struct, frozen=True, tag="chunks 1"):
    inner: bytes
    column: str
    errors: list[str]
    #: Pairs of an inner row and the number of chunks before it, at which reading can begin. The last is the end.
    landmarks: list[tuple[int, int]]


class ChunkedSource(DerivedSource):
    """:param has_pages: Whether the rows are documents, whose chunks are numbered through all of a file's pages."""

    def __init__(
        self, inner: Source, column: str, sizes: tuple[int, int], surroundings: Surroundings, *, has_pages: bool
    ) -> None:
        super().__init__(inner)
        if surroundings.tokenizer is None:
            raise InvalidJob("Chunks counts the tokens of a job's engine, so only a job can read it.")
        self._column, self._sizes, self._has_pages = column, sizes, has_pages
        self._endpoint, self._scratch = surroundings.tokenizer, Scratch(bool(disk_room()))
        #: The borders that were found in counting, for each shard.
        self._known: dict[str, list[Kept]] = {}
        self.schema = inner.schema and self._schema_for(inner.schema)

    def recall(self, shards: Sequence[Shard]) -> None:
        self._inner.recall([_inner_shard(shard) for shard in shards])

    def shards(self) -> list[Shard]:
        endpoint = self._endpoint
        load_tokenizer(endpoint)
        with explaining_failures(endpoint.tokenizer):
            definition = read_files(endpoint.tokenizer, endpoint.revision, endpoint.hf_token, ["tokenizer.json"])
        own = number_for(msgspec.msgpack.encode([_VERSION, self._column, self._sizes, definition]))
        return [
            dataclasses.replace(
                shard,
                read_as=f"{shard.read_as}/{own:x}",
                contents=msgspec.msgpack.encode(_Contents(shard.contents, "", [], [])),
            )
            for shard in self._inner_shards()
        ]

    def describe(self, shard: Shard) -> Layout:
        if not (layout := self._inner.describe(_inner_shard(shard))).rows:
            return Layout(pa.schema([]), [], msgspec.msgpack.encode(_Contents(layout.contents, "", [], [])))
        schema, column = self._schema_for(layout.schema), text_column(self._column, layout.schema, "Chunks' column")
        contents = _Contents(layout.contents, column, error_columns(layout.schema), [(0, 0)])
        inner = dataclasses.replace(_inner_shard(shard), contents=layout.contents)
        known, rows, chunks, whole, cut = [], 0, 0, 0, 0
        for batch in self._inner.read(inner, self._needed(pa.schema([], layout.schema.metadata), contents)):
            found = self._borders_in(batch, contents)
            for of_row, goes_on in zip(found, self._goes_on(batch), strict=True):
                if not goes_on and rows - contents.landmarks[-1][0] > layout.rows // _LANDMARKS:
                    contents.landmarks.append((rows, chunks))
                rows, chunks = rows + 1, chunks + (len(of_row) or 1)
            whole, cut = whole + batch[column].nbytes, cut + sum(end - start for row in found for start, end in row)
            known.append(self._scratch.keep(msgspec.msgpack.encode(found)))
        contents.landmarks.append((rows, chunks))
        self._known[shard.url] = known
        carried = max(0, sum(span.size for span in layout.spans) - whole) * chunks // rows
        return Layout(schema, [Span(chunks, max(whole, cut) + carried)], msgspec.msgpack.encode(contents))

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        contents = msgspec.msgpack.decode(shard.contents, type=_Contents)
        total = contents.landmarks[-1][1] if contents.landmarks else 0
        if start >= (stop := total if stop is None else min(total, stop)):
            return
        first, position = max(mark for mark in contents.landmarks if mark[1] <= start)
        last, expected = min(mark for mark in contents.landmarks if mark[1] >= stop)
        known, latest = self._as_counted(shard, schema, contents, first, last), None
        batches = self._inner.read(_inner_shard(shard), self._needed(schema, contents), start=first, stop=last)
        for batch, rows in self._cut(batches, contents, known):
            if wanted := rows[max(0, start - position) : max(0, stop - position)]:
                # The last rows are held back until their count has proved right.
                yield from () if latest is None else (latest,)
                latest = _batch(batch, wanted, schema, contents.column)
            position += len(rows)
        if position != expected:
            raise StorageError(f"{shard.url} gives other chunks than when they were counted. Run the job again.")
        yield latest

    def _as_counted(
        self, shard: Shard, schema: pa.Schema, contents: _Contents, first: int, last: int
    ) -> Iterator[Borders]:
        """Yield the borders of these inner rows, unless the rows that are about to be read will give them."""
        if shard.url in self._known:
            kept = (msgspec.msgpack.decode(each.read(), type=list[Borders]) for each in self._known[shard.url])
            yield from itertools.islice(itertools.chain.from_iterable(kept), first, None)
        elif brings(schema, IMAGE):  # A page whose picture fails comes without the text whose chunks were counted.
            texts = self._needed(pa.schema([], schema.metadata), contents)
            for batch in self._inner.read(_inner_shard(shard), texts, start=first, stop=last):
                yield from self._borders_in(batch, contents)

    def _cut(
        self, batches: Iterator[pa.RecordBatch], contents: _Contents, known: Iterator[Borders]
    ) -> Iterator[tuple[pa.RecordBatch, list[tuple[Any, ...]]]]:
        """Yield some chunks at a time, each as its row in the batch, its text, its number and its problem."""
        numbers = itertools.count()
        for batch in batches:
            rows: list[tuple[Any, ...]] = []
            texts, problems = batch[contents.column].to_pylist(), problems_with_errors(batch, contents.errors)
            for row, (text, problem, goes_on) in enumerate(zip(texts, problems, self._goes_on(batch), strict=True)):
                numbers = numbers if goes_on else itertools.count()
                if not (found := next(known, None) or self._borders(text, problem)) or problem is not None:
                    if problem is None and not (brings(batch.schema, IMAGE) and batch[IMAGE.name][row].is_valid):
                        problem = f"{contents.column} is null." if text is None else ""
                    number = self._number_of_failed(batch, row) if problem else next(numbers)
                    # A page whose picture fails only now has been counted with all its chunks.
                    rows += [(row, text, number, problem)] * (len(found) or 1)
                else:
                    rows += [(row, text[start:end], next(numbers), None) for start, end in found]
            yield from ((batch, rows[at : at + _BATCH_ROWS]) for at in range(0, len(rows), _BATCH_ROWS))

    def _borders_in(self, batch: pa.RecordBatch, contents: _Contents) -> list[Borders]:
        texts = batch[contents.column].to_pylist()
        return list(map(self._borders, texts, problems_with_errors(batch, contents.errors)))

    def _borders(self, text: str | None, problem: str | None) -> Borders:
        return borders(text, self._count, *self._sizes) if problem is None and text and not text.isspace() else []

    @functools.cached_property
    def _count(self) -> Callable[[str], int]:
        encode = load_tokenizer(self._endpoint).encode
        return lambda text: len(encode(text, add_special_tokens=False))

    def _goes_on(self, batch: pa.RecordBatch) -> list[bool]:
        """Say for each row whether it is a later page of the file before it."""
        return [(page or 0) > 1 for page in batch["page"].to_pylist()] if self._has_pages else [False] * len(batch)

    def _number_of_failed(self, batch: pa.RecordBatch, row: int) -> int | None:
        """A null could stand for any chunk, so a publish would keep all the file's old ones. A scan stands for none."""
        return -page if self._has_pages and (page := batch["page"][row].as_py()) else None

    def _schema_for(self, inner: pa.Schema) -> pa.Schema:
        if find_column(_CHUNK.name, inner):
            raise InvalidJob(f"{self} already has a column chunk, which Chunks would need. Leave it out there.")
        column = text_column(self._column, inner, "Chunks' column")
        fields = [field.with_type(pa.string()) if field.name == column else field for field in inner]
        return pa.schema([*(field for field in fields if field != PROBLEM), _CHUNK, PROBLEM], inner.metadata)

    def _needed(self, schema: pa.Schema, contents: _Contents) -> pa.Schema:
        """Return the columns to read of the inner source, in order to give these."""
        own = [pa.field(contents.column, pa.string()), PROBLEM, *(pa.field(name, ERROR) for name in contents.errors)]
        fields = {field.name: field for field in [*own, *[_PAGE] * self._has_pages, *typed_columns(schema)]}
        needed = pa.schema([field for name, field in fields.items() if name != _CHUNK.name], schema.metadata)
        if AS_WRITTEN not in schema.names:
            return needed
        names, made_here = json.loads(schema.field(AS_WRITTEN).metadata[b"columns"]), (_CHUNK, *own[:2])
        return with_as_written(needed, [name for name in names if name not in [field.name for field in made_here]])


def _inner_shard(shard: Shard) -> Shard:
    contents = contents_of(shard, _Contents)
    read_as = shard.read_as.rpartition("/")[0]
    return dataclasses.replace(shard, read_as=read_as, contents=contents.inner) if contents else shard


def _batch(inner: pa.RecordBatch, rows: list[tuple[Any, ...]], schema: pa.Schema, column: str) -> pa.RecordBatch:
    places, *values = zip(*rows, strict=True)
    own, taken = dict(zip((column, _CHUNK.name, PROBLEM.name), values, strict=True)), pa.array(places, pa.int64())
    arrays = [pa.array(own[one.name], one.type) if one.name in own else inner[one.name].take(taken) for one in schema]
    return pa.record_batch(arrays, schema=schema)
