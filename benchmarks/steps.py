"""Rows of three dependent calls, beside datatrove's rollouts and a bare loop."""

from benchmarks.harness import FLOOR, HERE, OURS, PEERS, drive
from benchmarks.nightly import short_rows
from benchmarks.simulated import long_tailed, write

STEPS = {"job": {"steps": "three_steps:steps"}, "env": {"PYTHONPATH": str(HERE / "drivers"), "CALLS": "3"}}


def steps(folder):
    """Capacity is the share of the slots' time that is used, leaving out the end, where no driver has rows to send."""
    drivers = [OURS, *(peer for peer in (FLOOR, "datatrove") if peer in PEERS)]
    source = write(folder / "steps", long_tailed(4096, mean=100))
    for driver in drivers:
        found = drive(driver, source, 3 * 4096, slots=512, token_seconds=0.01, **STEPS)
        yield "share of capacity, three calls a row", driver, found["used"]
    sources = {rows: write(folder / f"steps-{rows}", long_tailed(rows)) for rows in (200, 2200, 12_200)}
    for driver in drivers:
        rows = 2200 if driver == "datatrove" else 12_200
        small, large = (drive(driver, sources[count], 3 * count, slots=64, **STEPS)["cpu"] for count in (200, rows))
        yield "ms of CPU for one more call", driver, 1000 * (large - small) / (3 * (rows - 200))


def steps_memory(folder):
    for rows in (100_000, 1_000_000):
        found = drive(OURS, short_rows(folder / f"rows-{rows}", rows), 3 * rows, limit=7200, slots=512, **STEPS)
        yield f"peak MiB with steps, {rows:,} rows", OURS, found["mib"]


def steps_on_documents(folder):
    """Each row asks 50 questions at once about its document of 100 KB."""
    job = {"steps": "many_questions:steps"}
    for rows in (30, 300):
        source = write(folder / f"documents-{rows}", [f"{number} {'word ' * 20_000}" for number in range(rows)])
        found = drive(OURS, source, 50 * rows, job, STEPS["env"], slots=64, token_seconds=0.01)
        yield f"peak MiB with 50 questions on each of {rows} documents", OURS, found["mib"]
