"""A folder of files that must be parsed, as a source. It keeps nothing in the destination.

Counting the rows takes their text. Pictures and sound are made only as the rows are read, while the engine works.
"""

import itertools
import logging
import os
import threading
from array import array
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.sources import limits
from airflow_llm_provider.sources.base import Layout, Shard, Source, Span, Surroundings
from airflow_llm_provider.sources.batches import conform
from airflow_llm_provider.sources.bundles import Bundle, contents_of, number_for
from airflow_llm_provider.sources.media.folder import Folder
from airflow_llm_provider.sources.media.kinds import Kind
from airflow_llm_provider.sources.media.pieces import Piece, Unreadable
from airflow_llm_provider.sources.media.progress import Progress
from airflow_llm_provider.sources.media.reading import FILES_AT_ONCE, FileReader, decode_pieces, encode_pieces
from airflow_llm_provider.sources.roles import AUDIO, IMAGE, PROBLEM, brings, has_role
from airflow_llm_provider.threads import in_parallel

log = logging.getLogger(__name__)

_FILES_IN_A_BUNDLE = 256


class ParsedFiles(Source):
    schema: pa.Schema

    def __init__(self, url: str, kind: Kind, timeout: float, surroundings: Surroundings) -> None:
        self.schema, self._url, self._kind, self._around = kind.schema, url, kind, surroundings
        self._reader = FileReader(surroundings.storage, kind, timeout)
        self._read_as = f"{number_for(repr((kind.order, kind.versions, timeout)).encode()):x}"
        self._previous: Sequence[Shard] = ()
        self._listed: tuple[Folder, _Texts, Progress] | None = None
        self._lock = threading.Lock()

    def __str__(self) -> str:
        return self._url

    def recall(self, shards: Sequence[Shard]) -> None:
        self._previous = shards

    def shards(self) -> list[Shard]:
        folder, _, progress = self._listing()
        if left_out := folder.left_out():
            log.warning("In %s, %s", self, left_out)
        self._log_changes(folder)
        most = min(_FILES_IN_A_BUNDLE, self._around.first_rows or _FILES_IN_A_BUNDLE)
        bundles = folder.members.bundle(range(len(folder)), self._previous, most, self._kind.bundle_bytes)
        shards = [folder.members.shard(f"files-{at:06}", self._url, at, some, self._read_as) for at, some in bundles]
        known = {shard.stamp for shard in self._previous}
        progress.expect(sum(shard.size for shard in shards if shard.stamp not in known))
        return sorted(shards, key=lambda shard: shard.name)

    def explain_no_rows(self, shards: int) -> str:
        others = self._listing()[0].left_out() or "Check the path."
        return f"There is no file in {self} that {self._kind.name} reads ({', '.join(self._kind.parsers)}). {others}"

    def tidy(self) -> None:
        self._reader.parsers.close()

    def describe(self, shard: Shard) -> Layout:
        bundle, places = self._listing()[0].members.open(shard)
        counted = list(in_parallel(self._count, places, FILES_AT_ONCE))
        problems = {index: problem for index, (_, problem) in enumerate(counted) if problem}
        bundle = replace(bundle, rows=[span.rows for span, _ in counted], problems=problems)
        return Layout(self.schema, _joined(span for span, _ in counted), msgspec.msgpack.encode(bundle))

    def read(
        self, shard: Shard, schema: pa.Schema, *, start: int = 0, stop: int | None = None
    ) -> Iterator[pa.RecordBatch]:
        rows, size = list[tuple[str, Piece]](), 0
        with_media = any(brings(schema, role) for role in (IMAGE, AUDIO))
        for path, piece in self._pieces(shard, start, stop, with_media):
            rows.append((path, piece))
            if (size := size + len(piece.text or "") + len(piece.media or b"") + 200) > limits.BATCH_BYTES // 8:
                yield conform(self._batch(rows), schema, shard)
                rows, size = [], 0
        if rows:
            yield conform(self._batch(rows), schema, shard)

    def _listing(self) -> tuple[Folder, "_Texts", Progress]:
        with self._lock:
            if not self._listed:
                folder = Folder(self._around.storage, self._url, self._kind.parsers)
                self._listed = folder, _Texts(len(folder)), Progress(self._url, self._around.nearly_described)
            return self._listed

    def _log_changes(self, folder: Folder) -> None:
        """Name the files, since a refusal can name only their shards."""
        for shard in self._previous:
            if (old := contents_of(shard, Bundle)) is None:
                continue
            places = [place for place, is_same in folder.members.compare(old) if not is_same]
            written = [folder.path(place) for place in places if place is not None]
            if written:
                log.info("In %s, %d file(s) have been written anew: %r.", shard.name, len(written), written[:10])
            if gone := len(places) - len(written):
                log.info("In %s, %d file(s) are gone.", shard.name, gone)

    def _count(self, place: int) -> tuple[Span, str | None]:
        """Parse a file. One that can't be read to its end is a single row, with this problem."""
        folder, texts, progress = self._listing()
        entry, media_bytes = folder.entry(place), self._kind.media_bytes
        try:
            if not (pieces := list(itertools.chain.from_iterable(self._reader.read(entry, self._kind.order)))):
                raise Unreadable("has no pages. Leave it out.")
        except Unreadable as problem:
            progress.add(entry.size, to_ask=False)
            return Span(1, 200), str(problem)
        texts.keep(place, pieces)
        progress.add(entry.size, to_ask=any(piece.problem is None for piece in pieces))
        size = sum(len(piece.text or "") + 100 + (media_bytes(piece) if media_bytes else 0) for piece in pieces)
        return Span(len(pieces), int(size)), None

    def _pieces(self, shard: Shard, start: int, stop: int | None, with_media: bool) -> Iterator[tuple[str, Piece]]:
        """Yield these rows, each with its file's path. A file always gives as many as were counted."""
        folder, texts, _ = self._listing()
        bundle, places = folder.members.open(shard)
        files, first = [], 0
        for index, (place, rows) in enumerate(zip(places, bundle.rows, strict=True)):
            if (begin := max(0, start - first)) < (end := rows if stop is None else min(rows, stop - first)):
                files.append((place, begin, end, bundle.problems.get(index)))
            first += rows
        unparsed = {
            place: (folder.entry(place), replace(self._kind.order, start=begin, stop=end, with_media=with_media))
            for place, begin, end, problem in files
            if not problem and (with_media or not texts.has(place))
        }
        with closing(self._reader.read_ahead(unparsed.values())) as parsed:
            for place, begin, end, problem in files:
                path = folder.path(place)
                try:
                    if problem:
                        raise Unreadable(problem)
                    for piece in next(parsed) if place in unparsed else texts.pieces(place)[begin:end]:
                        begin += 1
                        yield path, piece
                    problem = "gave fewer rows when it was read again. Save it anew."
                except Unreadable as error:
                    problem = str(error)
                yield from [(path, Piece(problem=problem))] * (end - begin)

    def _batch(self, rows: list[tuple[str, Piece]]) -> pa.RecordBatch:
        def values(field: pa.Field) -> list[object]:
            if field == PROBLEM:
                return [piece.problem and f"{path} {piece.problem}" for path, piece in rows]
            if field.name == "path":
                return [path for path, _ in rows]
            return [getattr(piece, "media" if has_role(field) else field.name) for _, piece in rows]

        return pa.record_batch([pa.array(values(field), field.type) for field in self.schema], schema=self.schema)


class _Texts:
    """The pieces of the files that were counted, for as long as the disk has room. Others are parsed again."""

    def __init__(self, files: int) -> None:
        self._scratch, self._room = Scratch(), disk_room() // 2
        self._offsets, self._sizes = array("Q", bytes(8 * files)), array("Q", bytes(8 * files))

    def keep(self, place: int, pieces: list[Piece]) -> None:
        data = encode_pieces(pieces)
        if self._scratch.size + len(data) <= self._room and (offset := self._scratch.append(data)) is not None:
            self._offsets[place], self._sizes[place] = offset, len(data)

    def has(self, place: int) -> bool:
        return bool(self._sizes[place])

    def pieces(self, place: int) -> list[Piece]:
        return decode_pieces(os.pread(self._scratch.fileno(), self._sizes[place], self._offsets[place]))


def _joined(spans: Iterable[Span]) -> list[Span]:
    """Join the spans of small files, since a plan holds them all at once."""
    joined = [Span(0, 0)]
    for span in spans:
        if joined[-1].size + span.size <= limits.BATCH_BYTES // 4 or not joined[-1].rows:
            span = Span(joined[-1].rows + span.rows, joined.pop().size + span.size)
        joined.append(span)
    return joined
