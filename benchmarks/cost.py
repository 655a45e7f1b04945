"""python -m benchmarks.cost [--dags 20] [--nights 365] [--parts 32]: how long `airflow-llm cost` takes over a year.

The destinations are made up: each has empty files for its parts, a manifest, and the records of one or two tries. It
fails if the command takes a minute or more, or if its total isn't the sum of what was made up.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import msgspec

from airflow_llm_provider.checkpoint.tries import RunStats, Try
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.types import Bill


def write_night(folder, dag, began, parts, chance):
    """Write one destination, and return what it has cost."""
    cost, run_id = 0, f"{began:%Y%m%dT%H%M%SZ}-{chance.randbytes(4).hex()}"
    (folder / "_runs" / run_id).mkdir(parents=True)
    for name in ("_SUCCESS", "_plan.json", "_report.html", *(f"part-00000000-{n:06}.parquet" for n in range(parts))):
        (folder / name).touch()
    (folder / "_manifest.json").write_text(json.dumps({"format_version": 1, "reused": 0}))
    for state in ["running"] * (chance.random() < 0.1) + ["finished"]:
        bill = Bill(chance.randrange(10**8), 0, chance.randrange(10**7))
        stats = RunStats(paid_tokens=bill.tokens, bill=bill, timeline=[(n, 10 * n, 900 * n) for n in range(120)])
        share = {"worker": 0, "workers": 1, "rows": 1, "done_rows": 1, "started_at": began, "saved_at": began}
        task = {"dag_id": dag, "task_id": "answer", "model": "a-model", "price": Price(input=1, output=4)}
        record = Try(run_id=run_id, plan_id="0" * 32, state=state, stats=stats, **share, **task)
        (folder / record.name).write_bytes(msgspec.json.encode(record))
        cost += (bill.prompt_tokens + 4 * bill.completion_tokens) / 1e6
    return cost


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"dags": 20, "nights": 365, "parts": 32}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    size, chance = parser.parse_args(), random.Random(0)
    nights = [datetime(2026, 1, 1, tzinfo=UTC) + timedelta(number) for number in range(size.nights)]
    with tempfile.TemporaryDirectory() as lake:
        expected = sum(
            write_night(Path(lake, f"dag_{dag}", f"{night:%Y-%m-%d}"), f"dag_{dag}", night, size.parts, chance)
            for dag in range(size.dags)
            for night in nights
        )
        began = time.monotonic()
        printed = subprocess.check_output([sys.executable, "-m", "airflow_llm_provider.cli", "cost", lake, "--json"])
        seconds, figures = time.monotonic() - began, json.loads(printed)
    print(f"{figures['tries']:,} tries in {size.dags * size.nights:,} destinations took {seconds:.1f} s.")
    if abs(figures["total"]["cost"] - expected) > 0.01 or seconds >= 60:
        sys.exit(f"That is too slow, or the total of {figures['total']['cost']} isn't {expected}.")


if __name__ == "__main__":
    main()
