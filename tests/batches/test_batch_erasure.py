"""`forget` on a batch job, at each stage of its life."""

import pytest

from airflow_llm_provider.checkpoint.batches import Batches
from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.storage import Storage
from tests.batches.test_batch_jobs import NUMBER
from tests.batches.test_batch_lives import cancel, leave_running, once
from tests.runs.test_forget import OTHERS, ROWS, erase, holding


@pytest.fixture
def job(bench, service):
    bench.write(ROWS)
    bench.destination = bench.folder / "lake/out"
    return {"engine": service.engine() | {"revision": "1"}, "answer_cache": str(bench.folder / "lake/cache")}


def assert_only_the_others_are_left(bench, service):
    assert (erase(lake := bench.destination.parent).not_erased, holding(lake)) == ([], [])
    bench.assert_answered(OTHERS["prompt"])
    asked = [*service.billed.elements(), *service.prompts]
    assert [asked.count(prompt) for prompt in OTHERS["prompt"]] == [1, 1, 1]


def test_rows_go_from_a_finished_job(bench, service, job):
    bench.run(**job)
    assert_only_the_others_are_left(bench, service)


def test_rows_that_are_at_the_service_go_as_the_job_finishes(bench, service, job):
    leave_running(bench, service, **job)
    assert "A service still holds" in erase(bench.destination).not_erased[0]
    service.held = False
    bench.run(**job)
    assert holding(bench.destination.parent) == []
    assert_only_the_others_are_left(bench, service)


def test_it_does_not_pass_while_the_service_holds_rows_that_have_left_the_source(bench, service, job):
    leave_running(bench, service, **job)
    bench.write(OTHERS)
    assert "A service still holds" in erase(bench.destination).not_erased[0]


def test_it_does_not_pass_while_rows_that_have_left_the_source_have_only_calls(bench, service, job):
    service.answer = lambda prompt, _: f"No JSON for {prompt}"
    once(service, "after", "DELETE", "", lambda _: setattr(service, "held", True))
    leave_running(bench, service, rounds=2, **job, response_schema=NUMBER, ask_again={"times": 1})
    service.gets_to = lambda _: 0
    cancel(bench)
    bench.write(OTHERS)
    assert "can't be searched" in erase(bench.destination).not_erased[0]


def test_it_does_not_pass_while_a_cancelled_batch_has_left_an_erased_rows_answer(bench, service, job):
    service.gets_to = lambda batch: batch.size if batch.cancelled else 1
    once(service, "after", "DELETE", "", lambda _: setattr(service, "held", True))
    leave_running(bench, service, rounds=2, **job)  # One row is in the journal, and the others are in a second batch.
    for _ in range(2):
        assert "A service still holds" in erase(bench.destination).not_erased[0]
    cancel(bench)
    assert "answers of a cancelled batch" in erase(bench.destination).not_erased[0]
    bench.run(**job)
    assert_only_the_others_are_left(bench, service)


def test_the_other_rows_keep_a_cancelled_batchs_answers_when_its_record_is_gone(bench, service, job):
    service.gets_to = lambda batch: batch.size
    leave_running(bench, service, **job)
    cancel(bench)
    batches = Batches(Destination(Storage(), str(bench.destination)))
    batches.remove(batches.all[0])  # A later try does this first, and may then be killed.
    assert "answers of a cancelled batch" in erase(bench.destination).not_erased[0]
    service.held = False
    bench.run(**job)
    assert_only_the_others_are_left(bench, service)
