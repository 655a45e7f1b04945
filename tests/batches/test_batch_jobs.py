"""A job through a batch API gives what it would give live, and pays for each request once."""

import base64
import json
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.tries import read_tries
from airflow_llm_provider.errors import EngineRefused, InvalidJob, Paused, TooManyErrors, WouldMixResults
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import run
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Login, RunInfo
from tests.support.fake_engine import answer_to, vector_of

both = pytest.mark.parametrize("kind", ["openai", "anthropic"])
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mNkYPhfDwAChwGA60e6kgAAAABJRU5ErkJggg=="
)


def paid_tokens(bench):
    return sum(one.stats.paid_tokens for one in read_tries(Destination(Storage(), str(bench.destination))))


def assert_paid_once(bench, service, prompts):
    bench.assert_answered(prompts)
    assert service.billed == dict.fromkeys(prompts, 1)
    assert [*service.files, *service.running_batches, *bench.destination.glob("_batches/*")] == []


@pytest.mark.parametrize("kind", ["openai", "azure", "anthropic"])
def test_every_row_is_answered_once_and_nothing_stays_at_the_service(bench, service, kind):
    prompts, service.key = bench.write([f"row {number % 150}" for number in range(300)]), "a-secret-key"
    engine = service.engine(kind)
    logins = {"api": Login(conn_id="api", host=engine["runtime"].pop("url"), password=service.key)}
    engine["runtime"]["conn_id"] = "api"
    summary = bench.run(logins, engine=engine)
    assert_paid_once(bench, service, prompts)
    assert (summary["new_rows"], summary["models"], paid_tokens(bench)) == (300, ["m-1"], 150 * 7)
    assert (len(service.made), service.bodies) == (1, [])
    assert bench.run(logins, engine=engine)["new_rows"] == 0
    assert len(service.made) == 1


def test_the_cost_counts_each_batch_once_at_its_discount(bench, service):
    bench.write(10)
    service.gets_to = lambda batch: 5
    price = {"input": 1_000_000, "output": 2_000_000, "batch_discount": 0.5}
    paid = bench.run(engine=service.engine() | {"price": price})["paid"]
    assert (paid["prompt_tokens"], paid["completion_tokens"], paid["cost"]) == (50, 20, 45)


def test_the_report_shows_the_wait_for_the_service(bench, service):
    bench.write(3)
    service.seconds = 2
    summary = bench.run(engine=service.engine())
    page = (bench.destination / "_report.html").read_text()
    (waited,) = re.findall(r"Waiting for batches</span>.*<b>(\d+) s</b>", page)
    assert 1 <= int(waited) <= round(summary["run_seconds"]) + 1
    assert "<span>Inference</span>" not in page
    assert set(re.findall('data-label="Inference">(.*?)<', page)) == {"in batches"}


def test_embeddings(bench, service):
    prompts = bench.write(5)
    bench.run(engine=service.engine(), mode="embedding")
    assert [row["llm_embedding"] for row in bench.rows] == list(map(vector_of, prompts))


def test_each_sample_has_an_answer_of_its_own(bench, service):
    bench.write(["same", "same"])
    service.answer = lambda *_: f"draw {service.billed.total()}"
    service.gets_to = lambda batch: 4
    bench.run(engine=service.engine(), samples=3, sampling={"temperature": 1})
    assert sorted(row["llm_response"] for row in bench.rows) == [f"draw {number}" for number in range(6)]


@both
def test_a_rejected_row_has_its_error_and_a_transient_failure_goes_into_a_later_batch(bench, service, kind):
    prompts = bench.write(["fine", "bad", "flaky", "down"])

    def answer(prompt, body):
        if prompt == "down" or (prompt == "flaky" and len(service.made) == 1):
            return 500, {"message": "The server had an error."}
        return (400, {"message": "The prompt is too long."}) if prompt == "bad" else None

    service.answer, service.seconds = answer, 0.05
    summary = bench.run(engine=service.engine(kind), max_attempts=3, max_error_rate=0.5)
    assert (summary["retries"], summary["run_seconds"] >= 0.15) == (3, True)
    bench.assert_answered(prompts, but=[1, 3])
    assert bench.errors == {1: "too_long", 3: "unavailable"}
    assert [batch.size for batch in service.made] == [4, 2, 1]


@both
def test_an_expired_batch_keeps_its_paid_rows(bench, service, kind):
    prompts, service.gets_to = bench.write(10), lambda batch: 4
    bench.run(engine=service.engine(kind))
    assert_paid_once(bench, service, prompts)
    assert [batch.size for batch in service.made] == [10, 6, 2]


