"""Finds how much a job has left to ask, and draws a sample of it from all over the source. This writes nothing."""

import heapq
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from airflow_llm_provider.checkpoint.counts import row_id
from airflow_llm_provider.checkpoint.plan import Part, Plan, Provenance
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning.carry_over import ReplacedAnswers
from airflow_llm_provider.planning.context import JobContext
from airflow_llm_provider.planning.reading import read_parts
from airflow_llm_provider.working.reuse import Reuse
from airflow_llm_provider.working.share import Share

# The rows for which its multiples have the least fractions are evenly spread, yet in step with no period of the data.
_GOLDEN_RATIO = (1 + math.sqrt(5)) / 2


@dataclass(frozen=True)
class Unanswered:
    prepared: Prepared
    key: bytes
    row_id: str
    sample: int


@dataclass
class Backlog:
    """A job's output rows, by what a run would do with them. Where only some parts were read, they are scaled up."""

    rows: int
    parts: int
    #: The rows that the destination has a result for, or that need no request.
    done: float = 0
    cached: float = 0
    duplicates: float = 0
    to_ask: float = 0
    #: The share of the pending rows that was read.
    share_read: float = 1
    sample: list[Unanswered] = field(default_factory=list)


def survey_backlog(context: JobContext, plan: Plan, reuse: Reuse, sample_rows: int, most_read: int) -> Backlog:
    """Read up to about ``most_read`` rows, in parts that are evenly spread, and sample those that must be asked."""
    share = Share(context, plan, 0, 1)
    backlog, pending = Backlog(plan.rows, len(share.pending)), share.rows - share.finished.rows
    step = max(1, min(len(share.pending), math.ceil(pending / most_read)))
    parts = share.pending[step // 2 :: step]
    rows, draw = _unanswered(context, share, reuse, parts, backlog), itertools.count()
    backlog.sample = heapq.nsmallest(sample_rows, rows, key=lambda _: next(draw) * _GOLDEN_RATIO % 1)
    if parts:
        backlog.share_read = sum(part.stop - part.start for part in parts) * reuse.samples / pending
    for name in ("done", "cached", "duplicates", "to_ask"):
        setattr(backlog, name, getattr(backlog, name) / backlog.share_read)
    backlog.done += share.finished.rows
    return backlog


def _unanswered(
    context: JobContext, share: Share, reuse: Reuse, parts: list[Part], backlog: Backlog
) -> Iterator[Unanswered]:
    """Yield the rows that must be asked, and count all rows into ``backlog``."""
    plan, mode, seen = share.plan, share.mode, set[bytes]()
    replaced = ReplacedAnswers(context, plan)
    for part, rendered in zip(parts, read_parts(context.source, plan, mode, parts), strict=True):
        earlier = share.earlier(part.name, Provenance(part.stamp, rendered.digest, plan.engine_stamp)).answers
        rows = (
            Unanswered(row, reuse.key(row.requests, sample), row_id(part.shard.name, part.start + offset), sample)
            for number, row in enumerate(rendered.rows)
            if isinstance(row, Prepared) and number not in earlier
            for offset, sample in [divmod(number, reuse.samples)]
        )
        backlog.done += len(rendered.rows)
        while some := list(itertools.islice(rows, 1000)):
            backlog.done -= len(some)
            wanted = [(row.prepared.requests[0], row.key, row.row_id) for row in some if row.prepared.requests]
            for row, reply in itertools.zip_longest(some, reuse.find(wanted) if mode.asks_first else ()):
                shared = any(request.deterministic for request in row.prepared.requests[:1])
                if (reply := replaced.take(row.key, shared=shared) or reply) and mode.result_of(reply):
                    backlog.cached += 1
                elif shared and row.key in seen:
                    backlog.duplicates += 1
                else:
                    seen.add(row.key)
                    backlog.to_ask += 1
                    yield row
