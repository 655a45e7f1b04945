"""Kills a batch job with SIGKILL before or after a call to the service or a write to the store, and runs it again.

A seed picks the moments. `CHAOS_FAULTS=1000` takes every one.
"""

import json
import os
import random
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from aiohttp import web

from tests.batches.test_batch_jobs import assert_paid_once, paid_tokens
from tests.support.fake_batches import FakeBatches
from tests.support.jobs import Bench, wait_for

SEED, FAULTS = int(os.environ.get("CHAOS_SEED", 0)), int(os.environ.get("CHAOS_FAULTS", 8))
# Each write and deletion tells the service of itself, so that one counter sees every moment.
TELLING = """
import os, runpy, urllib.request

def telling(call):
    def told(*paths, **options):
        folder, found, _ = str(paths[-1]).partition("/out/")
        tell = lambda: found and urllib.request.urlopen(open(folder + "/url").read() + "/store").close()
        tell()
        call(*paths, **options)
        tell()
    return told

os.replace, os.unlink = telling(os.replace), telling(os.unlink)
runpy.run_module("tests.support.zygote")
"""


@pytest.fixture(scope="module")
def zygote():
    env = {**os.environ, "AIRFLOW_LLM_BATCH_SETTLE_SECONDS": "0.05"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "cwd": Path(__file__).parents[2]}
    with subprocess.Popen([sys.executable, "-c", TELLING], env=env, **pipes) as process:
        yield process


def killed_and_retried(zygote, folder, kind, moment):
    """Return the number of moments that the first try has lived through."""
    bench, pids, moments = Bench(folder), [], []
    prompts = bench.write(3) + bench.write(3, "b.parquet")

    def meddle(when, request):
        moments.append(request.path)
        if len(moments) == moment and len(wait_for(lambda: pids)) == 1:
            os.kill(pids[0], signal.SIGKILL)
            return web.Response(status=503)
        return web.Response() if request.path == "/store" else None

    def attempt():
        job = bench.job(engine=service.engine(kind), sampling={"temperature": 1})
        print(json.dumps({"job": job, "login": {"conn_id": "none"}}), file=zygote.stdin, flush=True)
        pids.append(int(zygote.stdout.readline()))
        return int(zygote.stdout.readline())

    with FakeBatches().running() as service:
        (folder / "url").write_text(service.url)
        # The first batch expires with two rows left, so the job has answers in its journal between two rounds.
        service.meddle, service.gets_to = meddle, lambda batch: 4
        status, lived = attempt(), len(moments)
        assert status == (-signal.SIGKILL if moment and lived >= moment else 0)
        assert not status or attempt() == 0
        assert_paid_once(bench, service, prompts)
        assert paid_tokens(bench) == 6 * 7
    return lived


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_no_row_is_billed_twice_wherever_the_task_is_killed(zygote, tmp_path, kind):
    moments = killed_and_retried(zygote, tmp_path / "whole", kind, None)
    assert moments > 60
    for moment in random.Random(SEED).sample(range(1, moments + 1), min(FAULTS, moments)):
        print(f"Killing at moment {moment} of {moments}.")
        killed_and_retried(zygote, tmp_path / str(moment), kind, moment)
