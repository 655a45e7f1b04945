"""Limits of time and money, and the progress of a whole group. One fake server answers most of these."""

import json
import logging
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from zoneinfo import ZoneInfo

import pytest
from airflow.sdk import DAG, Asset

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.status import describe_status
from airflow_llm_provider.checkpoint.tries import read_tries
from airflow_llm_provider.errors import InvalidInput, InvalidJob, Paused
from airflow_llm_provider.hooks import EngineHook
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.job.limits import checked_time, pause_time
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.operators.base import AirflowFailException, AirflowSkipException
from airflow_llm_provider.run import finish_shares, plan_shares, run, work_share
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import RunInfo
from tests.support.jobs import wait_for

#: The fake counts a word as a token: three in each prompt, and two in each answer.
ROW = 5
PAST = "2020-01-01T00:00Z"


def wait(work):
    return run_until_stopped(work, Stop())


def paused(arguments, info=None):
    with pytest.raises(Paused) as caught:
        wait(run(parse_jobs(arguments), {}, info=info))
    return caught.value.summary


def destination(bench):
    return Destination(Storage(), str(bench.destination))


class Instance:
    dag_id, run_id, task_id, map_index, try_number = "night", "first", "answer", -1, 1

    def __init__(self):
        self.xcoms = {}

    def xcom_push(self, key, value):
        self.xcoms[key] = value


def context(started, clears=0):
    dag_run = SimpleNamespace(dag_id="night", run_id="first", start_date=started, clear_number=clears)
    return {"dag_run": dag_run, "dag": DAG("night"), "ti": Instance(), "outlet_events": {}}


@pytest.mark.parametrize(
    ("pause_at", "began", "expected"),
    [
        ("06:00", "2026-03-01T21:00Z", "2026-03-02T05:00Z"),
        ("6:00", "2026-03-01T04:59Z", "2026-03-01T05:00Z"),
        ("06:00", "2026-03-01T05:00Z", "2026-03-02T05:00Z"),
        ("06:00", "2026-03-28T21:00Z", "2026-03-29T04:00Z"),  # Summer time begins in that night.
        ("2026-03-02 06:00", "2026-03-05T21:00Z", "2026-03-02T05:00Z"),
        ("2026-03-02T06:00-05:00", "2026-03-01T21:00Z", "2026-03-02T11:00Z"),
    ],
)
def test_pause_at_is_read_in_the_dags_zone(pause_at, began, expected):
    moment = pause_time(checked_time(pause_at), datetime.fromisoformat(began), ZoneInfo("Europe/Berlin"))
    assert moment == datetime.fromisoformat(expected)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        *(({"pause_at": value}, "put it in quotes") for value in (1110, "25:00", "6", "2026-03-01", "dawn")),
        ({"token_budget": 0}, "token_budget should be greater"),
        ({"jobs": [{"token_budget": 5}]}, "All jobs share the task's token_budget"),
    ],
)
def test_a_limit_that_makes_no_sense_is_refused(bench, arguments, said):
    with pytest.raises(InvalidJob, match=said):
        parse_jobs(bench.job(**arguments))


def test_a_retry_renews_no_budget_and_a_clear_does(bench, fake_server, remote_job):
    prompts, started = bench.write(40), datetime.now(UTC)
    task = BatchInferenceOperator(task_id="answer", outlets=[Asset("answers")], **remote_job(token_budget=20 * ROW))
    for first in (context(started), context(started)):
        with pytest.raises(AirflowFailException, match=r"token_budget of 100, with \d+ of 40 rows.*clear the Dag run"):
            task.execute(first)
        summary = first["ti"].xcoms["return_value"]
        assert 20 <= len(fake_server.prompts) < 20 + 4
        assert (summary["paused"], summary["rows_left"]) == (True, 40 - len(fake_server.prompts))
        assert (bench.succeeded, first["outlet_events"]) == (False, {})
    # A remote server's probes are billed too, here for three tokens each. A retry asks for the model's name as well.
    assert [one.stats.paid_tokens for one in read_tries(destination(bench))] == [len(fake_server.prompts) * ROW + 3, 6]
    assert describe_status(destination(bench)).text.startswith("Paused")
    with pytest.raises(InvalidInput, match="hasn't finished"):
        bench.run(source=str(bench.destination), destination=str(bench.folder / "next"), if_empty="skip")

    task.outlets = []
    summary = task.execute(context(started, clears=1))
    assert (summary["paused"], summary["rows_left"], sorted(fake_server.prompts)) == (False, 0, sorted(prompts))
    bench.assert_answered(prompts)
    assert not (bench.destination / "_PAUSED").exists()


def test_clearing_a_dag_run_that_still_runs_renews_a_time_of_day(bench, remote_job):
    prompts, started = bench.write(3), datetime.now(UTC) - timedelta(hours=2)
    task = BatchInferenceOperator(
        task_id="answer", **remote_job(pause_at=f"{started + timedelta(hours=1):%H:%M}", on_pause="skip")
    )
    with pytest.raises(AirflowSkipException, match="paused at pause_at"):
        task.execute(context(started))
    task.execute(context(started, clears=1))
    bench.assert_answered(prompts)


