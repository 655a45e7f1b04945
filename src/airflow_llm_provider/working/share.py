"""One worker's share of a plan: reading its parts, with what earlier tries have answered, and encoding them."""

import functools
import itertools
from collections.abc import Iterator

import pyarrow as pa

from airflow_llm_provider.checkpoint.counts import Counts, total
from airflow_llm_provider.checkpoint.destination import SUCCESS, Footer, encode_part
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.journal import decode_answers, encode_answers
from airflow_llm_provider.checkpoint.plan import Part, Provenance, row_id
from airflow_llm_provider.checkpoint.row_keys import is_erased
from airflow_llm_provider.checkpoint.wordings import Wordings
from airflow_llm_provider.modes.base import Mode, Prepared
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.planning.reading import RenderedPart, read_tables, render_part
from airflow_llm_provider.scratch import Kept, Scratch
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Answer
from airflow_llm_provider.working.departures import note_replaced

# Small shards are read ahead, or the store's latency would set the pace. Large ones would only hold buffers.
_SHARDS_AHEAD, _SMALL_BYTES, _FEW_ROWS = 4, 8 << 20, 10_000


class OpenPart:
    """A part that has been read, and is not yet written. Its rows and most of its answers wait on the disk."""

    def __init__(self, part: Part, provenance: Provenance, table: pa.Table, samples: int, scratch: Scratch) -> None:
        self.part, self.provenance, self.scratch, self._samples = part, provenance, scratch, samples
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        self._table = scratch.keep(sink.getvalue().to_pybytes())
        #: The output rows that have no result yet.
        self.missing = len(table) * samples
        #: The share of a batch that the part takes up.
        self.weight = 0.0
        #: The results that aren't in the journal yet, by their output row.
        self.recent: dict[int, Answer] = {}
        #: Whether it has results that needed no request. Those are not in the journal.
        self.has_unasked = False
        self._held: list[Kept] = []

    def row_id(self, number: int) -> str:
        return row_id(self.part.shard.name, self.part.start + number // self._samples)

    def keep(self, answers: dict[int, Answer]) -> Kept:
        """Hold results in their encoded form, which the caller may move to the scratch file."""
        self._held.append(held := Kept(encode_answers(answers)))
        return held

    def table(self) -> pa.Table:
        return pa.ipc.open_stream(self._table.read()).read_all()

    def known(self) -> dict[int, Answer]:
        """Return the results so far, by their output row."""
        # The event loop may encode the recent ones meanwhile, so those are looked at first.
        answers = dict(self.recent)
        for held in self._held:
            answers |= decode_answers(held.read())
        return answers

    def answers(self) -> list[Answer]:
        answers = self.known()
        return [answers[number] for number in range((self.part.stop - self.part.start) * self._samples)]


class WorkerShare:
    """Worker ``index`` of ``workers`` owns every Nth part. All of this blocks, so it runs off the event loop."""

    def __init__(self, planned: PlannedJob, index: int, workers: int) -> None:
        self.planned, self.plan, self.index, self.workers = planned, planned.plan, index, workers
        plan, job = planned.plan, planned.job
        mine = dict(itertools.islice(plan.parts.items(), index, None, workers))
        # The first worker also looks after the parts that the plan no longer has.
        self.inventory = Inventory(planned.destination, lambda name: name in mine or not (index or name in plan.parts))
        final = self.inventory.final_parts(plan)
        self.pending = [part for name, part in mine.items() if name not in final]
        self.finished = total(footer.counts for footer in final.values())
        self.rows = sum(part.stop - part.start for part in mine.values()) * job.samples
        # A destination holds no input that keep_columns leaves out, and a wording may hold some.
        has_wordings = self.pending and job.function and job.keep_columns is None and not job.preview
        self.wordings = Wordings(planned.destination) if has_wordings else None

    def read(self, mode: Mode) -> Iterator[RenderedPart]:
        by_shard = (list(some) for _, some in itertools.groupby(self.pending, lambda part: part.shard.number))
        for part, table in itertools.chain.from_iterable(in_parallel(self._tables, by_shard, _SHARDS_AHEAD)):
            note = functools.partial(_note, self.wordings, part.name) if self.wordings else None
            yield render_part(self.plan, mode, part, table, note)

    def clear(self) -> None:
        """Remove the parts that this plan replaces, and any ``_SUCCESS`` that the run before it wrote at its end."""
        self.planned.destination.delete([SUCCESS])
        note_replaced(self.inventory, self.plan)
        self.planned.destination.delete(self.inventory.footers.keys() - self.inventory.right_parts(self.plan).keys())

    def encode(self, opened: OpenPart, provenance: Provenance) -> bytes:
        """Return the file of a complete part."""
        part, samples, answers, counts = opened.part, self.plan.samples, opened.answers(), Counts()
        for row, answer in enumerate(answers):
            counts.count(answer, part.shard.name, part.start + row // samples)
        table = self.planned.columns.table(part, opened.table(), answers)
        if counts.forgotten:
            table = table.filter(pa.array([not is_erased(answer) for answer in answers]))
        footer, keys = Footer(provenance=provenance, counts=counts), self.planned.columns.row_keys(answers)
        return encode_part(table, footer, keys)

    def _tables(self, parts: list[Part]) -> Iterator[tuple[Part, pa.Table]]:
        """Return the tables of one shard's parts. If the shard is small, its reading begins at once."""
        tables = read_tables(self.planned.source, self.plan, parts)
        is_small = parts[0].shard.size <= _SMALL_BYTES and parts[0].shard.rows <= _FEW_ROWS
        return itertools.chain([next(tables)], tables) if is_small else tables


def _note(wordings: Wordings, part: str, prepared: Prepared, row: Row) -> None:
    if prepared.direct:  # A file's address may be a signed one.
        wordings.note(part, prepared.requests[0].prompt, list(row.values()))
