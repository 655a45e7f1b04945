"""A batch outlives its try. It is found again, or cancelled, and never paid for twice."""

import json
from argparse import Namespace
from datetime import UTC, datetime, timedelta
from functools import partial

import pyarrow.parquet as pq
import pytest
from aiohttp import web
from airflow.sdk import DAG

from airflow_llm_provider.cli.cancel import cancel_batches
from airflow_llm_provider.erasure import Where, forget
from airflow_llm_provider.errors import EngineRefused, InvalidJob, Paused
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.operators import BatchInferenceGroup
from airflow_llm_provider.run import finish_shares, plan_shares, run
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Login
from tests.batches.test_batch_jobs import assert_paid_once, both, paid_tokens
from tests.support.fake_batches import FakeBatch
from tests.support.jobs import wait_for
from tests.support.services import error


class Left(Exception):
    pass


def leave_running(bench, service, logins=(), rounds=1, **job):
    """Send a job's batches, and end the try while those of the last round run."""
    waits = []

    async def leave(watch, logins):
        waits.append(watch)
        if len(waits) == rounds:
            raise Left
        await watch.wait(logins)

    service.held = rounds == 1
    with pytest.raises(Left):
        run_until_stopped(run(parse_jobs(bench.job(**job)), dict(logins), wait=leave), Stop())


def cancel(bench):
    cancel_batches(Namespace(destination=str(bench.destination), conn_id=None), Stop())


def once(service, when, method, ending, act):
    def meddle(now, request):
        if (now, request.method) == (when, method) and request.path.endswith(ending):
            service.meddle = lambda *_: None
            return act(request)
        return None

    service.meddle = meddle


def hang_up(request):
    request.transport.abort()
    return web.Response()


@both
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("act", [hang_up, lambda _: error(502, "Bad gateway")])
def test_a_create_without_a_reply_is_looked_for_before_it_is_sent_again(bench, service, kind, when, act):
    prompts = bench.write(3)
    once(service, when, "POST", "/batches", act)
    bench.run(engine=service.engine(kind))
    assert_paid_once(bench, service, prompts)
    assert len(service.made) == 1


def test_a_batch_that_is_listed_late_is_waited_for(bench, service, monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_BATCH_SETTLE_SECONDS", "0.5")
    prompts, hidden = bench.write(3), {}

    def hide(request):
        hidden.update(service.batches)
        service.batches.clear()
        once(service, "after", "GET", "/batches", show)
        return hang_up(request)

    def show(_):
        service.batches.update(hidden)

    once(service, "after", "POST", "/batches", hide)
    bench.run(engine=service.engine())
    assert_paid_once(bench, service, prompts)
    assert len(service.made) == 1


def test_a_strangers_batch_of_the_same_size_is_neither_taken_nor_touched(bench, service):
    prompts, body = bench.write(2), json.dumps({"messages": [{"content": "theirs"}]})

    def swap(request):
        service.batches["theirs"] = FakeBatch("theirs", [("a", body), ("b", body)], None, size=2)
        return hang_up(request)

    once(service, "before", "POST", "/batches", swap)
    bench.run(engine=service.engine("anthropic"))
    bench.assert_answered(prompts)
    assert list(service.files) == ["theirs"]


def test_an_upload_whose_reply_was_lost_is_deleted(bench, service):
    prompts = bench.write(3)
    once(service, "after", "POST", "/files", hang_up)
    bench.run(engine=service.engine())
    assert_paid_once(bench, service, prompts)


@pytest.mark.parametrize("says_length", [True, False])
def test_a_download_that_breaks_is_repeated(bench, service, says_length):
    prompts, downloads = bench.write(20), []

    async def half(when, request):
        if when == "before" and request.path.endswith("/content") and len(downloads) < 2:
            downloads.append(content := service.files[request.match_info["id"]][1])
            if not says_length:
                return web.Response(body=content[:1000])
            await (reply := web.StreamResponse(headers={"Content-Length": str(len(content))})).prepare(request)
            await reply.write(content[:1000])
            request.transport.close()
            return reply
        return None

    service.meddle = half
    bench.run(engine=service.engine())
    assert_paid_once(bench, service, prompts)


@both
@pytest.mark.parametrize("gone", ["files", "batches"])
def test_results_that_the_service_has_deleted_are_asked_for_again(bench, service, kind, gone):
    prompts = bench.write(3)
    leave_running(bench, service, engine=service.engine(kind))
    service.held = False
    once(service, "before", "GET", "", lambda _: getattr(service, gone).clear())
    bench.run(engine=service.engine(kind))
    bench.assert_answered(prompts)
    assert len(service.made) == 2


def test_a_batch_that_another_key_cannot_see_is_not_sent_again(bench, service):
    bench.write(3)
    job, login = {"engine": service.engine(conn_id="api")}, partial(Login, conn_id="api", host=service.url)
    leave_running(bench, service, {"api": login(password="first-secret")}, **job)
    stored = b"".join(path.read_bytes() for path in bench.destination.glob("_batches/*"))
    assert (b"first-secret" in stored, b"row 0" in stored) == (False, False)
    service.batches.clear()
    with pytest.raises(EngineRefused, match=r"another API key.*delete .*_batches/\w+\.json"):
        bench.run({"api": login(password="second-secret")}, **job)
    with pytest.raises(EngineRefused, match="another API key or headers"):
        bench.run({"api": login(password="first-secret", extra={"headers": {"OpenAI-Project": "other"}})}, **job)
    with pytest.raises(InvalidJob, match="airflow-llm cancel"):
        bench.run(engine=bench.fake.engine())
    assert len(service.made) == 1


def test_a_wrong_key_is_refused_without_being_shown(bench, service):
    bench.write(1)
    service.key, login = "right", Login(conn_id="api", host=service.url, password="a-wrong-secret")
    with pytest.raises(EngineRefused, match="refused the API key") as refused:
        bench.run({"api": login}, engine=service.engine(conn_id="api"))
    assert "a-wrong-secret" not in str(refused.value)


@both
def test_a_batch_that_a_person_cancels_stops_the_run(bench, service, kind):
    prompts, service.held = bench.write(6), True
    once(service, "after", "POST", "/batches", lambda _: setattr(service.made[0], "cancelled", True))
    with pytest.raises(EngineRefused, match="Someone has cancelled"):
        bench.run(engine=service.engine(kind))
    service.held = False
    assert bench.run(engine=service.engine(kind))["new_rows"] == 3
    assert_paid_once(bench, service, prompts)


def test_a_batch_that_fails_as_a_whole_stops_the_run_in_the_services_words(bench, service):
    bench.write(2)
    failure = {"ending": "failed", "errors": [{"code": "mismatched_model", "message": "This model has no batches."}]}
    once(service, "after", "POST", "/batches", lambda _: vars(service.made[0]).update(failure))
    with pytest.raises(EngineRefused, match="This model has no batches"):
        bench.run(engine=service.engine())
    assert (len(service.made), service.files) == (1, {})


def test_a_pause_cancels_the_batches_and_keeps_their_rows(bench, service):
    prompts = bench.write(6)
    leave_running(bench, service, engine=service.engine())
    with pytest.raises(Paused, match="3 of 6 rows left"):
        bench.run(engine=service.engine(), pause_at=datetime.now(UTC) + timedelta(seconds=0.7))
    assert [*service.files, *service.running_batches] == []
    service.held = False
    bench.run(engine=service.engine())
    assert_paid_once(bench, service, prompts)


def test_a_changed_job_cancels_its_batches_and_keeps_the_answers_that_it_still_wants(bench, service):
    old = bench.write(6)
    leave_running(bench, service, engine=service.engine())
    prompts = bench.write([*old[1:], "new"])
    once(service, "after", "POST", "/cancel", lambda _: setattr(service, "held", False))
    bench.run(engine=service.engine())
    bench.assert_answered(prompts)
    assert service.made[0].ending == "cancelled"
    assert service.billed == dict.fromkeys([*old, "new"], 1)
    assert not [path for path in bench.destination.glob("_calls/*") if pq.read_metadata(path).num_rows]


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1}])
def test_a_move_to_remote_asks_only_for_what_the_batches_had_not_done(bench, service, sampling):
    prompts = bench.write(6)
    leave_running(bench, service, engine=service.engine(), sampling=sampling)
    bench.run(engine=service.live(), sampling=sampling)
    bench.assert_answered(prompts)
    assert sorted([*service.billed.elements(), *(set(service.prompts) - {"Hello"})]) == prompts
    assert (service.billed.total(), service.files) == (3, {})


