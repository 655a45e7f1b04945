"""Works out how fast a full engine is from a sample, whose beginning and end leave it half empty."""

from collections.abc import Sequence
from dataclasses import dataclass

# If the requests in flight grow by more than this, the engine's size had not been found when the sample ran out.
_STILL_GROWING = 1.5
_FEWEST_ROWS = 30


@dataclass(frozen=True, slots=True)
class Timed:
    """When a row was first sent and when it was answered, and how much work it was in any unit."""

    sent: float
    answered: float
    work: float


def seconds_per_row(rows: Sequence[Timed]) -> tuple[float, bool]:
    """Return the time that one more row adds to a job, and whether the sample filled the engine.

    The time is measured from when a third of the rows had been sent until the last one was. A row that was in flight
    at either end counts by the share of its time that lies between them.
    """
    sent = sorted(row.sent for row in rows)
    overall = (max(row.answered for row in rows) - sent[0]) / len(rows)
    start, end = sent[len(sent) // 3], sent[-1]
    at_start, at_end = (sum(row.sent <= moment < row.answered for row in rows) for moment in (start, end))
    if len(rows) < max(_FEWEST_ROWS, 3 * at_end) or at_end > _STILL_GROWING * at_start + 1:
        return overall, False
    done = sum(
        row.work * max(0, min(row.answered, end) - max(row.sent, start)) / max(1e-9, row.answered - row.sent)
        for row in rows
    )
    return ((end - start) / done * sum(row.work for row in rows) / len(rows), True) if done else (overall, False)
