"""The peak memory for each thing that can make a row large, at a usual size and at ten times that."""

import functools
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import OURS, drive


def peak_in(folder, name, columns, requests, **job):
    (source := folder / name).mkdir()
    pq.write_table(pa.table(columns), source / "rows.parquet", row_group_size=1000)
    return f"peak MiB, {name}", OURS, drive(OURS, source, requests, limit=3600, slots=256, job=job)["mib"]


def prompts(rows, tokens=5):
    return [f"row {number} [{tokens}]" for number in range(rows)]


def large_answers(folder):
    peak, sampling = functools.partial(peak_in, folder), {"max_tokens": 256, "top_logprobs": 20}
    carried = {"prompt": prompts(1), "carried": [random.Random(0).randbytes(2 << 20)]}
    for samples in (102, 1024):
        yield peak(f"2 MB carried, {samples} samples", carried, samples, samples=samples, sampling={"temperature": 1})
    rows = {"prompt": prompts(1500, 256)}
    yield peak("logprobs for the job", rows, 1500, sampling=sampling)
    yield peak("logprobs for each row", rows | {"own": [json.dumps(sampling)] * 1500}, 1500, sampling_column="own")


def large_rows(folder):
    chance, peak = random.Random(0), functools.partial(peak_in, folder)
    for size in (10, 100):
        few_shot = chance.randbytes(500 * size).hex() + " ${prompt}"
        yield peak(f"a few-shot text of {size} KB", {"prompt": prompts(15_000)}, 15_000, prompt=few_shot)
    for size in (5, 50):
        own = [json.dumps({"extra_body": {"own": chance.randbytes(500 * size).hex()}}) for _ in range(8000)]
        yield peak(f"own settings of {size} KB", {"prompt": prompts(8000), "own": own}, 8000, sampling_column="own")
    for samples in (16, 160):
        columns = {"prompt": prompts(40), "carried": [chance.randbytes(1 << 20) for _ in range(40)]}
        yield peak(
            f"1 MB carried, {samples} samples", columns, 40 * samples, samples=samples, sampling={"temperature": 1}
        )
    for size in (10, 100):
        yield peak(
            f"replies of {size} KB", {"prompt": prompts(8000, 200 * size)}, 8000, sampling={"max_tokens": 200 * size}
        )
    for rows in (50_000, 500_000):
        alike = [f"{number % 977} {'a review that compresses well ' * 68}{number} [50]" for number in range(rows)]
        yield peak(f"{rows:,} rows that compress", {"prompt": alike}, rows)
