"""What a scheduled job saves: answers from earlier nights, one window for many jobs, and one order for many rows."""

import asyncio
import itertools
import math
import random
import shutil
import sys
import time

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.checkpoint.journal import JournalEntry, encode_answers, journal_files, write_journal
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.planning import open_jobs, plan_jobs, take_over
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.types import KEY_BYTES, Answer
from benchmarks.harness import (
    COMMITS,
    FLOOR,
    HERE,
    OURS,
    PEERS,
    drive,
    job_for,
    measure,
    our_command,
    peer_command,
    simulated,
    source_of,
    stats,
)
from benchmarks.simulated import WORDS, long_tailed, write

RIVALS = ("datatrove", "Daft", "Curator")


def snapshots(prompts, changed):
    """Three nights' tables: the second has new and changed rows, and the third differs only in an unused column."""
    kept, added = len(prompts) - 2, changed * 3 // 10
    second = [f"new {prompt}" if number < changed - added else prompt for number, prompt in enumerate(prompts[:kept])]
    second += [f"new row {number} {prompts[number]}" for number in range(added)]
    random.Random(0).shuffle(second)
    return [
        pa.table({"prompt": rows, "seen": [night] * len(rows)}) for night, rows in enumerate([prompts, second, second])
    ]


def snapshot(folder):
    for night, table in enumerate(snapshots(long_tailed(20_000, mean=5), 1002)):
        (folder / f"night-{night}").mkdir()
        pq.write_table(table, folder / f"night-{night}/rows.parquet")
    for driver in (OURS, *(peer for peer in RIVALS if peer in PEERS)):
        cache, counts = folder / f"cache-{driver}", []
        with simulated(slots=256) as url:
            for night in range(3):
                source, destination = folder / f"night-{night}", folder / f"{driver}-{night}"
                job = job_for(url, source, destination, answer_cache=str(cache))
                command = (
                    our_command(job, folder) if driver == OURS else peer_command(driver, url, source, destination, 256)
                )
                # Given last night's checkpoints, datatrove skips rows by their position, even those that changed.
                measure(command, {"CURATOR_CACHE_DIR": str(cache), "CHECKPOINTS": f"{cache}/{night}"}, limit=7200)
                counts.append(stats(url)["rows"])
        yield "requests for 1,002 changed rows of 20,298", driver, counts[1] - counts[0]
        yield "requests after an unused column changed", driver, counts[2] - counts[1]


def jobs(folder):
    """A peer runs one job after another, and isn't charged for the time between them."""
    prompts, engine = long_tailed(4000), {"slots": 512, "token_seconds": 0.01}
    sources = [write(folder / f"job-{number}", prompts[number::20]) for number in range(20)]
    with simulated(**engine) as url:
        entries = [{"source": str(source), "destination": f"{source}-out"} for source in sources]
        measure(our_command({"engine": job_for(url, "", "")["engine"], "jobs": entries}, folder))
        found = stats(url)
    assert found["rows"] == 4000
    yield "ideal time / time taken, 20 jobs", OURS, found["ideal"] / (found["last"] - found["first"])
    for peer in (peer for peer in RIVALS if peer in PEERS):
        busy = sum(drive(peer, source, 200, **engine)["busy"] for source in sources)
        yield "ideal time / time taken, 20 jobs", peer, found["ideal"] / busy


def order(folder):
    chance, source = random.Random(0), folder / "order"
    documents = [" ".join(chance.choices(WORDS, k=400)) for _ in range(10_000)]
    rows = chance.sample(list(itertools.product(documents, range(20))), 200_000)
    source.mkdir()
    for start in range(0, len(rows), 10_000):
        prompts = [f"{document} q{number} [20]" for document, number in rows[start : start + 10_000]]
        pq.write_table(pa.table({"prompt": prompts}), source / f"{start:06}.parquet")
    for driver in (OURS, *(peer for peer in (FLOOR, *RIVALS) if peer in PEERS)):
        found = drive(driver, source, 200_000, limit=3600, slots=256, token_seconds=0.005, cache_tokens=500 * 400)
        yield "cache hits, 200,000 questions", driver, found["hits"]


