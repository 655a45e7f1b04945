"""Divides a shard into parts that are neither too many for readers nor too large for the memory."""

from collections.abc import Iterator, Sequence

from airflow_llm_provider.checkpoint.plan import PlannedShard
from airflow_llm_provider.planning import sizes
from airflow_llm_provider.sources.base import Span

#: A range of rows is cut where it would grow past this, which is twice the size that a part is meant to have.
_LARGEST_PART = 16 << 20


def divide(
    spans: Sequence[Span], old: PlannedShard | None, rows_wanted: int, answer_bytes: int, samples: int
) -> tuple[int, tuple[int, ...]]:
    """Return the number of rows in a part, which suits the mean row, and the further cuts that large rows need."""
    rows = sum(span.rows for span in spans)
    mean = sum(span.size for span in spans) // max(1, rows)
    fitting = max(1, sizes.rows_fitting(mean, answer_bytes) // samples)
    # The ranges stay as they were, so that their results can be kept, unless the rows have outgrown them.
    if old and old.part_rows <= 4 * fitting:
        if rows == old.rows:
            return old.part_rows, old.cuts
        added = (cut for cut in _cuts(spans, old.part_rows, samples) if cut >= old.rows)
        return old.part_rows, (*old.cuts, *added)
    part_rows = max(1, min(fitting, rows_wanted // samples))
    return part_rows, tuple(_cuts(spans, part_rows, samples))


def _cuts(spans: Sequence[Span], part_rows: int, samples: int) -> Iterator[int]:
    row, held = 0, 0.0
    for span in spans:
        each, end = max(1.0, span.size * samples / span.rows), row + span.rows
        while row < end:
            if row % part_rows == 0:
                held = 0
            elif held + each > _LARGEST_PART:
                yield row
                held = 0
            step = min(end - row, part_rows - row % part_rows, max(1, int((_LARGEST_PART - held) / each)))
            row, held = row + step, held + step * each