def test_only_results_that_are_missing_are_asked_for_again(bench, service):
    prompts = bench.write(6)
    stranger = json.dumps({"custom_id": "another-0", "response": {"status_code": 500}}).encode() + b"\n"
    service.garble = lambda lines: [stranger, b"{broken\n", *lines[1:], *lines[1:]] if lines[1:] else lines
    bench.run(engine=service.engine())
    bench.assert_answered(prompts)
    assert ([batch.size for batch in service.made], paid_tokens(bench)) == ([6, 1], 6 * 7)


def test_ask_again_goes_into_a_later_batch_also_after_an_error(bench, service):
    bench.write(["good", "prose", "refused"])

    def answer(prompt, body):
        if prompt == "refused" and body["max_tokens"] == 1024:
            return 400, {"message": "No."}
        return "Well" if prompt == "prose" else '{"n": 1}'

    service.answer = answer
    again = {"when": ["invalid_output", "rejected"], "sampling": {"max_tokens": 2000}}
    bench.run(engine=service.engine(), response_schema=NUMBER, ask_again=again)
    assert [row["llm_parsed"] for row in bench.rows] == [{"n": 1}] * 3
    assert [batch.size for batch in service.made] == [3, 2]
    assert [row["llm_completion_tokens"] for row in bench.rows] == [2, 4, 2]


@both
def test_images_are_sent_with_their_content(bench, service, kind):
    (bench.folder / "a.png").write_bytes(PNG)
    bench.write({"prompt": ["one", "two"], "image": [str(bench.folder / "a.png")] * 2})
    service.gets_to = lambda batch: 1
    bench.run(engine=service.engine(kind), image_columns=["image"])
    assert [row["llm_response"] for row in bench.rows] == [answer_to("IMAGE one"), answer_to("IMAGE two")]
    assert base64.b64encode(PNG).decode() in service.made[0].requests[0][1]
    assert service.billed.total() == 2


def test_the_cache_is_shared_with_a_live_job(bench, service):
    prompts, cache = bench.write(4), {"answer_cache": str(bench.folder / "cache")}
    bench.run(engine=service.engine() | {"revision": "1"}, destination=str(bench.folder / "first"), **cache)
    assert bench.run(engine=service.live() | {"revision": "1"}, **cache)["reused"] == 4
    bench.assert_answered(prompts)
    more = bench.write(2, "b.parquet")
    summary = bench.run(engine=service.engine() | {"revision": "1"}, destination=str(bench.folder / "third"), **cache)
    assert (summary["reused"], summary["new_rows"], service.bodies) == (4, 2, [])
    assert service.billed == dict.fromkeys(prompts + more, 1)


def test_jobs_that_share_a_cache_send_a_request_once(bench, service):
    prompts, jobs = bench.write(3), [{"destination": str(bench.folder / "first")}, {}]
    bench.run(engine=service.engine() | {"revision": "1"}, answer_cache=str(bench.folder / "cache"), jobs=jobs)
    assert_paid_once(bench, service, prompts)


def test_a_job_that_reads_anothers_results_waits_for_them(bench, service):
    prompts, first = bench.write(3), str(bench.folder / "first")
    jobs = [{"destination": first, "column_prefix": "first_"}, {"source": first, "prompt": "${first_response}"}]
    summaries = bench.run(engine=service.engine(), jobs=jobs)
    assert [row["llm_response"] for row in bench.rows] == [answer_to(answer_to(prompt)) for prompt in prompts]
    assert [summary["new_rows"] for summary in summaries] == [3, 3]


@pytest.mark.parametrize(("kind", "stated"), [("openai", None), ("azure", None), ("openai", 900)])
def test_a_job_is_split_to_fit_the_accounts_queue(bench, service, kind, stated):
    prompts, service.queue_limit, service.seconds = bench.write(100), 1000, 0.05
    bench.run(engine=service.engine(kind, queued_tokens=stated))
    assert_paid_once(bench, service, prompts)
    assert sum(batch.ending == "failed" for batch in service.made) == (kind == "openai" and not stated)


@pytest.mark.parametrize(
    ("budget", "paused"), [({"token_budget": 30}, 3), ({"cost_budget": 0.03}, 3), ({"token_budget": 110}, 0)]
)
def test_a_mapped_tasks_instances_count_each_others_open_batches(bench, service, budget, paused):
    bench.write(4)
    told, info, together = {}, RunInfo.new(), threading.Barrier(3)
    service.seconds, engine = 0.2, service.engine(poll_seconds=0.1) | {"price": {"input": 1000, "output": 1000}}
    engine["price"]["batch_discount"] = 0

    def instance(index):
        def meet(own):
            told[index] = own
            return [place for places in list(told.values()) for place in places]

        job = bench.job(engine=engine, sampling={"max_tokens": 10}, destination=f"{bench.destination}/{index}")
        own = replace(info, map_index=index, try_number=1, meet=meet)
        together.wait()
        try:
            return run_until_stopped(run(parse_jobs(job | budget), {}, info=own), Stop())[0]["paused"]
        except Paused:
            return True

    with ThreadPoolExecutor(3) as pool:
        assert sum(pool.map(instance, range(3))) == paused
    # A request holds about 24 tokens of the budget until it is billed for 7.
    assert service.billed.total() == (1 if paused else 12)