def test_no_engine_starts_after_the_time_and_a_job_waits_for_a_paused_one(bench):
    bench.write(3)
    second = {"source": str(bench.destination), "destination": str(bench.folder / "next"), "column_prefix": "next_"}
    arguments = bench.job(pause_at=PAST, jobs={"first": {}, "second": second})
    with pytest.raises(AirflowFailException, match="2 of 2 jobs have paused") as caught:
        EngineHook(arguments.pop("engine")).run(**arguments)
    assert {name: one["rows_left"] for name, one in caught.value.summary.items()} == {"first": 3, "second": None}
    assert bench.fake.starts == 0


def test_jobs_share_a_budget_and_the_next_night_goes_on_from_the_cache(bench, fake_server, remote_job):
    prompts = [f"some row {number % 30}" for number in range(60)]
    bench.write(prompts)

    def night(name):
        jobs = [{"destination": str(bench.folder / name / one), "prompt": one + "${prompt}"} for one in "ab"]
        return remote_job(jobs=jobs, token_budget=22 * ROW, answer_cache=str(bench.folder / "cache"))

    for number in (1, 2):
        summaries = paused(night(f"night-{number}"))
        assert 22 * number <= len(fake_server.prompts) < (22 + 4) * number
        assert sum(summary["rows_left"] for summary in summaries) == 120 - 2 * len(fake_server.prompts)
    assert [summary["rows"] for summary in wait(run(parse_jobs(night("night-3")), {}))] == [60, 60]
    assert len(fake_server.prompts) == len(set(fake_server.prompts)) == 60


def test_a_steps_function_goes_on_from_its_last_call(bench, fake_server, remote_job):
    async def steps(row, llm):
        first = await llm(row["prompt"])
        return (await llm(f"check {first.text}")).text

    bench.write(12)
    assert paused(remote_job(steps=steps, token_budget=9 * ROW))[0]["rows_left"] > 0
    assert 9 <= len(fake_server.prompts) < 9 + 4
    assert bench.run(**remote_job(steps=steps))["rows"] == 12
    assert len(fake_server.prompts) == len(set(fake_server.prompts)) == 24


def test_workers_share_a_budget_and_tell_of_the_whole_job(bench, fake_server, remote_job, caplog):
    caplog.set_level(logging.INFO, "airflow_llm_provider")
    prompts = [prompt for name in "abc" for prompt in bench.write(100, f"{name}.parquet")]
    jobs, info = parse_jobs(remote_job(token_budget=120 * ROW, max_concurrency=2)), RunInfo.new()
    plans, busy = wait(plan_shares(jobs, {}, 3, info=info))
    with ThreadPoolExecutor() as pool:
        done = list(pool.map(lambda index: wait(work_share(jobs, {}, plans, index, 3, info=info)), busy[:2]))
    asked = len(fake_server.prompts)
    assert 120 <= asked < 160
    assert "Worker 3 of 3: not started, 100 rows left" in describe_status(destination(bench)).text
    done.append(wait(work_share(jobs, {}, plans, 2, 3, info=info)))
    assert "Worker 3 of 3 has 100 of the 300 rows" in caplog.text
    assert caplog.messages[-1].startswith(
        f"Worker 3 of 3 has reached token_budget, with 100 of its rows left. All 3 workers together: {asked} of 300"
    )
    with pytest.raises(Paused, match=f"with {300 - asked} of 300 rows left"):
        wait(finish_shares(jobs, {}, plans, done, info=info))

    jobs, info = parse_jobs(remote_job(token_budget=200 * ROW)), replace(info, id="cleared")
    done = [wait(work_share(jobs, {}, plans, index, 3, info=info)) for index in busy]
    assert "has finished its share. All 3 workers together: 300 of 300 rows (100%)" in caplog.messages[-1]
    wait(finish_shares(jobs, {}, plans, done, info=info))
    bench.assert_answered(prompts)
    assert len(fake_server.prompts) == 300


def test_what_a_killed_try_paid_for_still_counts(bench, fake_server, remote_job):
    bench.write([*(f"some row {number}" for number in range(10)), "then WAIT here"])
    with bench.running(**remote_job(token_budget=20 * ROW)):
        wait_for(lambda: any(one.stats.paid_tokens >= 8 * ROW for one in read_tries(destination(bench))))
    (killed,) = read_tries(destination(bench))
    (summary,) = paused(remote_job(token_budget=8 * ROW), replace(RunInfo.new(), id=killed.run_id))
    assert (killed.state, summary["new_rows"]) == ("running", 0)


def test_the_command_stops_its_engine_and_ends_with_status_4(bench):
    bench.write(20)
    ended = bench.cli("run", bench.job_file(token_budget=5 * ROW, max_concurrency=1))
    assert (ended.returncode, json.loads(ended.stdout)["rows_left"], len(bench.fake.prompts)) == (4, 15, 5)
    assert "To carry on, run it again." in ended.stderr
    assert not bench.fake.survivors


def test_the_speed_counts_an_answer_that_is_still_being_written(bench):
    bench.write(["SLOW=3"])
    bench.run()
    (record,) = read_tries(destination(bench))
    assert any(tokens for _, rows, tokens in record.stats.timeline if not rows)


def test_at_the_time_a_run_keeps_every_answer_and_waits_for_no_engine_to_load(bench, fake_server, remote_job):
    def soon():
        return datetime.now(UTC) + timedelta(seconds=1)

    bench.write(1000)
    (summary,) = paused(remote_job(pause_at=soon()))
    assert summary["rows_left"] == 1000 - len(fake_server.prompts) > 0
    paused(bench.job(engine=bench.fake.engine(load_seconds=600), destination=str(bench.folder / "b"), pause_at=soon()))
    assert not bench.fake.survivors
