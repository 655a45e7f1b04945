"""A folder of answers that many runs read and add to at once, with no locks.

Answers are stored in *packs*, which are Parquet files that never change. Small packs are merged, and the merged one is
written before they are deleted, so a reader that misses a pack finds its answers by listing the folder again.
"""

import bisect
import contextlib
import functools
import itertools
import logging
import re
import threading
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.grouping import groups_of_size
from airflow_llm_provider.checkpoint.lookup import ANSWERS, KeyIndex, LocalTable, answer_pairs, answer_table
from airflow_llm_provider.errors import NotFound
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.storage import Storage, join
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Answer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
FOR_EVER = "9999-12-31"

_NAME = re.compile(r"([0-9a-f]{24})_(\d{4}-\d\d-\d\d)_(\d+)_[0-9a-f]{32}\.answers")
# A row group fits in the smallest request to a store, so a single answer costs one request.
_PACK_BYTES, _ROW_GROUP_BYTES = 64 << 20, 1 << 20
# Packs are merged with others of about their size, so an answer is rewritten only a few times.
_SIZE_CLASSES, _MERGED_AT = (128 << 10, 1 << 20, 8 << 20), 8
_DAMAGE = (pa.ArrowException, OSError, ValueError, IndexError)


@dataclass(eq=False)
class Pack:
    """All but ``url`` comes from the file's name."""

    url: str
    #: The digest of the model that gave its answers.
    model: str
    #: The last day on which it must be kept.
    expires: str
    #: The bytes of its answers, before compression.
    size: int


