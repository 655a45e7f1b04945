"""Takes a share's rows in: it renders them, fills in the answers that are stored, and sorts the rest into blocks."""

import logging
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from airflow_llm_provider.checkpoint.classifier import Classified, Classifier
from airflow_llm_provider.checkpoint.counts import Counts
from airflow_llm_provider.dispatch.order import Item, item_for, sort_block, store_block
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning.sizes import BLOCK, batch_size
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.working.share import OpenPart, WorkerShare

log = logging.getLogger(__name__)

#: An item's row is one number. It holds the position of its part among the share's, and its output row in that part.
PART_STEP = 1 << 32
#: A row that is ready to be sent, and its key.
Work = tuple[Prepared, bytes]

_HUNGRY_SECONDS = 2


@dataclass
class Arrival:
    """Some rows of one part, which have been taken in."""

    opened: OpenPart
    position: int
    #: The rows that have their result already. Some of those needed no request, and some had their answer reused.
    counts: Counts = field(default_factory=Counts)
    unasked: int = 0
    reused: int = 0
    #: The rows that must be asked, and the bytes of their requests.
    waiting: int = 0
    size: float = 0
    #: Whether one of them is certain to need the engine.
    needs_engine: bool = False
    #: The share of a batch that the rows take up.
    weight: float = 0
    #: A sorted block, if one is complete with these rows.
    block: Iterator[Item[Work]] | None = None
    ends_batch: bool = False


class Intake:
    """All of this blocks, so it runs off the event loop.

    :param hungry: Says whether the engine is short of work, so that a block had better be small than late.
    """

    def __init__(self, share: WorkerShare, classifier: Classifier, hungry: Callable[[], bool]) -> None:
        self._share, self._classifier, self._hungry, self._mode = share, classifier, hungry, classifier.mode
        #: The rank of each request's first row. Duplicates must share it, to be joined.
        self._ranks: dict[bytes, int] = {}
        room = disk_room()
        self._batch = batch_size(room if self._mode.sorts_rows else 0)
        self._scratch = Scratch(bool(room))
        self._block: list[Item[Work]] = []
        self._block_bytes, self._block_begun = 0.0, time.monotonic()
        if not room and self._mode.sorts_rows and share.rows - share.finished.rows > BLOCK.rows:
            log.warning(
                "%s has too little room, so rows are sorted and deduplicated only in blocks of up to %s. "
                "To cover a million at a time, point TMPDIR at a larger disk.",
                *(tempfile.gettempdir(), f"{BLOCK.rows:,}"),
            )

    def arrivals(self) -> Iterator[Arrival]:
        share, batch = self._share, 0.0
        for position, rendered in enumerate(share.read(self._mode)):
            part, provenance = rendered.part, share.planned.provenance(rendered)
            earlier, start, count = self._classifier.earlier(part, rendered.digest), 0, len(rendered.rows)
            for made in earlier.provenances:
                provenance = provenance.joined_with(made)
            opened = OpenPart(part, provenance, rendered.table, share.plan.samples, self._scratch)
            for rows, size in rendered.rows.slices():
                arrival = self._take_in(opened, position, self._classifier.classify(part, rows, start, earlier))
                arrival.size = size * arrival.waiting / len(rows)
                # Most answers are far shorter than they may be.
                held = arrival.size + (rendered.table.nbytes / count + self._mode.answer_bytes / 4) * len(rows)
                arrival.weight = self._batch.share(arrival.waiting, held)
                batch, start = batch + arrival.weight, start + len(rows)
                arrival.ends_batch = start == count and (batch >= 1 or part is share.pending[-1])
                self._block_bytes += arrival.size
                if self._block and (arrival.ends_batch or self._block_is_due()):
                    arrival.block = self._end_block()
                if arrival.ends_batch:  # A batch's file goes when its last part is written.
                    batch, self._scratch = 0.0, Scratch(self._scratch.on_disk)
                yield arrival

    def _take_in(self, opened: OpenPart, position: int, found: Classified) -> Arrival:
        arrival = Arrival(opened, position, unasked=found.unasked, reused=found.reused, waiting=len(found.unanswered))
        first, part, samples = position * PART_STEP, opened.part, self._share.plan.samples
        items = [item_for(first + number, row.requests, key, (row, key)) for number, row, key in found.unanswered]
        if rank_of := self._share.planned.job.rank_of:
            for item in items:
                rank = rank_of(opened.row_id(item.rows[0] - first))
                item.place = -(self._ranks.setdefault(item.key, rank) if item.key else rank)
        self._block += items
        arrival.needs_engine = any(row.direct and not row.reply for _, row, _ in found.unanswered)
        for number, answer in found.results.items():
            arrival.counts.count(answer, part.shard.name, part.start + number // samples)
        if found.results:
            opened.keep(found.results).move_to(opened.scratch)
        return arrival

    def _block_is_due(self) -> bool:
        waited = time.monotonic() - self._block_begun > _HUNGRY_SECONDS
        return BLOCK.share(len(self._block), self._block_bytes) >= 1 or (waited and self._hungry())

    def _end_block(self) -> Iterator[Item[Work]]:
        block = store_block(sort_block(self._block), int(self._block_bytes), self._scratch)
        self._block, self._block_bytes, self._block_begun = [], 0, time.monotonic()
        return block
