"""The sizes of parts, blocks and batches, which bound the memory and the disk."""

from dataclasses import dataclass

_PART_BYTES, _PART_ANSWER_BYTES = 8 << 20, 32 << 20
# Enough parts for workers to share, and few enough files for readers.
_PARTS_WANTED, _FEWEST_ROWS, _MOST_ROWS = 128, 250, 10_000
#: A part's requests are rendered in slices of this size, since a prompt can be far larger than its row.
SLICE_BYTES = 16 << 20
#: No new batch is begun while more than this many are held.
BATCHES_HELD = 1.6


@dataclass(frozen=True)
class Size:
    """A limit on both rows and bytes."""

    rows: int
    bytes: float

    def share(self, rows: int, size: float) -> float:
        return max(rows / self.rows, size / self.bytes)


#: A block is sorted in memory.
BLOCK = Size(16_384, 32 << 20)


def batch_size(disk_room: int) -> Size:
    """Say how much is sorted and deduplicated together. Without a disk, that is about a block."""
    return Size(1 << 20, disk_room / (BATCHES_HELD + 1)) if disk_room else Size(BLOCK.rows, 2 * BLOCK.bytes)


def rows_wanted(all_rows: int) -> int:
    return max(_FEWEST_ROWS, min(_MOST_ROWS, all_rows // _PARTS_WANTED))


def rows_fitting(row_bytes: int, answer_bytes: int) -> int:
    return min(_MOST_ROWS, _PART_BYTES // max(1, row_bytes), _PART_ANSWER_BYTES // answer_bytes)
