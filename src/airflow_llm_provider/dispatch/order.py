"""Decides the order in which rows are sent, and which of them need not be.

Rows are sorted by prompt, so that those with a common prefix find it in the engine's cache. It is a merge sort: each
*block* is sorted in memory and moved to the disk, and the blocks of one *batch* are merged as their rows are sent.
"""

import heapq
import itertools
import pickle
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import Generic, TypeVar

import msgspec

from airflow_llm_provider.scratch import Scratch
from airflow_llm_provider.types import Request

T = TypeVar("T")

# A merge holds one chunk of each block in memory.
_CHUNK_BYTES = 64 << 10


class Item(msgspec.Struct, Generic[T], order=True, gc=False):
    """One piece of work, with the numbers of the rows that share its answer."""

    #: This is minus the row's rank, so that the highest comes first.
    place: int
    prefix: list[str]
    #: Items with the same key are duplicates. It is empty where each row needs an answer of its own.
    key: bytes
    rows: list[int]
    work: T


def item_for(row: int, requests: Sequence[Request], key: bytes, work: T) -> Item[T]:
    """Make a row's item. ``key`` stands for its requests. A row that begins with none keeps its place."""
    if not requests:
        return Item(0, [], b"", [row], work)
    first = requests[0]
    prefix = [first.sampling.get("adapter", ""), *first.texts()]  # Each adapter has a cache of its own.
    return Item(0, prefix, key if first.deterministic else b"", [row], work)


def sort_block(items: Iterable[Item[T]]) -> list[Item[T]]:
    """Sort the items, and join duplicates."""
    block: list[Item[T]] = []
    for item in sorted(items):
        if item.key and block and block[-1].key == item.key:
            block[-1].rows += item.rows
        else:
            block.append(item)
    return block


def store_block(block: list[Item[T]], size: int, scratch: Scratch) -> Iterator[Item[T]]:
    """Move a sorted block of ``size`` bytes to the scratch file, and return an iterator that reads it back."""
    step = max(1, _CHUNK_BYTES * len(block) // max(1, size))
    chunks = [scratch.keep(pickle.dumps(block[start : start + step], 5)) for start in range(0, len(block), step)]
    return (item for chunk in chunks for item in pickle.loads(chunk.read()))


class SendOrder(Generic[T]):
    """Merges sorted blocks. While their batch is still being read, it gives what there is, and never waits."""

    def __init__(self) -> None:
        #: For each batch, the blocks that aren't part of the merge yet. All batches but the last are complete.
        self._batches: deque[list[Iterator[Item[T]]]] = deque([[]])
        self._merged: Iterator[Item[T]] = iter(())
        self._next: Item[T] | None = None

    @property
    def provisional(self) -> bool:
        """Whether duplicates of the item that was last taken may still be read."""
        return len(self._batches) == 1

    def add(self, block: Iterator[Item[T]]) -> None:
        self._batches[-1].append(block)

    def end_batch(self) -> None:
        self._batches.append([])

    def take(self) -> Item[T] | None:
        """Return the next item, or None if there is none for now."""
        while True:
            # A block that joined at once would be sent alone, until it had caught up with the others.
            if (blocks := self._batches[0]) and (self._next is None or not self.provisional):
                begun = itertools.chain([self._next], self._merged) if self._next else ()
                self._merged, self._batches[0] = heapq.merge(begun, *blocks), []
                self._next = next(self._merged, None)
            if self._next or self.provisional:
                break
            self._batches.popleft()
        item = self._next
        while (following := next(self._merged, None)) and item and item.key and following.key == item.key:
            item.rows += following.rows
        self._next = following
        return item
