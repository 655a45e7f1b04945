"""Carries answers over from the results that a new plan replaces, so that ``overwrite`` asks only for changed rows."""

import itertools
from collections.abc import Collection, Iterable, Iterator

import msgspec
from msgspec.structs import replace

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.counts import row_id
from airflow_llm_provider.checkpoint.grouping import groups_of_size
from airflow_llm_provider.checkpoint.journal import (
    Page,
    decode_answers,
    encode_answers,
    make_segments,
    read_segments,
    write_segments,
)
from airflow_llm_provider.checkpoint.lookup import KeyIndex, LocalTable, answer_table
from airflow_llm_provider.checkpoint.plan import Part, Plan, Provenance
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning.context import JobContext
from airflow_llm_provider.planning.reading import read_parts
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Answer
from airflow_llm_provider.working.reuse import Reuse

_TABLE_BYTES = 16 << 20


class ReplacedAnswers:
    """The answers in the destination's parts and journal that the plan doesn't accept, by their keys."""

    def __init__(self, context: JobContext, plan: Plan) -> None:
        scratch = Scratch(bool(disk_room()))
        self._index, self._tables = KeyIndex(scratch), list[LocalTable]()
        #: For each table, a flag for each row whose answer has been taken.
        self._taken: list[bytearray] = []
        for some, _ in groups_of_size(_TABLE_BYTES, _replaced(context, plan), lambda pair: len(pair[1]) + 150):
            table = answer_table(some)
            self._index.add(table["key"])
            self._tables.append(LocalTable(table, scratch))
            self._taken.append(bytearray(len(some)))
        self._index.sort()

    def __bool__(self) -> bool:
        return bool(self._tables)

    def take(self, key: bytes, *, shared: bool) -> Answer | None:
        """Return an answer with this key. One that isn't ``shared``, because it was sampled, is given only once."""
        for table, row in self._index.places(key):
            if (shared or not self._taken[table][row]) and (answer := self._tables[table].read(row, key)):
                self._taken[table][row] = 1
                return answer
        return None


def carry_over(context: JobContext, plan: Plan, pending: Iterable[Part]) -> int:
    """Write replaced answers into the journal, for the rows that still ask the same. Return how many rows do."""
    if not (replaced := ReplacedAnswers(context, plan)):
        return 0
    mode, reuse, samples, count = context.mode(plan.schema), Reuse(context, plan, None), context.job.samples, 0

    def pages() -> Iterator[tuple[str, Page]]:
        nonlocal count
        for rendered in read_parts(context.source, plan, mode, pending):
            part = plan.parts[rendered.name]
            answers = {}
            for number, row in enumerate(rendered.rows):
                if not (isinstance(row, Prepared) and row.requests):
                    continue
                request, key = row.requests[0], reuse.key(row.requests, number % samples)
                if reply := replaced.take(key, shared=request.deterministic):
                    if result := mode.result_of(reply):
                        answers[number] = result
                    else:  # The row will go on from this reply.
                        reuse.add_call(request, key, row_id(part.shard.name, part.start + number // samples), reply)
            if reuse.calls:
                reuse.calls.save()
            if answers:
                count += len(answers)
                provenance = Provenance(part.stamp, rendered.digest, plan.engine_stamp)
                yield part.name, Page(provenance, msgspec.Raw(encode_answers(answers)), reused=True)

    write_segments(context.destination, make_segments(pages()))
    return count


def count_reusable(context: JobContext, plan: Plan, pending: Collection[str], cache: AnswerCache | None) -> int:
    """Count the rows of these parts that a run wouldn't have to send. This writes nothing."""
    mode, reuse, samples, count = context.mode(plan.schema), Reuse(context, plan, cache), context.job.samples, 0
    replaced = ReplacedAnswers(context, plan)
    for rendered in read_parts(
        context.source, plan, mode, (part for part in plan.parts.values() if part.name in pending)
    ):
        rows = ((number, row) for number, row in enumerate(rendered.rows) if isinstance(row, Prepared) and row.requests)
        while some := list(itertools.islice(rows, 1000)):
            wanted = [(row.requests[0], reuse.key(row.requests, number % samples), "") for number, row in some]
            for (request, key, _), cached in zip(wanted, reuse.find(wanted), strict=True):
                reply = replaced.take(key, shared=request.deterministic) or cached
                count += bool(reply and mode.result_of(reply))
    return count


def _replaced(context: JobContext, plan: Plan) -> Iterator[tuple[bytes, bytes]]:
    for provenance, answers in _replaced_results(context, plan):
        same_engine = provenance.engine_stamp == plan.engine_stamp
        for answer in answers:
            # Other errors cost nothing to get again, and the change of the job may have mended them.
            if answer.key and (not answer.error or (answer.error.kind == "invalid_output" and same_engine)):
                yield answer.key, msgspec.msgpack.encode(replace(answer, cached_tokens=None))


def _replaced_results(context: JobContext, plan: Plan) -> Iterator[tuple[Provenance, Iterable[Answer]]]:
    destination = context.destination
    files = destination.files()
    stale = {
        name: footer.provenance
        for name, footer in destination.footers(files).items()
        if footer and not plan.accepts(name, footer.provenance)
    }
    yield from filter(None, in_parallel(destination.read_answers, stale, 2))
    for name, page in itertools.chain.from_iterable(pages.items() for _, pages in read_segments(destination, files)):
        if not plan.accepts(name, page.provenance) and stale.get(name) != page.provenance:
            yield page.provenance, decode_answers(page.answers).values()
