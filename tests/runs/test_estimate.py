"""What a job will cost. How near the time comes on a busy engine is measured by benchmarks/estimate.py."""

import asyncio
import contextlib
import heapq
import logging
import random
import re
from dataclasses import dataclass, replace

import pytest

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.errors import Paused, ProviderError
from airflow_llm_provider.estimate import estimate
from airflow_llm_provider.estimate.backlog import Backlog
from airflow_llm_provider.estimate.figures import JobEstimate, describe
from airflow_llm_provider.estimate.pace import Timed, seconds_per_row
from airflow_llm_provider.estimate.sample import Cost
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.runtimes import Replica, Runtime
from airflow_llm_provider.threads import Stop, run_until_stopped
from tests.support.jobs import MODEL


@dataclass(kw_only=True)
class Queued(Runtime):
    """A cluster that grants one replica its 3,600 accelerators after a wait, and the other never."""

    kind = "queued"

    url: str

    @contextlib.asynccontextmanager
    async def replicas(self, deployment):
        yield [QueuedReplica(deployment, self.url, wait) for wait in (1, 600)]


class QueuedReplica(Replica):
    waits_for_a_place = True

    def __init__(self, deployment, url, wait):
        super().__init__("a replica", deployment.engine)
        self.endpoint, self.wait = deployment.endpoint(url), wait

    async def start(self):
        await asyncio.sleep(self.wait)
        self.count_devices(3600)
        return self.endpoint


def estimated(arguments, rows):
    return run_until_stopped(estimate(parse_jobs(arguments), {}, rows, None), Stop())


def tokens_in(said):
    likely, low, high = re.search(r"Tokens: ([\d,]+) \(([\d,]+) to ([\d,]+)\)", said).groups()
    return [int(number.replace(",", "")) for number in (low, likely, high)]


def on_slots(slots, rows):
    """Rows of 1 s on average, which all wait for a place from the beginning."""
    draw, free, timed = random.Random(3), [0.0] * slots, []
    for seconds in (draw.expovariate(1) for _ in range(rows)):
        timed.append(Timed(free[0], free[0] + seconds, seconds))
        heapq.heapreplace(free, free[0] + seconds)
    return timed


def test_the_pace_is_that_of_the_full_engine_and_not_of_the_samples_tail():
    assert seconds_per_row(on_slots(256, 2000)) == (pytest.approx(1 / 256, rel=0.05), True)
    assert not seconds_per_row(on_slots(256, 500))[1]


def test_it_says_how_many_workers_meet_a_time():
    figures = {"prompt_tokens": 30, "completion_tokens": 10, "seconds": 0.36, "startup_seconds": 600, "failed": 0}
    cost = Cost(
        **figures, accelerators=2, startup_accelerator_seconds=1200, filled_engine=True, tokens=[(30, 10)] * 100
    )

    def said(within, cost=cost, own_engine=True):
        whole = JobEstimate("out", Backlog(100_000, 100, to_ask=100_000), cost)
        return describe([whole], within=within, budget=3_000_000, own_engine=own_engine)

    assert said(7200).splitlines()[3:] == [
        "  Tokens: 4,000,000 (4,000,000 to 4,000,000)",
        "  Time on one worker: 10 h 10 min (9 h 10 min to 11 h 10 min), with 10 min of start-up",
        "  Accelerator-hours: 20.33 (18.33 to 22.33)",
        "It will pause at its token_budget of 3,000,000.",
        "To finish within 2 h 0 min, use a group with workers=7.",
    ]
    assert tokens_in(said(7200, replace(cost, tokens=[(30, 9), (30, 11)])))[2] == pytest.approx(5_270_600, rel=0.01)
    assert "One worker would finish" in said(12 * 3600)
    assert "No number of workers" in said(700)
    assert "only share the same server" in said(7200, own_engine=False)
    assert "too small to fill the engine" in said(7200, replace(cost, filled_engine=False))


def test_a_spread_sample_predicts_the_tokens_and_is_not_paid_for_again(bench, fake_server, remote_job):
    prompts = [f"row {number} " + "word " * (number // 10) for number in range(300)]
    bench.write(prompts + prompts[:50])
    arguments = remote_job(answer_cache=str(bench.folder / "cache"))
    said = estimated(arguments, 100)
    assert "Rows: 200 of 350 to ask, 100 with a stored answer, 50 duplicates" in said
    assert not bench.destination.exists()
    bench.run(**arguments)
    assert sorted(fake_server.prompts) == sorted(prompts)
    low, _, high = tokens_in(said)
    assert low < sum(len(prompt.split()) + 2 for prompt in fake_server.prompts[100:]) < high
    assert estimated(arguments, 100).endswith(
        "0 of 350 to ask, 350 done, skipped or without a prompt\nNothing is left to ask."
    )
    assert len(fake_server.prompts) == 300


def test_a_wait_for_a_place_and_a_replica_that_is_missing_leave_the_accelerator_hours_right(bench, remote_job, caplog):
    caplog.set_level(logging.INFO, "airflow_llm_provider")
    bench.write([f"row {number} SLOW=0.05" for number in range(4000)])
    engine = VLLM(model=MODEL, runtime=Queued(url=remote_job()["engine"]["runtime"]["url"]))
    said = estimated(bench.job(engine=engine, max_concurrency=1), 5)
    assert "only 1 of the 2 replicas ready" in said
    bench.run(engine=engine, max_concurrency=1, preview=5)
    for text in (said, caplog.text):  # Each second on 3,600 accelerators is an hour.
        minutes, hours = re.search(r"one worker: (\d+) min.*\n  Accelerator-hours: ([\d,]+)", text).groups()
        assert int(hours.replace(",", "")) == pytest.approx(60 * int(minutes), rel=0.2)


def test_it_says_when_the_job_would_not_finish(bench, remote_job):
    bench.write(["fine", "good", "a REJECT", "b REJECT"])
    said = estimated(remote_job(pause_at="2020-01-01T06:00"), 4)
    assert "2 rejected, such as a.parquet:" in said
    assert "the job would fail at its max_error_rate of 0.01" in said
    assert said.endswith("Its pause_at has passed, so it would pause at once.")
    with pytest.raises(ProviderError, match=r"Every row of the sample has failed.*\n  4 rejected"):
        estimated(remote_job(prompt="REJECT ${prompt}"), 4)


def test_a_steps_functions_calls_all_count_and_a_sample_keeps_to_the_budget(bench, remote_job):
    async def steps(row, llm):
        return (await llm(f"check {(await llm(row['prompt'])).text}")).text

    bench.write(50)
    said = estimated(remote_job(steps=steps), 10)
    assert (tokens_in(said), bench.destination.exists()) == ([500] * 3, False)
    assert "too small to fill the engine" in said
    with pytest.raises(Paused, match="The sample alone has reached token_budget"):
        estimated(remote_job(steps=steps, token_budget=20, max_concurrency=1), 10)


def test_a_preview_ends_with_an_estimate_that_costs_nothing(bench, fake_server, remote_job, caplog):
    caplog.set_level(logging.INFO, "airflow_llm_provider")
    bench.write([f"row {number:03} " + "abc " * (2 if number < 5 else 18) for number in range(500)])
    bench.run(**remote_job(preview=5))
    said = next(message for message in caplog.messages if message.startswith("Estimate"))
    assert tokens_in(said)[1] == pytest.approx(500 * (20 + 2), rel=0.1)
    assert len(fake_server.prompts) == 5

    (bench.source / "later.parquet").write_text("This is no Parquet.")
    assert bench.run(**remote_job(preview=5))["rows"] == 5
    assert "There is no estimate for the whole job" in caplog.text
