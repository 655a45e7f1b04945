"""The benchmarks on the simulated engine. Each yields its figures as (measure, driver, value)."""

import contextlib
import json
import math
import random
import statistics
import subprocess
import sys
from collections import defaultdict

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import finish_shares, plan_shares
from airflow_llm_provider.threads import Stop, run_until_stopped
from benchmarks.harness import COMMITS, FLOOR, HERE, OURS, PEERS, drive, job_for, simulated, stats

WORDS = [f"w{number:x}" for number in range(4096)]


def write(folder, *shards):
    folder.mkdir()
    if len(shards) == 1:
        shards = [shards[0][start : start + 512] for start in range(0, len(shards[0]), 512)]
    for number, prompts in enumerate(shards):
        pq.write_table(pa.table({"prompt": prompts}), folder / f"{number:04}.parquet")
    return folder


def long_tailed(rows, mean=200):
    chance = random.Random(rows)
    lengths = (min(1024, max(1, round(chance.lognormvariate(math.log(mean) - 0.32, 0.8)))) for _ in range(rows))
    return [f"{' '.join(chance.choices(WORDS, k=50))} [{tokens}]" for tokens in lengths]


def busy(folder):
    for slots, drivers in ((64, [FLOOR]), (512, PEERS), (2048, [FLOOR])):
        source = write(folder / f"busy-{slots}", long_tailed(16 * slots))
        for driver in (OURS, *COMMITS, *drivers):
            found = drive(driver, source, 16 * slots, slots=slots, token_seconds=0.01)
            yield f"ideal time / time taken, {slots} slots", driver, found["ideal"] / found["busy"]


def cache(folder):
    chance = random.Random(0)
    documents = [" ".join(chance.choices(WORDS, k=800)) for _ in range(200)]
    prompts = [f"{document} question {number} [20]" for document in documents for number in range(20)]
    source = write(folder / "cache", chance.sample(prompts, len(prompts)))
    for driver in (OURS, *PEERS):
        found = drive(driver, source, 4000, slots=256, token_seconds=0.01, prefill_seconds=2e-5, cache_tokens=32 * 800)
        yield "cache hits", driver, found["hits"]
        yield "seconds for the documents", driver, found["wall"]


def cpu(folder):
    """The difference between a small and a large run, which leaves the start-up out. The two fastest take turns."""
    sources = {rows: write(folder / f"cpu-{rows}", long_tailed(rows)) for rows in (200, 4000, 41_000)}
    turns = defaultdict(list)
    for driver in (OURS, *COMMITS, *PEERS, *(OURS, *COMMITS, FLOOR) * 2):
        rows = 41_000 if driver in (OURS, FLOOR, *COMMITS) else 4000
        small, large = (drive(driver, sources[count], count, slots=64)["cpu"] for count in (200, rows))
        turns[driver].append(1000 * (large - small) / (rows - 200))
    for driver, figures in turns.items():
        yield "ms of CPU for one more row", driver, statistics.median(figures)


def memory(folder):
    for rows in (200_000, 2_000_000):
        source = folder / f"memory-{rows}"
        source.mkdir()
        for shard in range(rows // 50_000):
            prompts = [f"{shard}-{number} " + "word " * 400 + "[50]" for number in range(50_000)]
            pq.write_table(pa.table({"prompt": prompts}), source / f"{shard:04}.parquet")
        del prompts
        yield f"peak MiB, {rows:,} rows", OURS, drive(OURS, source, rows, slots=256)["mib"]


def workers(folder):
    """From the first request on any engine to the last answer on any."""
    prompts, seconds = long_tailed(32_000, mean=50), {}
    source = write(folder / "workers", prompts[:16_000], *(prompts[n : n + 2000] for n in range(16_000, 32_000, 2000)))
    for count in (1, 4):
        with contextlib.ExitStack() as stack:
            urls = [stack.enter_context(simulated(slots=64, token_seconds=0.002)) for _ in range(count)]
            jobs = [job_for(url, source, folder / f"workers-{count}") for url in urls]
            plan_ids, indexes = run_until_stopped(plan_shares(parse_jobs(jobs[0]), {}, count), Stop())
            shares = [{"plan_ids": plan_ids, "index": index, "workers": count} for index in indexes]
            script = [sys.executable, HERE / "drivers/one_worker.py"]
            tasks = [subprocess.Popen([*script, *map(json.dumps, pair)]) for pair in zip(jobs, shares, strict=True)]
            assert not any([task.wait() for task in tasks])  # noqa: C419
            assert run_until_stopped(finish_shares(parse_jobs(jobs[0]), {}, plan_ids, []), Stop())[0]["rows"] == 32_000
            found = list(map(stats, urls))
        seconds[count] = max(one["last"] for one in found) - min(one["first"] for one in found)
    yield "four workers' rate / one worker's", OURS, seconds[1] / seconds[4]