@pytest.mark.parametrize("then", ["live", "engine"])
def test_a_cancelled_batchs_answers_are_cut_at_every_stop_string_and_reach_the_cache(bench, service, then):
    bench.write(2)
    service.answer, service.gets_to = lambda *_: "one 5 two", lambda batch: batch.size
    job = {"sampling": {"stop": list("12345")}, "answer_cache": str(bench.folder / "cache")}
    leave_running(bench, service, engine=service.engine() | {"revision": "1"}, **job)
    if then == "engine":
        cancel(bench)
    service.held = then == "live"
    for name in ("out", "next"):
        bench.destination = bench.folder / name
        bench.run(engine=getattr(service, then)() | {"revision": "1"}, **job)
        assert [row["llm_response"] for row in bench.rows] == ["one "] * 2
    assert (service.billed.total(), set(service.prompts) - {"Hello"}) == (2, set())


def test_a_cancelled_batchs_sampled_answers_are_found_after_an_erased_row_has_left(bench, service):
    old, job = bench.write(3), {"engine": service.engine(), "sampling": {"temperature": 1}}
    bench.run(**job)
    forget(Storage(), str(bench.destination), Where.parse({"prompt": old[0]}), dry_run=False)
    bench.write(old[1:])
    bench.run(**job)
    job, service.gets_to = job | {"prompt": "Again: ${prompt}", "overwrite": True}, lambda batch: batch.size
    leave_running(bench, service, **job)
    cancel(bench)
    service.held = False
    bench.run(**job)
    assert service.billed == dict.fromkeys([*old, *(f"Again: {one}" for one in old[1:])], 1)


def test_the_command_cancel_stops_a_running_job_and_keeps_its_rows(bench, service):
    prompts, service.held = bench.write(6), True
    with bench.running(engine=service.engine(poll_seconds=0.5)) as task:
        wait_for(lambda: "The service has 1 batch" in bench.log)
        cancelled = bench.cli("cancel", bench.destination)
        assert (cancelled.returncode, task.wait(30)) == (0, 1), cancelled.stderr
    assert "Someone has cancelled" in bench.log
    assert not service.files
    service.held = False
    bench.run(engine=service.engine())
    assert_paid_once(bench, service, prompts)
    assert paid_tokens(bench) == 6 * 7


def test_a_group_needs_no_workers(bench, service):
    prompts, jobs = bench.write(600), parse_jobs(bench.job(engine=service.engine()))
    plan_ids, busy = run_until_stopped(plan_shares(jobs, {}, 2), Stop())
    run_until_stopped(finish_shares(jobs, {}, plan_ids, []), Stop())
    assert busy == []
    assert_paid_once(bench, service, prompts)
    with DAG("night") as dag:
        BatchInferenceGroup(group_id="all", workers=2, deferrable=True, **bench.job(engine=service.engine()))
    assert dag.get_task("all.finish").deferrable
