import logging
import threading
from collections import Counter

import pytest

from airflow_llm_provider.errors import EngineError, TooManyErrors
from tests.support.jobs import MODEL, wait_for


def numbered(count, marked=()):
    return [f"row {number:04} {dict(marked).get(number, '')}".strip() for number in range(count)]


def peak(bench):
    return max(request["in_flight"] for request in bench.fake.requests)


def remote(url):
    return {"kind": "openai", "model": MODEL, "runtime": {"kind": "remote", "url": url}}


def test_max_concurrency_is_reached_and_never_passed_across_shards(bench):
    prompts = [prompt for number in range(15) for prompt in bench.write(100, f"{number:02}.parquet")]
    bench.run(engine=bench.fake.engine(gather=512, delay=0.05), max_concurrency=512)
    assert peak(bench) == 512
    bench.assert_answered(prompts)


def test_without_a_cap_the_window_grows_to_the_engines_slots(bench):
    prompts = bench.write(2500)
    bench.run(engine=bench.fake.engine(slots=300, delay=0.5))
    assert 300 < peak(bench) < 1000
    bench.assert_answered(prompts)


def test_refusals_settle_the_window_and_fail_no_row(bench):
    prompts = bench.write(3000)
    bench.run(engine=bench.fake.engine(refuse_above=128, delay=0.2), max_concurrency=500, max_attempts=1)
    bench.assert_answered(prompts)
    assert len(bench.fake.lines("refusals")) < 1000
    later = sorted(request["in_flight"] for request in bench.fake.requests[1000:2500])
    assert later[len(later) * 9 // 10] >= 100


def test_a_transient_failure_is_retried_and_a_permanent_one_is_not(bench):
    prompts = numbered(1000, {1: "TOO_LONG", 4: "REJECT", 5: "ONCE"})
    prompts[2:4] = [None, ""]
    bench.write(prompts)
    summary = bench.run()
    assert bench.errors == {1: "too_long", 2: "invalid_input", 3: "invalid_input", 4: "rejected"}
    bench.assert_answered(prompts, but=bench.errors)
    assert {prompt: count for prompt, count in Counter(bench.fake.prompts).items() if count > 1} == {prompts[5]: 2}
    assert (summary["failed"], summary["retries"], summary["restarts"]) == (4, 1, 0)


def test_a_row_that_keeps_failing_becomes_a_transient_error_after_max_attempts(bench):
    prompts = bench.write(numbered(5, {2: "FLAKY"}))
    (bench.fake.folder / "outage").touch()
    bench.run(max_attempts=2)
    assert bench.errors == {2: "unavailable"}
    assert bench.fake.prompts.count(prompts[2]) == 2


def test_a_connection_closed_as_it_is_reused_costs_no_attempt(bench, caplog):
    prompts = bench.write(30)
    summary = bench.run(engine=bench.fake.engine(drop_reused=True), max_attempts=1, max_concurrency=1)
    bench.assert_answered(prompts)
    assert summary["retries"] == 0
    assert "failing" not in caplog.text


def test_too_many_errors_stop_the_run_early_with_examples(bench):
    bench.write([f"{number} REJECT" for number in range(5000)])
    with pytest.raises(
        TooManyErrors, match=r"(?s)51 of 5,000 rows.*allows 50.*rejected, such as a.parquet:"
    ) as failure:
        bench.run(max_concurrency=8)
    assert len(bench.fake.requests) < 100
    assert not failure.value.retryable
    assert not bench.succeeded


@pytest.mark.parametrize(
    ("rows", "bad", "rate", "passes"),
    [(100, 7, 0.07, True), (100, 8, 0.07, False), (3, 1, 0.01, True), (3, 1, 0, False), (3, 3, 1, False)],
)
def test_the_error_rate_is_a_share_of_all_rows_rounded_up(bench, rows, bad, rate, passes):
    bench.write(numbered(rows, dict.fromkeys(range(bad), "REJECT")))
    if passes:
        bench.run(max_error_rate=rate)
    else:
        with pytest.raises(TooManyErrors):
            bench.run(max_error_rate=rate)
    assert bench.succeeded == passes


@pytest.mark.parametrize("max_concurrency", [1, 64])
def test_an_engine_that_exits_with_status_0_is_restarted_and_no_row_is_blamed(bench, max_concurrency):
    prompts = bench.write(1000)
    bench.run(engine=bench.fake.engine(crash_after=300), max_concurrency=max_concurrency, max_attempts=1)
    bench.assert_answered(prompts)
    assert bench.manifest["restarts"] == 1


def test_restarts_are_bounded_and_what_was_answered_is_kept(bench):
    prompts = bench.write(400)
    with pytest.raises(EngineError, match=r"max_restarts \(2\)") as failure:
        bench.run(engine=bench.fake.engine(crash_after=50, faulty_starts=99), max_restarts=2, max_concurrency=4)
    assert failure.value.retryable
    assert bench.fake.starts == 3
    assert bench.run()["new_rows"] <= 400 - 3 * 46
    bench.assert_answered(prompts)


def test_a_row_that_kills_the_engine_is_found_in_three_restarts(bench):
    prompts = bench.write(numbered(1000, {17: "POISON"}))
    summary = bench.run(engine=bench.fake.engine(delay=0.01), max_concurrency=256, max_attempts=1)
    assert bench.errors == {17: "crashed_engine"}
    bench.assert_answered(prompts, but=[17])
    assert summary["restarts"] <= 3


@pytest.mark.parametrize(
    "arguments",
    [
        {"samples": 16, "sampling": {"temperature": 1, "seed": 1}},
        {"mode": "loglikelihood", "choices_column": "choices"},
    ],
)
def test_a_deadly_row_with_many_requests_is_found_in_three_restarts(bench, arguments):
    bench.write({"prompt": numbered(40, {17: "POISON"}), "choices": [list("abcdefghij")] * 40})
    summary = bench.run(engine=bench.fake.engine(delay=0.01), max_error_rate=0.1, **arguments)
    assert {(row["llm_row_id"], row["llm_error"]["kind"]) for row in bench.rows if row["llm_error"]} == {
        ("a.parquet:17", "crashed_engine")
    }
    assert summary["restarts"] <= 3


def test_a_stall_with_a_healthy_page_ends_in_a_restart(bench, caplog):
    prompts = bench.write(100)
    summary = bench.run(engine=bench.fake.engine(hang_after=40), stall_timeout=3)
    bench.assert_answered(prompts)
    assert summary["restarts"] == 1
    assert "no progress for stall_timeout" in caplog.text


def test_a_slow_engine_that_still_makes_tokens_is_left_alone(bench):
    prompts = bench.write(["SLOW=7"])
    assert bench.run(stall_timeout=3)["restarts"] == 0
    bench.assert_answered(prompts)


def test_time_in_the_queue_causes_no_resend_and_an_endless_row_times_out(bench):
    prompts = bench.write(numbered(200, {3: "SLOW=2", 150: "SLOW=9999"}))
    bench.run(engine=bench.fake.engine(slots=4, delay=0.1), max_concurrency=200, row_timeout=4, max_attempts=1)
    assert bench.errors == {150: "timeout"}
    assert sorted(bench.fake.prompts) == prompts


def test_of_two_replicas_one_three_times_faster_takes_about_three_quarters(bench):
    prompts = bench.write(400)
    with bench.fake.remote(delay=0.1) as fast, bench.fake.remote(delay=0.3) as slow:
        bench.run(engine=remote([fast, slow]), max_concurrency=16)
    bench.assert_answered(prompts)
    assert 0.62 < Counter(request["start"] for request in bench.fake.requests)[0] / 400 < 0.85


def test_when_one_replica_dies_the_other_carries_on_while_it_restarts(bench):
    prompts = bench.write(1500)
    engine = bench.fake.engine({"replicas": 2}, crash_after=20, delay=0.02, load_seconds=0.5)
    assert bench.run(engine=engine, max_concurrency=8)["restarts"] == 1
    bench.assert_answered(prompts)
    starts = [request["start"] for request in bench.fake.requests]
    last_before_death = len(starts) - starts[::-1].index(0)
    assert 1 in starts[last_before_death + 8 : starts.index(2)]


def test_a_remote_server_that_goes_away_is_waited_for_and_blames_no_row(bench, caplog):
    caplog.set_level(logging.INFO)
    prompts = bench.write(200)
    with bench.fake.remote(crash_after=50) as url:
        run = threading.Thread(target=bench.run, kwargs={"engine": remote(url), "max_attempts": 2})
        run.start()
        wait_for(lambda: "Waiting for it to answer again" in caplog.text)
    with bench.fake.remote(port=int(url.rpartition(":")[2])):
        run.join()
    bench.assert_answered(prompts)
    assert bench.manifest["restarts"] == 0


def test_a_remote_server_that_stays_away_is_said_not_to_listen(bench):
    bench.write(20)
    with bench.fake.remote(crash_after=5) as url, pytest.raises(EngineError, match="nothing listens on its port"):
        bench.run(engine=remote(url) | {"startup_timeout": 10})


def test_rows_with_a_common_prefix_go_together_and_duplicates_go_once(bench):
    prompts = bench.write([f"document {number % 7} question {number % 140}" for number in range(700)])
    summary = bench.run(max_concurrency=1)
    assert bench.fake.prompts == sorted(set(prompts))
    assert summary["duplicates"] == bench.manifest["duplicates"] == 560
    bench.assert_answered(prompts)


def test_equal_prompts_each_get_their_own_sample_above_temperature_0(bench):
    bench.write(["the same"] * 20)
    bench.run(sampling={"temperature": 0.8})
    assert len({row["llm_response"] for row in bench.rows}) == 20