class Packs:
    """One model's answers in the folder. Threads may share it, and all but ``add`` and ``may_hold`` block."""

    def __init__(self, storage: Storage, url: str, model: str) -> None:
        self.url = url
        self._storage, self._model = storage, model
        self._schema = ANSWERS.with_metadata({"format_version": str(FORMAT_VERSION), "model": model})
        self._room = disk_room()
        self._index, self._scratch = KeyIndex(Scratch(bool(self._room))), Scratch(bool(self._room))
        #: The packs in the index, in its order.
        self._packs: list[Pack] = []
        #: The row groups that have been copied to the disk, by their pack and their first row.
        self._copies: dict[tuple[Pack, int], LocalTable] = {}
        #: The first row of each of a pack's row groups. A pack that is gone or damaged has none.
        self._groups: dict[Pack, Sequence[int]] = {}
        self._footers: dict[Pack, pq.FileMetaData] = {}
        self._unsaved: list[tuple[bytes, bytes]] = []
        #: The bytes of the answers that wait for the next ``save``.
        self.unsaved_bytes = 0
        #: The packs that a later release wrote, which are neither used nor changed.
        self._later: set[str] = set()
        self._saved_since_merge = 0
        self.has_written = False
        self._reading, self._saving = threading.RLock(), threading.RLock()

    def expiry(self) -> str:
        """Return the last day on which a new pack must be kept."""
        return FOR_EVER

    def refresh(self) -> None:
        """List the folder, and read the keys of the packs that are new."""
        with self._reading:
            complete = False
            while not complete:
                known, complete = {pack.url for pack in self._packs}, True
                new = [pack for pack in self.list() if pack.model == self._model and pack.url not in known]
                for pack, keys in zip(new, in_parallel(self._read_keys, new, 8), strict=True):
                    complete &= keys is not None
                    self._packs.append(pack)
                    self._index.add((keys or ANSWERS.empty_table())["key"])
            self._index.sort()

    @property
    def has_answers(self) -> bool:
        return bool(self._packs)

    def may_hold(self, key: bytes) -> bool:
        return any(self._index.places(key))

    def find(
        self, keys: Iterable[bytes], suits: Callable[[bytes, Answer], bool] = lambda key, answer: True
    ) -> dict[bytes, Answer]:
        """Return the answers that the folder held at the last ``refresh``."""
        found: dict[bytes, Answer] = {}
        with self._reading:
            wanted, tried = set(keys) if self._packs else set(), set[Pack]()
            while by_pack := self._locate(wanted, tried):
                for pack, rows in by_pack.items():
                    tried.add(pack)
                    for row, key, answer in self._read_rows(pack, sorted(one for one in rows if one[1] in wanted)):
                        if key in wanted and suits(key, answer):
                            found[key] = answer
                            wanted.discard(key)
                            self._used(pack, row, key, answer)
        return found

    def add(self, key: bytes, answer: Answer) -> None:
        """Hold an answer for the next ``save``."""
        self._unsaved.append((key, encoded := msgspec.msgpack.encode(answer)))
        self.unsaved_bytes += len(encoded) + 150

    def save(self) -> None:
        with self._saving:
            size, answers = self.unsaved_bytes, self._unsaved[:]
            self._write(answers, self.expiry())
            del self._unsaved[: len(answers)]
            self.unsaved_bytes = max(0, self.unsaved_bytes - size) if self._unsaved else 0

    def merge(self, *, only_if_due: bool = False) -> None:
        """Merge small packs, so that their number doesn't grow with the number of runs."""
        if only_if_due and self._saved_since_merge < 4 * _MERGED_AT:
            return
        self._saved_since_merge = 0
        for limit in _SIZE_CLASSES:
            alike = defaultdict(list)
            for pack in self.list():
                if pack.model == self._model and pack.size < limit and pack.url not in self._later:
                    alike[pack.expires].append(pack)
            for expires, packs in alike.items():
                if len(packs) >= _MERGED_AT:
                    self._replace(packs, expires, self._distinct(packs))

    def list(self) -> Sequence[Pack]:
        """List the packs of all models."""
        named = ((entry.url, _NAME.fullmatch(entry.url, len(self.url) + 1)) for entry in self._storage.list(self.url))
        return [Pack(url, name[1], name[2], int(name[3])) for url, name in named if name]

    def _used(self, pack: Pack, row: int, key: bytes, answer: Answer) -> None:
        """Take note that an answer was found. Only a folder whose answers expire has to."""

    def _locate(self, keys: set[bytes], tried: set[Pack]) -> dict[Pack, Sequence[tuple[int, bytes]]]:
        """Say which packs may hold the keys. Those that last longest come first."""
        by_pack = defaultdict(list)
        for key in keys:
            for number, row in self._index.places(key):
                by_pack[self._packs[number]].append((row, key))
        return {pack: by_pack[pack] for pack in sorted(by_pack.keys() - tried, key=lambda pack: pack.expires)[::-1]}

    def _read_rows(self, pack: Pack, rows: Sequence[tuple[int, bytes]]) -> Iterator[tuple[int, bytes, Answer]]:
        """Read some of a pack's rows. Only their row groups are fetched, and kept on the disk while there is room."""
        with contextlib.ExitStack() as stack:
            opened = functools.cache(lambda: stack.enter_context(self._open(pack)))
            try:
                if rows and pack not in self._groups:
                    self._footers[pack] = footer = opened().metadata
                    sizes = (footer.row_group(number).num_rows for number in range(footer.num_row_groups))
                    self._groups[pack] = [0, *itertools.accumulate(sizes)]
                starts = self._groups.get(pack, ())
                for number, some in itertools.groupby(
                    rows if starts else (), lambda one: bisect.bisect(starts, one[0])
                ):
                    start = starts[number - 1]
                    if not (copy := self._copies.get((pack, start))):
                        copy = self._copy(pack, start, opened().read_row_group(number - 1, use_threads=False))
                    yield from ((row, key, answer) for row, key in some if (answer := copy.read(row - start, key)))
            except NotFound:  # Another run has merged it, and the new pack is there already.
                self._groups[pack] = ()
                self.refresh()
            except _DAMAGE:
                self._groups[pack] = ()
                log.warning("%s is damaged. Its answers are not used.", pack.url)

    def _copy(self, pack: Pack, start: int, table: pa.Table) -> LocalTable:
        if self._scratch.size + table.nbytes > (self._room // 2 if self._scratch.on_disk else _PACK_BYTES):
            return LocalTable(table, Scratch(False))
        self._copies[pack, start] = LocalTable(table, self._scratch)
        return self._copies[pack, start]

    @contextlib.contextmanager
    def _open(self, pack: Pack) -> Iterator[pq.ParquetFile]:
        with self._storage.open(pack.url, "rb") as file:
            yield pq.ParquetFile(file, metadata=self._footers.get(pack), page_checksum_verification=True)

    def _read_keys(self, pack: Pack) -> pa.Table | None:
        return self._read(pack, ["key"])

    def _read(self, pack: Pack, columns: Sequence[str] | None = None) -> pa.Table | None:
        """Return None if the pack is gone. One that is damaged, or in a later format, has no rows."""
        try:
            with self._open(pack) as parquet:
                if parquet.schema_arrow.equals(self._schema, check_metadata=True):
                    return parquet.read(columns, use_threads=False)
                if int((parquet.schema_arrow.metadata or {}).get(b"format_version", 0)) > FORMAT_VERSION:
                    self._later.add(pack.url)
        except NotFound:
            return None
        except _DAMAGE:
            pass
        cause = "was written by a later release" if pack.url in self._later else "is damaged"
        log.warning("%s %s. Its answers are not used.", pack.url, cause)
        return ANSWERS.empty_table()

    def _distinct(self, packs: Sequence[Pack]) -> Iterator[tuple[bytes, bytes]]:
        """One key may have several answers, as from a hosted model before and after it changed."""
        seen: set[tuple[bytes, int]] = set()
        for table in map(self._read, packs):
            if len(seen) > 50_000:  # This bounds the memory. An answer that is stored twice does no harm.
                seen.clear()
            for key, answer in answer_pairs(table):
                if (pair := (key, hash(answer))) not in seen:
                    seen.add(pair)
                    yield key, answer

    def _replace(self, packs: Sequence[Pack], expires: str, answers: Iterable[tuple[bytes, bytes]]) -> None:
        self._write(answers, expires)
        self._delete(packs)

    def _delete(self, packs: Iterable[Pack]) -> None:
        for _ in in_parallel(self._storage.delete, (pack.url for pack in packs if pack.url not in self._later)):
            pass

    def _write(self, answers: Iterable[tuple[bytes, bytes]], expires: str) -> None:
        """Write as many packs as the answers fill. Only one row group of them is in memory without compression."""
        groups = groups_of_size(_ROW_GROUP_BYTES, answers, lambda pair: len(pair[0]) + len(pair[1]))
        options = {"use_dictionary": False, "write_statistics": False, "write_page_checksum": True}
        for first in groups:
            sink, size = pa.BufferOutputStream(), 0
            with pq.ParquetWriter(sink, self._schema, compression="zstd", **options) as writer:
                for group, added in itertools.chain([first], groups):
                    writer.write_table(answer_table(group))
                    if (size := size + added) >= _PACK_BYTES:
                        break
            name = f"{self._model}_{expires}_{size}_{uuid.uuid4().hex}.answers"
            self._storage.write(join(self.url, name), sink.getvalue().to_pybytes())
            self._saved_since_merge += 1
            self.has_written = True
