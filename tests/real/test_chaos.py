"""Faults at random storage calls. CHAOS_SEED and CHAOS_FAULTS set another or a longer run."""

import contextlib
import dataclasses
import json
import os
import random
import signal
import subprocess
import sys
import threading
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.storage import Storage
from tests.support.fake_engine import answer_to
from tests.support.stores import fault_proxy, seaweedfs

SEED, FAULTS = int(os.environ.get("CHAOS_SEED", 1)), int(os.environ.get("CHAOS_FAULTS", 40))
REVISION = {"revision": "a" * 40}
KINDS = {"kill before": 3, "kill after": 3, "terminate": 1, "deny": 2, "throttle": 1, "lose reply": 1, "kill engine": 1}


class Chaos:
    """Stands in for the proxy's queue of faults, and strikes at one call."""

    def __init__(self, bench, kind=None, at=-1):
        self.bench, self.kind, self.at = bench, kind, at
        self.calls, self.struck, self.pid = 0, False, None
        self.started, self.lock = threading.Event(), threading.Lock()

    def popleft(self):
        self.started.wait()
        with self.lock, contextlib.suppress(ProcessLookupError):
            self.calls += 1
            if self.struck or not 0 <= self.at < self.calls:
                return None
            if self.kind == "kill engine":
                engines = self.bench.fake.survivors
                if not (engines and self.bench.fake.requests):  # One that dies while loading fails the try.
                    return None
                os.kill(engines[-1], signal.SIGKILL)
            elif self.kind in ("kill before", "kill after", "terminate"):
                os.kill(self.pid, signal.SIGTERM if self.kind == "terminate" else signal.SIGKILL)
            self.struck = True
            return {"kill before": "drop", "deny": 403, "throttle": 503, "lose reply": "lose"}.get(self.kind)
        return None


def answer_for(text, prompt, with_steps):
    rendered = prompt.replace("${prompt}", text)
    if not with_steps:
        return answer_to(rendered)
    first = answer_to(f"{rendered}\n{text}")
    return answer_to(f"{rendered}\n{text} then {first}")


def test_after_any_fault_a_rerun_gives_every_row_once_beside_its_own_answer(bench, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    chance, struck = random.Random(SEED), Counter()
    command = [sys.executable, "-m", "tests.support.zygote"]
    with (
        seaweedfs(bench.folder / "s3") as store,
        fault_proxy(store) as proxy,
        bench.fake.remote(delay=0.04, log_requests=False) as url,
        subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as zygote,
    ):
        storage, remote = (
            Storage(store.login),
            bench.fake.engine({**REVISION, "runtime": {"kind": "remote", "url": url}}),
        )
        (bench.fake.folder / "pids").unlink()  # From here on, only the engines that a run starts.

        def attempt(chaos, **arguments):
            proxy.faults = chaos
            bench.fake.forget()
            engine = bench.fake.engine(REVISION, delay=0.04) if chaos.kind == "kill engine" else remote
            job = bench.job(engine=engine, destination_conn_id="s3", max_concurrency=4, **arguments)
            print(
                json.dumps({"job": job, "login": dataclasses.asdict(proxy.store.login)}), file=zygote.stdin, flush=True
            )
            chaos.pid = int(zygote.stdout.readline())
            chaos.started.set()
            return int(zygote.stdout.readline())

        def results(destination):
            names = [entry.url for entry in storage.list(destination)]
            parts = [pq.read_table(pa.BufferReader(storage.read(name))) for name in names if name.endswith(".parquet")]
            rows = [(row["prompt"], row["llm_response"]) for part in parts for row in part.to_pylist()]
            return rows, f"{destination}/_SUCCESS" in names, [name for name in names if "_journal" in name]

        shards = {name: bench.write(6, name) for name in ("a.parquet", "b.parquet", "c.parquet")}
        prompt, calls, turn, expected = "${prompt}", {}, 0, []
        while struck.total() < FAULTS:
            turn += 1
            assert turn < 3 * FAULTS, f"Too few faults strike: {struck}"
            # A new destination, or one whose input or prompt has changed. Every third has a steps function instead.
            change = "destination" if turn == 1 else chance.choice(["destination", "destination", "input", "prompt"])
            before = [] if change == "destination" else expected
            if change == "destination":
                destination, with_steps = f"{store.url}/chaos-{turn}", chance.random() < 1 / 3
            elif change == "input":
                # Some rows stay, in other places, and some are duplicates of another shard's.
                rows = [*shards["b.parquet"], *shards["c.parquet"][:2], *(f"turn {turn} {n}" for n in range(4))]
                shards["b.parquet"] = bench.write(chance.sample(rows, chance.randint(1, 7)), "b.parquet")
            else:
                prompt = f"turn {turn}: ${{prompt}}"
            expected = [(text, answer_for(text, prompt, with_steps)) for rows in shards.values() for text in rows]
            arguments = {"destination": destination, "overwrite": change != "destination"}
            arguments |= {"steps": "tests.support.steps:twice", "system": prompt} if with_steps else {"prompt": prompt}
            if chance.random() < 0.5:
                arguments["answer_cache"] = f"{store.url}/cache-{turn // 20}"

            (kind,) = chance.choices(list(KINDS), list(KINDS.values()))
            chaos = Chaos(bench, kind, chance.randrange(calls.get(change, 20)))
            status = attempt(chaos, **arguments)
            context = f"seed {SEED}, turn {turn}: {kind} at call {chaos.at} after a new {change}"
            assert status in ((0,) if kind in ("throttle", "lose reply", "kill engine") else (0, 1, 143, -9)), context
            if status == 0:
                calls[change] = chaos.calls
            rows, success, _ = results(destination)
            assert not success or rows in (expected, before), context
            struck[kind] += chaos.struck

            assert attempt(Chaos(bench), **arguments) == 0, context
            assert results(destination) == (expected, True, []), context
        zygote.stdin.close()
    print(struck)
