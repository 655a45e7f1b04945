"""One worker's share of a plan: reading its parts, with what earlier tries have answered, and encoding them."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.checkpoint.counts import Counts, row_id, total
from airflow_llm_provider.checkpoint.destination import CALLS, SUCCESS, Footer, accepted, encode_part, is_final
from airflow_llm_provider.checkpoint.journal import decode_answers, encode_answers, read_segments
from airflow_llm_provider.checkpoint.plan import Part, Plan, Provenance
from airflow_llm_provider.errors import PlanReplaced
from airflow_llm_provider.planning.context import JobContext
from airflow_llm_provider.planning.fingerprint import differences, fingerprint
from airflow_llm_provider.planning.reading import RenderedPart, read_tables, render_part
from airflow_llm_provider.scratch import Kept, Scratch, disk_room
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Answer

# Small shards are read ahead, or the store's latency would set the pace. Large ones would only hold buffers.
_SHARDS_AHEAD, _SMALL_SHARD = 4, 8 << 20
# Arrow keeps the memory that it has freed, which adds up over many parts. It is released after each larger than this.
_SMALL_PART = 1 << 20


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
        self._pages: list[Kept] = []

    def row_id(self, number: int) -> str:
        return row_id(self.part.shard.name, self.part.start + number // self._samples)

    def keep(self, answers: dict[int, Answer]) -> Kept:
        """Hold results in their encoded form, which the caller may move to the scratch file."""
        self._pages.append(page := Kept(encode_answers(answers)))
        return page

    def table(self) -> pa.Table:
        return pa.ipc.open_stream(self._table.read()).read_all()

    def known(self) -> dict[int, Answer]:
        """Return the results so far, by their output row."""
        # The event loop may move the recent ones to a page meanwhile, so those are looked at first.
        answers = dict(self.recent)
        for page in self._pages:
            answers |= decode_answers(page.read())
        return answers

    def answers(self) -> list[Answer]:
        answers = self.known()
        return [answers[number] for number in range((self.part.stop - self.part.start) * self._samples)]


@dataclass
class Earlier:
    """A part's results from earlier tries, and which of them ``overwrite`` has carried over."""

    answers: dict[int, Answer]
    reused: set[int]

    def add(self, answers: dict[int, Answer], *, same_engine: bool, reused: bool = False) -> None:
        """Take over the answers, and those errors that asking again wouldn't mend."""
        for number, answer in answers.items():
            present = self.answers.get(number)
            if answer.error and (present or answer.error.transient or not same_engine):
                continue
            if not present or present.error:
                self.answers[number] = answer
                if reused:
                    self.reused.add(number)


class Share:
    """Worker ``index`` of ``workers`` owns every Nth part. All of this blocks, so it runs off the event loop."""

    def __init__(self, context: JobContext, plan: Plan, index: int, workers: int) -> None:
        job, destination = context.job, context.destination
        self._context, self.plan, self.index, self.workers = context, plan, index, workers
        self.mode = context.mode(plan.schema)
        self._columns = ResultColumns(job, self.mode, plan.schema)
        planned = {**plan.fingerprint, **plan.prompt}
        own = {**fingerprint(job, plan.weights, self._columns.carried), **context.prompt.value}
        if change := next(differences(planned, own), None):
            raise PlanReplaced(f"The job has changed since it was planned: {change}. Run the plan task again.")

        mine = dict(itertools.islice(plan.parts.items(), index, None, workers))
        files = destination.files()
        looked_after = {name for name in files if name in mine or (index == 0 and name not in plan.parts)}
        footers = destination.footers({name: files[name] for name in looked_after})
        self._right = accepted(plan, footers)
        self._stale = [name for name in footers if name not in self._right]
        final = {name: footer for name, footer in self._right.items() if is_final(plan, name, footer)}
        self.pending = [part for name, part in mine.items() if name not in final]
        self.finished = total(footer.counts for footer in final.values())
        self.rows = sum(part.stop - part.start for part in mine.values()) * job.samples
        self.has_calls = any(name.startswith(f"{CALLS}/") for name in files)

        self._pages: dict[str, list[tuple[Provenance, bool, Kept]]] = defaultdict(list)
        #: The journal's segments, each with the parts that need it.
        self.segments: dict[str, set[str]] = {}
        scratch, one_copy = Scratch(bool(disk_room())), dict[Provenance, Provenance]()
        for segment, pages in read_segments(destination, files):
            useful = {name for name, page in pages.items() if name not in final and plan.accepts(name, page.provenance)}
            self.segments[segment] = {plan.parts[name].name for name in useful}
            for name, page in ((name, pages[name]) for name in useful & mine.keys()):
                provenance = one_copy.setdefault(page.provenance, page.provenance)
                self._pages[name].append((provenance, page.reused, scratch.keep(bytes(page.answers))))

    def read(self) -> Iterator[tuple[Part, RenderedPart]]:
        parts, context = self.pending, self._context
        if context.first_part and context.first_part.name == parts[0].name:
            yield parts[0], context.first_part
            parts = parts[1:]
        context.first_part = None
        by_shard = (list(some) for _, some in itertools.groupby(parts, lambda part: part.shard.number))
        for part, table in itertools.chain.from_iterable(in_parallel(self._tables, by_shard, _SHARDS_AHEAD)):
            yield part, render_part(self.plan, self.mode, part, table)

    def earlier(self, name: str, provenance: Provenance) -> Earlier:
        """Return what the part's file and the journal hold for exactly these rows and requests."""
        earlier = Earlier({}, set())
        saved = self._context.destination.read_answers(name, self._columns.fields) if name in self._right else None
        if saved and saved[0].digest == provenance.digest:
            earlier.add(dict(enumerate(saved[1])), same_engine=saved[0].engine_stamp == provenance.engine_stamp)
        for of_page, reused, page in self._pages.pop(name, ()):
            if of_page.digest == provenance.digest:
                same_engine = of_page.engine_stamp == provenance.engine_stamp
                earlier.add(decode_answers(page.read()), same_engine=same_engine, reused=reused)
        return earlier

    def clear(self) -> None:
        """Remove the parts that this plan replaces, and any ``_SUCCESS`` that the run before it wrote at its end."""
        self._context.destination.delete([SUCCESS])
        self._context.destination.delete(self._stale)

    def encode(self, opened: OpenPart) -> bytes:
        """Return the file of a complete part."""
        part, samples, answers, counts = opened.part, self._context.job.samples, opened.answers(), Counts()
        for row, answer in enumerate(answers):
            counts.count(answer, part.shard.name, part.start + row // samples)
        table = self._columns.table(part, opened.table(), answers)
        footer = Footer(provenance=opened.provenance, counts=counts)
        data, is_large = encode_part(table, footer, self._columns.row_keys(answers)), table.nbytes > _SMALL_PART
        del table
        if is_large:
            pa.default_memory_pool().release_unused()
        return data

    def _tables(self, parts: list[Part]) -> Iterator[tuple[Part, pa.Table]]:
        """Return the tables of one shard's parts. If the shard is small, its reading begins at once."""
        tables = read_tables(self._context.source, self.plan, parts)
        return itertools.chain([next(tables)], tables) if parts[0].shard.size <= _SMALL_SHARD else tables