def short_rows(folder, rows):
    folder.mkdir()
    for start in range(0, rows, 100_000):
        prompts = [
            f"{number * 7919 % rows} is a row of about a hundred bytes {'.' * 50} [40]"
            for number in range(start, start + 100_000)
        ]
        pq.write_table(pa.table({"prompt": prompts}), folder / f"{start:08}.parquet")
    return folder


def begin(job):
    model, (planned,) = asyncio.run(plan_jobs(open_jobs(parse_jobs(job), {})))
    take_over(planned)
    return model, planned, planned.render(planned.plan.parts.values())


def answer_of(chance):
    return Answer(text=chance.randbytes(100).hex(), finish_reason="stop", prompt_tokens=20, completion_tokens=40)


def big_cache(folder):
    """The cache is filled directly, with the rows' answers spread evenly among nine million others."""
    chance, source = random.Random(0), short_rows(folder / "rows", 1_000_000)
    with simulated(slots=256) as url:
        job = job_for(url, source, folder / "out", answer_cache=str(folder / "cache"))
        model, planned, parts = begin(job)
        cache = Caches(model, writable=True).open(planned.job)
        reuse = planned.reuse(cache)
        keys = [reuse.key(row.requests, 0) for part in parts for row in part.rows]
        held = chance.sample(keys, 950_000)
        for start in range(0, len(held), 19_000):
            for key in [*held[start : start + 19_000], *(chance.randbytes(KEY_BYTES) for _ in range(181_000))]:
                cache.add(key, answer_of(chance))
            cache.save()
        started = time.process_time()
        cache = Caches(model, writable=True).open(planned.job)
        assert sum(len(cache.find(keys[start : start + 8000])) for start in range(0, len(keys), 8000)) == 950_000
        yield "CPU seconds to look 1,000,000 rows up", OURS, time.process_time() - started
        del cache, reuse
        found = measure(our_command(job, folder), limit=7200)
        assert stats(url)["rows"] == 50_000
    yield "CPU seconds for that whole run", OURS, found["cpu"]
    yield "peak MiB of that run", OURS, found["mib"]


def resume(folder):
    """The journal is written directly. It holds nine rows in ten, and no part is complete: the worst case."""
    chance, source = random.Random(0), short_rows(folder / "rows", 2_000_000)
    with simulated(slots=256) as url:
        job = job_for(url, source, folder / "out")
        _, planned, parts = begin(job)

        def entry(rendered):
            answers = {number: answer_of(chance) for number in range(len(rendered.rows)) if number % 10}
            return rendered.part.name, JournalEntry(planned.provenance(rendered), msgspec.Raw(encode_answers(answers)))

        write_journal(planned.destination, journal_files(map(entry, parts)))
        found = measure(our_command(job, folder), limit=7200)
        assert math.isclose(stats(url)["rows"], 200_000, rel_tol=0.01)
    yield "peak MiB, resuming 2,000,000 rows at 90%", OURS, found["mib"]


def rerun(folder):
    """A finished destination is run again, after one untimed rerun. The earliest commit has made it."""
    source, template = short_rows(folder / "rows", 1_000_000), "Summarise: ${prompt}"
    with simulated(slots=256) as url:
        job = job_for(url, source, folder / "out", prompt=template)
        measure(our_command(job, folder), source_of([OURS, *COMMITS][-1]))
    for driver in (OURS, *COMMITS):
        job["destination"] = str(shutil.copytree(folder / "out", folder / f"out-{driver}"))
        for kind, prompt in (("a template", template), ("a function", "function")):
            command = [sys.executable, HERE / "drivers/one_job.py", our_command(job | {"prompt": prompt}, folder)[-1]]
            seconds = [measure(command, source_of(driver))["cpu"] for _ in range(4 if prompt == template else 2)]
            yield f"CPU seconds to rerun 1,000,000 rows, {kind}", driver, min(seconds[1:])
