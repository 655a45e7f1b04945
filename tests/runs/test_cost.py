"""Money: prices, the summary's `paid`, `cost_budget`, and `airflow-llm cost` against a service's own bill."""

import json
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import UTC, date, datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from airflow_llm_provider.checkpoint.paid import money
from airflow_llm_provider.checkpoint.tries import RunStats, Try
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.errors import InvalidInput, InvalidJob, Paused
from airflow_llm_provider.estimate import estimate
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.reporting.cost import add_up, describe_cost, tries_below
from airflow_llm_provider.run import run
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Bill, RunInfo
from tests.stored.support import unpack
from tests.support.jobs import wait_for

#: At this price, each of the fake engine's rows costs 0.07, and a probe 0.05.
PRICE = {"input": 10_000, "output": 20_000}


class Service(ThreadingHTTPServer):
    """Bills each request as it arrives. Once it has answered ``left`` rows, it holds the others for good."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Reply)
        self.lock, self.left, self.billed, self.held = threading.Lock(), 0, [], []


class Reply(BaseHTTPRequestHandler):
    def do_POST(self):
        prompt = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["messages"][-1]["content"]
        bill, server = (len(prompt) * 3, len(prompt), 1 + sum(prompt.encode()) % 9), self.server
        with server.lock:
            server.billed.append(bill)
            server.left -= prompt != "Hello"
            if is_held := server.left < 0:
                server.held.append(bill)
        if is_held:
            self.rfile.read()
            return
        usage = {"prompt_tokens": bill[0], "prompt_tokens_details": {"cached_tokens": bill[1]}}
        choice = {"message": {"content": "Yes."}, "finish_reason": "stop"}
        body = json.dumps({"model": "m", "choices": [choice], "usage": usage | {"completion_tokens": bill[2]}}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def priced(remote_job, fake_server):
    return lambda **arguments: remote_job(engine=fake_server.as_engine | {"price": PRICE}, **arguments)


def summary_of(arguments, info=None):
    try:
        return run_until_stopped(run(parse_jobs(arguments), {}, info=info), Stop())[0]
    except Paused as paused:
        return paused.summary[0] | {"why": str(paused)}


def cost_below(folder, by="dag", **days):
    return add_up(tries_below(Storage(), str(folder)), by, **days)


def test_the_cost_of_a_job_that_was_killed_twice_is_the_services_bill_but_for_what_was_in_flight(bench, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_JOURNAL_SECONDS", "0.1")
    bench.write(90)
    with Service() as service:
        threading.Thread(target=service.serve_forever, daemon=True).start()
        runtime = {"kind": "remote", "url": f"http://127.0.0.1:{service.server_port}/v1"}
        price = {"input": 2, "cached_input": 0.5, "output": 8}
        job = {"engine": {"kind": "openai", "model": "m", "runtime": runtime, "price": price}, "max_concurrency": 3}
        for held in (3, 6):
            service.left = 30
            with bench.running(**job):
                wait_for(lambda: len(service.held) == held)  # noqa: B023
                time.sleep(1)
        service.left = 1000
        assert bench.run(**job)["rows"] == 90
        service.shutdown()
    figures = json.loads(bench.cli("cost", bench.folder, "--by", "model", "--json").stdout)
    prompt, cached, completion = (
        sum(one[n] for one in service.billed) - sum(one[n] for one in service.held) for n in range(3)
    )
    assert figures["groups"] == {"m": figures["total"]}
    assert figures["total"] == {
        "prompt_tokens": prompt,
        "cached_tokens": cached,
        "completion_tokens": completion,
        "audio_seconds": 0,
        "accelerator_hours": 0,
        "cost": pytest.approx(((prompt - cached) * 2 + cached * 0.5 + completion * 8) / 1e6),
    }
    assert (figures["tries"], figures["tries_without_end"]) == (3, 2)


def test_a_price_changes_no_answer_and_previews_samples_and_the_cache_are_counted(
    bench, fake_server, remote_job, priced, caplog
):
    caplog.set_level(logging.INFO, "airflow_llm_provider")
    cache = {"answer_cache": str(bench.folder / "cache"), "max_error_rate": 0.5}
    bench.write(10)
    said = run_until_stopped(estimate(parse_jobs(priced(**cache)), {}, 4, None), Stop())
    assert "  Cost: 0.42 (0.42 to 0.42)\n" in said
    assert said.endswith("The sample has cost 0.33.")
    bench.write(
        ["the row REJECT"], "b.parquet"
    )  # It would be asked again if the price were among the engine's options.
    assert summary_of(priced(preview=2))["paid"]["cost"] == pytest.approx(0.05 + 2 * 0.07)
    assert "This run has cost 0.19." in caplog.text
    assert summary_of(remote_job(**cache))["paid"]["cost"] is None
    fake_server.forget()
    assert summary_of(priced(**cache))["paid"]["cost"] == 0
    assert fake_server.prompts == []
    summary_of(priced(**cache, destination=str(bench.folder / "next")))
    assert fake_server.prompts == ["the row REJECT"]
    figures = cost_below(bench.folder)
    assert (figures["tries"], figures["tries_without_price"]) == (4, 1)
    assert figures["saved"]["cache"] == {"rows": 14, "tokens": 14 * 5, "cost": pytest.approx(0.7)}


def test_a_cost_budget_pauses_and_holds_over_tries(bench, fake_server, priced):
    bench.write(40)
    info = RunInfo.new()
    for _ in range(2):
        summary = summary_of(priced(cost_budget=0.75, max_concurrency=1), info)
        assert "paused at its cost_budget of 0.75" in summary["why"]
        assert 10 <= len(fake_server.prompts) <= 12
    assert summary["paid"]["cost"] == pytest.approx(len(fake_server.prompts) * 0.07 + 3 * 0.05)


@pytest.mark.parametrize("budget", [{"token_budget": 300}, {"cost_budget": 4.2}])
def test_a_mapped_tasks_instances_share_its_budgets(bench, fake_server, priced, budget):
    bench.write(100)
    told, info = {}, RunInfo.new()

    def instance(index):
        def meet(own):
            told[index] = own
            return [place for places in list(told.values()) for place in places]

        job = priced(**budget, destination=f"{bench.destination}/{index}", max_concurrency=1)
        return summary_of(job, replace(info, map_index=index, try_number=1, meet=meet))

    with ThreadPoolExecutor() as pool:
        assert [summary["paused"] for summary in pool.map(instance, range(2))] == [True, True]
    assert 55 <= (asked := len(fake_server.prompts)) <= 75
    assert instance(2)["paused"]
    assert len(fake_server.prompts) == asked


@pytest.mark.parametrize(
    ("price", "more", "words"),
    [
        ({"inptu": 1}, {}, "has no 'inptu'.*input"),
        ({"input": -1}, {}, "input is -1"),
        ({"output": "nan"}, {}, "output is nan"),
        ({"input": "$1"}, {}, "price should be a valid number"),
        ({"batch_discount": 50}, {}, "a share below 1"),
        (None, {"cost_budget": 5}, "needs the engine to have a price"),
        ({"accelerator_hour": 2}, {"cost_budget": 5}, "would never be reached"),
    ],
)
def test_a_price_or_a_budget_that_makes_no_sense_is_refused(remote_job, fake_server, price, more, words):
    with pytest.raises(InvalidJob, match=words):
        parse_jobs(remote_job(engine=fake_server.as_engine | {"price": price}, **more))


def test_tries_are_grouped_and_each_kind_of_price_counts():
    def one(day, dag, stats, **more):
        time = datetime(2026, 3, day, 23, tzinfo=UTC)
        share = {"worker": 0, "workers": 1, "rows": 1, "done_rows": 1, "started_at": time, "saved_at": time}
        return Try(run_id="r", plan_id="p", dag_id=dag, task_id="t", state="finished", stats=stats, **share, **more)

    on_gpu = RunStats(accelerator_seconds=7200, accelerators=2, run_seconds=1800, bill=Bill(1000), from_cache=Bill(500))
    tries = [
        one(1, "own", on_gpu, price=Price(accelerator_hour=3)),
        one(2, "calls", RunStats(bill=Bill(audio_seconds=600)), price=Price(audio_minute=0.1), model="ears"),
        one(3, "bulk", RunStats(bill=Bill(10**6)), price=Price(input=4, batch_discount=0.25), through_batch=True),
    ]
    figures = add_up(tries, "task")
    assert {name: paid["cost"] for name, paid in figures["groups"].items()} == {"bulk.t": 3, "calls.t": 1, "own.t": 6}
    assert describe_cost(figures, "task").splitlines()[-2:] == [
        "Rows that reused a stored answer: 0. The cache saved 500 tokens, worth about 1.50.",
        "The batch API answered 1,000,000 tokens, and saved 1.00.",
    ]
    assert list(add_up(tries, "day", date(2026, 3, 2), date(2026, 3, 2))["groups"]) == ["2026-03-02"]
    assert list(map(money, (0, 1234.5, 0.1, 0.0123, 0.00004))) == ["0.00", "1,234.50", "0.10", "0.012", "0.000040"]


def test_what_earlier_releases_paid_still_counts(tmp_path):
    second = unpack("c152d28", tmp_path / "second") / "resumed/paused"
    records = [json.loads(file.read_text())["stats"] for file in second.rglob("try-*.json")]
    (paid,) = cost_below(second, "model")["groups"].values()
    assert paid["completion_tokens"] == 4 * 2
    assert paid["prompt_tokens"] + paid["completion_tokens"] == sum(one["paid_tokens"] for one in records)
    first = next(unpack("628212e", tmp_path / "first").glob("**/history/answers/2026-03-02"))
    paid = cost_below(first, "model")["groups"]["fake/model"]
    assert (paid["prompt_tokens"], paid["completion_tokens"], paid["cost"]) == (200, 160, None)
    with pytest.raises(InvalidInput, match="No job has run below"):
        cost_below(tmp_path / "third")
