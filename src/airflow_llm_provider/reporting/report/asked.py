"""Reads the source again for the few rows that a report shows, to say what they asked."""

import logging
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import wait
from itertools import groupby

import pyarrow as pa

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.reporting.preview import prompt_texts, shortened
from airflow_llm_provider.reporting.report.survey import LONGEST_TEXT, MOST_COLUMNS, ShownRow, input_texts
from airflow_llm_provider.sources.files import is_text
from airflow_llm_provider.threads import in_thread

log = logging.getLogger(__name__)

_SECONDS = 10


def add_prompts(planned: PlannedJob, rows: Sequence[ShownRow]) -> None:
    """Give each row its prompt or, if it has none, its columns, for as many rows as can be read in a few seconds.

    With ``keep_columns`` a row gets only those, so that a report holds no input that its results leave out.
    """
    # The store or the prompt function may hang, and the job is not to wait for that.
    if rows and wait([adding := in_thread(_add_prompts, planned, rows)], 2 * _SECONDS).done:
        adding.result()


def _add_prompts(planned: PlannedJob, rows: Sequence[ShownRow]) -> None:
    job, mode, until = planned.job, planned.new_mode(), time.monotonic() + _SECONDS
    kept = planned.columns.carried.names[:MOST_COLUMNS]
    try:
        for row, table in _read(planned, rows, until):
            prepared = mode.prepare(mode.rows(table)[0])[0] if job.keep_columns is None else None
            if isinstance(prepared, Prepared) and prepared.requests:
                texts = prompt_texts(prepared.requests[0].prompt)
                row.asked = [(label, shortened(text, LONGEST_TEXT)) for label, text in texts]
            else:
                row.asked = input_texts(table.select(kept), 0)
    except ProviderError as error:
        log.info("The report lacks some prompts, since the source can't be read again: %s", error)


def _read(planned: PlannedJob, rows: Sequence[ShownRow], until: float) -> Iterator[tuple[ShownRow, pa.Table]]:
    # A text file can only be read from its start. That is done once, and batch by batch, to keep to the time.
    for _, some in groupby(rows, lambda row: row.part.shard.number if is_text(row.part.shard.url) else row.part.name):
        waiting = list(some)[::-1]
        shard = waiting[0].part.shard
        position = 0 if is_text(shard.url) else waiting[-1].row
        for batch in planned.source.read(
            shard.source_shard(), planned.plan.schema, start=position, stop=waiting[0].row + 1
        ):
            while waiting and waiting[-1].row < position + len(batch) and time.monotonic() < until:
                row = waiting.pop()
                yield row, pa.Table.from_batches([batch.slice(row.row - position, 1)], planned.plan.schema)
            if time.monotonic() >= until:
                return
            position += len(batch)
