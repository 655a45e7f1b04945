"""Keeps the failed rows of another job's part in a shard of their own, and gives those that get mended a new one.

A mended row may give any number of chunks. In its part's shard it would move the rest, which would look like a change.
"""

import dataclasses
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

import msgspec
import pyarrow as pa

from airflow_llm_provider.sources.base import Layout, Shard, Source, Span
from airflow_llm_provider.sources.bundles import contents_of
from airflow_llm_provider.sources.derived.base import ERROR, DerivedSource, error_columns, problems_with_errors
from airflow_llm_provider.threads import in_parallel

_PART = re.compile(r".*/part-\d+-\d+\.parquet", re.DOTALL)
_FAILED = "#failed"


class _Rows(msgspec.Struct, frozen=True, tag="rows 1"):
    """Which of a part's rows a shard has."""

    #: What the shard's name and URL have after the part's.
    suffix: str
    #: None stands for all.
    among: list[int] | None
    but: list[int]


class Mending(DerivedSource):
    def __init__(self, inner: Source) -> None:
        super().__init__(inner)
        self._previous: dict[str, list[_Rows]] = defaultdict(list)

    def recall(self, shards: Sequence[Shard]) -> None:
        self._previous.clear()
        for shard in shards:
            if (rows := contents_of(shard, _Rows)) and rows.suffix != _FAILED:
                self._previous[shard.url.removesuffix(rows.suffix)].append(rows)

    def shards(self) -> list[Shard]:
        return list(itertools.chain.from_iterable(in_parallel(self._divided, self._inner_shards())))

    def describe(self, shard: Shard) -> Layout:
        if (rows := contents_of(shard, _Rows)) is None:
            return self._inner.describe(shard)
        layout = self._inner.describe(_part(shard, rows))
        count = len(_chosen(rows, layout.rows))
        size = sum(span.size for span in layout.spans) * count // max(1, layout.rows)
        return Layout(layout.schema, [Span(count, size)] if count else [], shard.contents)

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        if (rows := contents_of(shard, _Rows)) is None:
            yield from self._inner.read(shard, schema, start=start, stop=stop)
            return
        table = pa.Table.from_batches(self._inner.read(_part(shard, rows), schema), schema)
        yield from table.take(pa.array(_chosen(rows, len(table))[start:stop], pa.int64())).to_batches()

    def _divided(self, part: Shard) -> list[Shard]:
        if not (_PART.fullmatch(part.url) and (errors := error_columns(self._inner.describe(part).schema))):
            return [part]
        batches = self._inner.read(part, pa.schema(dict.fromkeys(errors, ERROR)))
        problems = itertools.chain.from_iterable(problems_with_errors(batch, errors) for batch in batches)
        failed = {row for row, problem in enumerate(problems) if problem}
        divided = list(self._previous.get(part.url) or [_Rows("", None, sorted(failed))])
        left = divided[-1].but
        if (still_failed := [row for row in left if row in failed]) != left:
            divided.append(_Rows(f"#mended-{len(divided)}", left, still_failed))
        if still_failed:
            divided.append(_Rows(_FAILED, still_failed, []))
        return [
            dataclasses.replace(
                part, name=part.name + rows.suffix, url=part.url + rows.suffix, contents=msgspec.msgpack.encode(rows)
            )
            for rows in divided
        ]


def _part(shard: Shard, rows: _Rows) -> Shard:
    return dataclasses.replace(shard, url=shard.url.removesuffix(rows.suffix), contents=b"")


def _chosen(rows: _Rows, count: int) -> list[int]:
    but = set(rows.but)
    return [row for row in (range(count) if rows.among is None else rows.among) if row < count and row not in but]
