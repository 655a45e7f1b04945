"""Small things, such as files, share a shard. A bundle keeps its members for good, so that new ones change no other."""

import hashlib
import itertools
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeVar

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.sources.base import Shard

T = TypeVar("T")


class Bundle(msgspec.Struct, frozen=True, omit_defaults=True, tag="bundle 1"):
    """A shard's ``contents``. It knows its members by hashes, so that a plan holds none of their names."""

    #: None for a shard whose members are bundled anew by every run.
    number: int | None
    #: For each member, 8 bytes that stand for its name, and 8 for its stamp.
    ids: bytes
    stamps: bytes
    #: How many rows each member gives, and what is wrong with those that can't be read.
    rows: list[int] = []
    problems: dict[int, str] = {}

    def members(self) -> Iterator[tuple[int, int]]:
        return zip(array("Q", self.ids), array("Q", self.stamps), strict=True)


def contents_of(shard: Shard, kind: type[T]) -> T | None:
    """Return a shard's ``contents``, unless another kind of source made them."""
    try:
        return msgspec.msgpack.decode(shard.contents, type=kind)
    except msgspec.DecodeError:
        return None


def number_for(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


class Members:
    """All that is there now. A member is known by its place in the order in which they were given."""

    def __init__(self, members: Iterable[tuple[bytes, bytes, int]]) -> None:
        """:param members: The name, the stamp and the size of each."""
        self._ids, self._stamps, self.sizes = array("Q"), array("Q"), array("Q")
        for name, stamp, size in members:
            self._ids.append(number_for(name))
            self._stamps.append(number_for(stamp))
            self.sizes.append(size)
        ids = pa.Array.from_buffers(pa.uint64(), len(self._ids), [None, pa.py_buffer(self._ids)])
        self._by_id = array("Q", pc.sort_indices(ids).buffers()[1].to_pybytes() if self._ids else b"")

    def bundle(
        self, places: Sequence[int], previous: Iterable[Shard], most: int, most_bytes: int
    ) -> Iterator[tuple[int, list[int]]]:
        """Divide these members into numbered bundles. Those that the previous shards hold stay where they are."""
        left, last = bytearray(len(self._ids)), -1
        for place in places:
            left[place] = True
        for old in (contents_of(shard, Bundle) for shard in previous):
            if old and old.number is not None:
                last = max(last, old.number)
                found = (self._find(member) for member, _ in old.members())
                if kept := [place for place in found if place is not None and left[place]]:
                    yield old.number, kept
                for place in kept:
                    left[place] = False
        numbers, kept, size = itertools.count(last + 1), [], 0
        for place in (place for place in places if left[place]):
            if kept and (len(kept) == most or size + self.sizes[place] > most_bytes):
                yield next(numbers), kept
                kept, size = [], 0
            kept.append(place)
            size += self.sizes[place]
        if kept:
            yield next(numbers), kept

    def shard(self, name: str, url: str, number: int | None, places: Sequence[int], read_as: str = "") -> Shard:
        ids, stamps = (array("Q", (each[place] for place in places)).tobytes() for each in (self._ids, self._stamps))
        contents, size = msgspec.msgpack.encode(Bundle(number, ids, stamps)), sum(self.sizes[at] for at in places)
        return Shard(name, f"{url}#{name}", size, f"{number_for(ids + stamps):x}", read_as, contents)

    def open(self, shard: Shard) -> tuple[Bundle, list[int]]:
        """Return a shard's contents, and the places of its members, which must be as they were."""
        bundle = msgspec.msgpack.decode(shard.contents, type=Bundle)
        places = [place for place, is_same in self.compare(bundle) if place is not None and is_same]
        if len(places) * 8 < len(bundle.ids):
            raise StorageError(f"{shard.url} changed while the job ran. Run it again once the source is complete.")
        return bundle, places

    def compare(self, bundle: Bundle) -> Iterator[tuple[int | None, bool]]:
        """Yield each member's place, which is None if it is gone, and whether it is unchanged."""
        for member, stamp in bundle.members():
            place = self._find(member)
            yield place, place is not None and self._stamps[place] == stamp

    def _find(self, member: int) -> int | None:
        at = bisect_left(self._by_id, member, key=self._ids.__getitem__)
        return self._by_id[at] if at < len(self._by_id) and self._ids[self._by_id[at]] == member else None
