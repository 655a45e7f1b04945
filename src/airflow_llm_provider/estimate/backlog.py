"""Finds how much a job has left to ask, and draws a sample of it from all over the source. This writes nothing."""

import heapq
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from airflow_llm_provider.checkpoint.cache import AnswerCache
from airflow_llm_provider.checkpoint.plan import Part
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.planning.foresight import foresee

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


def survey_backlog(planned: PlannedJob, cache: AnswerCache | None, sample_rows: int, most_read: int) -> Backlog:
    """Read up to about ``most_read`` rows, in parts that are evenly spread, and sample those that must be asked."""
    plan, (pending,) = planned.plan, planned.rows_left(1)
    backlog = Backlog(plan.rows, len(planned.pending))
    step = max(1, min(len(planned.pending), math.ceil(pending / most_read)))
    parts = planned.pending[step // 2 :: step]
    rows, draw = _unanswered(planned, cache, parts, backlog), itertools.count()
    backlog.sample = heapq.nsmallest(sample_rows, rows, key=lambda _: next(draw) * _GOLDEN_RATIO % 1)
    if parts:
        backlog.share_read = sum(part.stop - part.start for part in parts) * plan.samples / pending
    for name in ("done", "cached", "duplicates", "to_ask"):
        setattr(backlog, name, getattr(backlog, name) / backlog.share_read)
    backlog.done += plan.rows - pending
    return backlog


def _unanswered(
    planned: PlannedJob, cache: AnswerCache | None, parts: Sequence[Part], backlog: Backlog
) -> Iterator[Unanswered]:
    """Yield the rows that must be asked, and count all rows into ``backlog``."""
    plan, seen = planned.plan, set[bytes]()
    for part, classified in foresee(planned, parts, cache):
        backlog.cached += classified.reused
        backlog.done += len(classified.results) - classified.reused
        for number, row, key in classified.unanswered:
            if row.requests and row.requests[0].deterministic and key in seen:
                backlog.duplicates += 1
            else:
                seen.add(key)
                backlog.to_ask += 1
                yield Unanswered(row, key, plan.row_id(part, number), number % plan.samples)