def test_a_budget_counts_what_is_sent_before_the_bill_comes(bench, service):
    prompts, job = bench.write(40), {"engine": service.engine(), "sampling": {"max_tokens": 10}}
    with pytest.raises(Paused, match="token_budget") as paused:
        bench.run(token_budget=100, **job)
    assert 70 <= service.billed.total() * 7 == paid_tokens(bench) <= 100
    assert paused.value.summary[0]["rows_left"] == 40 - service.billed.total()
    bench.run(**job)
    assert_paid_once(bench, service, prompts)


@both
def test_out_of_credit_stops_the_run_and_keeps_the_paid_rows(bench, service, kind):
    prompts = bench.write(6)
    broke = (429 if kind == "openai" else 402), {"message": "No credit.", "code": "insufficient_quota"}
    service.answer = lambda *_: broke if service.billed.total() >= 2 else None
    with pytest.raises(EngineRefused, match="top up"):
        bench.run(engine=service.engine(kind))
    service.answer = lambda *_: None
    assert bench.run(engine=service.engine(kind))["new_rows"] == 4
    assert_paid_once(bench, service, prompts)


def test_rows_that_were_all_rejected_are_sent_again_once_the_cause_is_mended(bench, service):
    prompts, service.answer = bench.write(3), lambda *_: (400, {"message": "Not today."})
    with pytest.raises(TooManyErrors, match="Not today"):
        bench.run(engine=service.engine())
    service.answer = lambda *_: None
    bench.run(engine=service.engine())
    assert_paid_once(bench, service, prompts)


def test_a_model_that_refuses_max_tokens_is_asked_under_the_other_name(bench, service):
    said = "Unsupported parameter: 'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
    prompts = bench.write(3)
    service.answer = lambda _, body: None if body.get("max_completion_tokens") == 1024 else (400, {"message": said})
    bench.run(engine=service.engine())
    assert_paid_once(bench, service, prompts)


def test_long_answers_stay_beside_their_rows(bench, service):
    prompts, service.answer = bench.write(40), lambda prompt, _: prompt * 500
    bench.run(engine=service.engine())
    assert [row["llm_response"] for row in bench.rows] == [prompt * 500 for prompt in prompts]


def test_the_text_is_cut_at_more_stop_strings_than_the_service_takes(bench, service):
    bench.write(1)
    service.answer = lambda _, body: "one 5 two" if len(body["stop"]) <= 4 else (400, {"message": "array too long"})
    bench.run(engine=service.engine(), sampling={"stop": list("12345")})
    assert bench.rows[0]["llm_response"] == "one "


def test_a_model_that_has_changed_behind_its_name_is_noticed_in_the_replies(bench, service):
    old = bench.write(2)
    bench.run(engine=service.engine())
    new, service.model = bench.write(2, "b.parquet"), "m-2"
    with pytest.raises(WouldMixResults, match="named the model 'm-1', and now name it 'm-2'"):
        bench.run(engine=service.engine())
    assert bench.run(engine=service.engine(), overwrite=True)["models"] == ["m-2"]
    assert (service.billed, service.bodies) == (dict.fromkeys(old, 2) | dict.fromkeys(new, 1), [])


def test_prompts_that_differ_each_time_are_not_paid_for_without_end(bench, service):
    bench.write(3)
    with pytest.raises(InvalidJob, match="must give the same prompts"):
        bench.run(engine=service.engine(), prompt=lambda row: f"{row['prompt']} at {len(service.made)}")
    assert len(service.made) == 2


def test_a_preview_asks_live(bench, service):
    bench.write(9)
    assert bench.run(engine=service.engine(), preview=2)["rows"] == 2
    assert not service.made


async def _steps(row, llm):
    return ""


@pytest.mark.parametrize(
    ("engine", "runtime", "job", "said"),
    [
        ({"kind": "vllm"}, {}, {}, "VLLM has no batch API"),
        ({}, {"url": ["http://a", "http://b"]}, {}, "needs one url"),
        ({}, {"poll_seconds": 0}, {}, "must be above 0"),
        ({}, {"tokens_per_minute": 5}, {}, "no limits per minute"),
        ({}, {}, {"steps": _steps}, "steps function"),
        ({}, {}, {"mode": "transcription"}, "takes no transcription"),
    ],
)
def test_what_batches_cannot_do_is_refused(bench, engine, runtime, job, said):
    engine = {"kind": "openai", "model": "m", "runtime": {"kind": "batch", "url": "http://a", **runtime}, **engine}
    with pytest.raises(InvalidJob, match=said):
        parse_jobs(bench.job(engine=engine, **job))
