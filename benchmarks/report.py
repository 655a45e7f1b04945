"""Measures the time and memory that the report of an unfinished job takes, when all its answers are in the journal.

Usage: python benchmarks/report.py [ROWS]
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.journal import JournalEntry, encode_answers, journal_files, write_journal
from airflow_llm_provider.checkpoint.plan import Provenance
from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.planning import check_jobs, take_over
from airflow_llm_provider.reporting.report import RunReport
from airflow_llm_provider.types import Answer, RowError


def answer(row):
    if row % 1000 == 0:
        return Answer(error=RowError("rejected", "The request was refused."))
    return Answer("word " * 100, "stop" if row % 20 else "length", 50, 1 + row % 1000)


def journalled_job(folder, rows):
    with pq.ParquetWriter(folder / "in.parquet", pa.schema({"prompt": pa.string()})) as writer:
        for start in range(0, rows, 50_000):
            writer.write_table(pa.table({"prompt": [f"row {row}" for row in range(start, min(rows, start + 50_000))]}))
    engine = {"kind": "openai", "model": "never-asked", "runtime": {"kind": "remote", "url": "http://127.0.0.1:9"}}
    (job,) = parse_jobs({"engine": engine, "source": folder / "in.parquet", "destination": folder / "out"})
    (planned,) = check_jobs([job], {})
    take_over(planned)

    def entry(part):
        answers = {number: answer(row) for number, row in enumerate(range(part.start, part.stop))}
        return part.name, JournalEntry(Provenance(part.stamp, "", ""), msgspec.Raw(encode_answers(answers)))

    write_journal(planned.destination, journal_files(map(entry, planned.plan.parts.values())))
    return planned


def main(rows):
    with tempfile.TemporaryDirectory() as folder:
        planned = journalled_job(Path(folder), rows)
        began, processor = time.monotonic(), time.process_time()
        RunReport([planned]).write_job(planned, EngineError("The engine died."))
        seconds, processor = time.monotonic() - began, time.process_time() - processor
        page = Path(folder, "out/_report.html").read_text()
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
    print(page.partition("</strong> ")[2].partition("<")[0])
    print(
        f"{seconds:.1f} s, {processor:.1f} s of CPU, a page of {len(page) >> 10} KiB, and a peak of {peak} MiB in all."
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 2_000_000)
