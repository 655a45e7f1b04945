"""A run's report: what it says, that it agrees with the results, and that its advice works."""

import contextlib
import html
import json
import logging
import re
from dataclasses import replace
from pathlib import Path

import pytest

from airflow_llm_provider.errors import EngineError, JobsFailed, Paused, TooManyErrors, WouldMixResults
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import run
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import RunInfo
from tests.support.fake_engine import answer_to
from tests.support.jobs import MODEL, Fake, wait_for

SCHEMA = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}


class Page:
    def __init__(self, path):
        self.source = Path(path).read_text()
        self.text = words(self.source.partition("<main>")[2].partition("</main>")[0])
        (self.headline,), self.cards, self.pasted = self.all("h1"), self.all("article"), self.all("code")

    def all(self, tag):
        return [words(inner) for inner in re.findall(rf"<{tag}\b[^>]*>(.*?)</{tag}>", self.source, re.DOTALL)]


def words(markup):
    return " ".join(html.unescape(re.sub("<[^>]*>", " ", markup)).split())


def latest(bench):
    return Page(bench.destination / "_report.html")


def logged_report(caplog):
    return Page(caplog.messages[-1].rpartition(" Report: ")[2])


def arguments(pasted):
    return eval(f"dict({pasted})")


@pytest.fixture(autouse=True)
def _with_info(caplog):
    caplog.set_level(logging.INFO, "airflow_llm_provider")


@pytest.fixture(scope="module")
def server(tmp_path_factory):

    fake = Fake(tmp_path_factory.mktemp("fake"))
    with fake.remote() as url:
        yield fake, {"kind": "vllm", "model": MODEL, "runtime": {"kind": "remote", "url": url}}


@pytest.fixture
def job(bench, server):
    """Runs on one server for all tests, which spares each run the engine's start."""
    own, (bench.fake, engine) = bench.fake, server

    def run_job(**given):
        bench.fake.forget()
        return bench.run(engine=engine, **given)

    yield run_job
    (bench.fake.folder / "go").unlink(missing_ok=True)
    bench.fake = own


def test_it_lists_every_failed_and_cut_off_row_with_its_prompt(bench, job, caplog):
    prompts = [f"row {n} " + ("REJECT" if n % 100 == 7 else "CUT" if n % 5 == 0 else "") for n in range(300)]
    bench.write([*prompts, None, "row 1 "])
    job(system="Be brief.", max_error_rate=0.1)
    page = logged_report(caplog)
    assert page.headline == latest(bench).headline == "Finished with gaps: of 302 rows, 4 failed and 60 were cut off."
    assert caplog.messages[-1].startswith(page.headline)
    troubled = {row["llm_row_id"] for row in bench.rows if row["llm_error"] or row["llm_finish_reason"] == "length"}
    assert sorted(card.split()[0] for card in page.cards) == sorted(troubled)
    assert "a.parquet:207 rejected system Be brief. user row 207 REJECT error rejected: " in page.text
    assert "a.parquet:1 system Be brief. user row 1 answer " + answer_to(f"Be brief.\n{prompts[1]}") in page.text
    assert "1 request shared the answer of a duplicate" in page.text
    assert "up to 8 238 9 to 16 0" in page.text
    assert "513 to 1,024 0 cut off 60 max_tokens is 1,024" in page.text


def test_a_rare_kind_is_listed_beside_one_that_fills_the_list(bench, job):
    bench.source.mkdir()
    (bench.source / "a.csv").write_text("\n".join(["prompt", *["CUT"] * 600, "the last one REJECT"]))
    job()
    page = latest(bench)
    assert len(page.cards) == 501
    assert page.cards[0].startswith("a.csv:600 rejected user the last one REJECT")
    assert "holds and searches 500 of the 600 rows of the kind cut off" in page.text


def test_its_advice_for_cut_off_and_invalid_answers_asks_only_for_those_and_mends_them(bench, job, caplog):
    fine, cut, invalid = 'SAY {"n": 1}', 'NEEDS=30 SAY {"n": 2}', "SAY nothing"
    bench.write([fine, cut, invalid])
    given = {"response_schema": SCHEMA, "sampling": {"max_tokens": 10}, "max_error_rate": 1}
    for most in (20, 40):
        job(**given)
        (pasted,) = latest(bench).pasted
        assert pasted in caplog.text
        given |= arguments(pasted)
        assert given["ask_again"]["sampling"] == {"max_tokens": most}
    summary = job(**given)
    assert summary["cut_off"] == 0
    assert bench.rows[1]["llm_parsed"] == {"n": 2}
    assert fine not in bench.fake.prompts
    assert any(prompt.startswith(invalid) and "corrected" in prompt for prompt in bench.fake.prompts)


def test_its_advice_mends_an_invalid_answer_of_a_run_that_failed(bench, job):
    # The fake engine repeats the last ECHO that it is sent, and the hint quotes this one from the schema.
    schema = {**SCHEMA, "properties": {"n": {"enum": [1, "ECHO={}"]}}, "required": []}
    bench.write(['SAY {"n": 1}', 'SLOW=0.3 ECHO={"n": 2}', 'SLOW=0.6 ECHO={"n": 3}'])
    with pytest.raises(TooManyErrors):
        job(response_schema=schema)
    assert job(response_schema=schema, **arguments(*latest(bench).pasted))["failed"] == 0
    assert [row["llm_response"] for row in bench.rows] == ['{"n": 1}', "{}", "{}"]
    assert ["corrected" in prompt for prompt in bench.fake.prompts] == [True, True]


@pytest.mark.parametrize("bad", [None, "TOO_LONG", "REJECT"])
def test_its_advice_to_mend_the_source_asks_only_for_the_mended_row(bench, job, bad):
    bench.write(["one", bad])
    job()
    (pasted,) = latest(bench).pasted
    mended = bench.write(["one", "two"])
    job(**arguments(pasted))
    bench.assert_answered(mended)
    assert bench.fake.prompts == ["two"]
    assert latest(bench).headline == "All is well: 2 of 2 rows have an answer, and none was cut off."


def test_its_advice_for_a_slow_row_and_for_an_outage_mends_them(bench, job):
    prompts = bench.write(["one", "WAIT", "FLAKY"])
    (outage := bench.fake.folder / "outage").touch()
    job(row_timeout=1, max_attempts=1, max_error_rate=1)
    outage.unlink()
    assert bench.errors == {1: "timeout", 2: "unavailable"}
    assert "run the job again as it is" in latest(bench).text
    assert latest(bench).pasted == ["row_timeout=2"]
    (bench.fake.folder / "go").touch()
    job(**arguments(*latest(bench).pasted))
    bench.assert_answered(prompts)
    assert sorted(bench.fake.prompts) == sorted(prompts[1:])


def test_its_advice_for_a_steps_function_pays_for_no_call_again(bench, job):
    async def broken(row, llm):
        return str(1 // len((await llm(row["prompt"])).text.strip("x")))

    async def mended(row, llm):
        return (await llm(row["prompt"])).text

    bench.write(["SAY y", "SAY x"])
    job(steps=broken)
    assert latest(bench).cards[0].startswith("a.parquet:1 step_failed prompt SAY x error")
    assert job(steps=mended, **arguments(*latest(bench).pasted))["failed"] == 0
    assert bench.fake.prompts == []


def test_its_advice_names_one_overwrite_and_its_chart_adds_no_lengths_up(bench, job):
    bench.write(["one", "NEEDS=30 two", "NEEDS=99 three", None], "\u202e" + "x" * 200 + ".parquet")
    job(sampling={"max_tokens": 10}, ask_again={"when": ["length"], "sampling": {"max_tokens": 40}}, max_error_rate=1)
    page = latest(bench)
    assert re.findall(r"overwrite=\S+", page.text) == ["overwrite=True"] * 2
    assert "asked again 1 cut off 1" in page.text
    assert "the median has 2 and the longest 2" in page.text
    assert re.findall(r'href="#rows" [^>]*data-kind="(\w+)"', page.source) == ["invalid_input", "cut_off"]
    assert page.cards[0].startswith("\\u202e" + "x" * 59 + " [...] ")


def test_each_try_has_its_own_report_which_counts_from_the_clear_and_tells_of_a_killed_try(bench, server):
    def report(run_id, number, **given):
        written, task = [], {"dag_id": "night", "dag_run_id": "first", "task_id": "answer", "map_index": 3}
        info = replace(RunInfo.new(), id=run_id, try_number=number, on_report=written.append, **task)
        with contextlib.suppress(Paused):
            run_until_stopped(
                run(parse_jobs(bench.job(engine=engine, max_concurrency=1, **given)), {}, info=info), Stop()
            )
        return written[0].url

    engine = server[1] | {"price": {"input": 1e5, "output": 1e5}}
    bench.write(20)
    first = report("before", 1)
    second = report("cleared", 2, system="Be brief.", overwrite=True, token_budget=30)
    (record,) = (bench.destination / "_runs/cleared").glob("try-*.json")
    record.write_text(record.read_text().replace('"state":"paused"', '"state":"running"'))
    page = Page(report("cleared", 3, system="Be brief."))
    assert first.endswith("/_runs/before/answer-3/try-1/_report.html")
    assert Page(second).headline.startswith("Paused")
    assert "task answer · map index 3 · try 3" in page.text
    assert "Try 2 was killed at about" in page.text
    assert [row.split(" 20")[0] for row in page.all("tr")[1:]][:4] == ["Before the clear", "Try 2", "Try 3", "This run"]
    tokens = sum(json.loads(file.read_text())["stats"]["paid_tokens"] for file in record.parent.glob("try-*.json"))
    assert f"Cost of this run {tokens / 10:.2f}" in page.text


def test_each_run_keeps_its_report_and_the_latest_agrees_with_the_parquet(bench, job, caplog):
    bench.write(40)
    bench.write([*(f"b {n}" for n in range(24)), "REJECT"], "b.parquet")
    job()
    first = caplog.messages[-1].rpartition(" Report: ")[2]
    (bench.source / "b.parquet").unlink()
    job(overwrite="inputs")
    page = latest(bench)
    assert (page.headline, page.cards) == ("All is well: 40 of 40 rows have an answer, and none was cut off.", [])
    assert "New in this run 0" in page.text
    assert "Examples a.parquet:0 prompt a.parquet row 0 answer" in page.text
    assert "This run 0 " in page.text
    assert "All runs 65 " in page.text
    assert Page(first).headline == "Finished with gaps: of 65 rows, 1 failed."
    with pytest.raises(WouldMixResults):
        job(sampling={"temperature": 1})
    assert latest(bench).source == page.source


def test_it_covers_every_job_and_a_destination_shows_only_its_own(bench, job, caplog):
    bench.write(["one", "two"])
    jobs = {
        name: {"destination": f"{bench.destination}/{name}", "prompt": name + " ${prompt}"} for name in ("a", "REJECT")
    }
    with pytest.raises(JobsFailed):
        job(jobs=jobs)
    page = logged_report(caplog)
    assert page.headline.startswith("Failed: 1 of the jobs didn't finish, and 4 of 4 rows in 2 jobs have a saved")
    assert [summary.split(":")[0] for summary in page.all("summary")] == ["REJECT · Failed", "a · All is well"]
    assert [card.split()[0] for card in page.cards] == ["REJECT"] * 2
    assert "REJECT" not in Page(bench.destination / "a/_report.html").text


def test_a_failed_run_counts_and_lists_the_rows_that_are_only_in_the_journal(bench, job):
    prompts = bench.write(["a CUT", "b", "c FLAKY SLOW=0.3", "d FLAKY SLOW=0.6", "e WAIT"])
    (outage := bench.fake.folder / "outage").touch()
    with pytest.raises(TooManyErrors):
        job(max_attempts=1)
    outage.unlink()
    page = latest(bench)
    assert page.headline == "Failed: 4 of 5 rows have a saved result, of which 2 failed and 1 was cut off."
    assert "2 of 5 rows have failed" in page.all("pre")[0]
    assert "The Parquet files hold 0 of these rows, and the journal holds 4" in page.text
    assert [prompts[number] in card for number, card in zip((2, 3, 0), page.cards, strict=True)] == [True] * 3


def test_a_page_has_one_count_of_failures(bench, job):
    bench.write(["one", *(f"REJECT {number}" for number in range(40))])
    with pytest.raises(TooManyErrors):
        job()
    page = latest(bench)
    counts = re.findall(
        r"of which (\d+) failed|(\d+) of 41 rows have failed|(\d+) rejected(?:,| See)|Failed (\d+)", page.text
    )
    assert (len(counts), {"".join(found) for found in counts}) == (5, {str(len(page.cards))})


def test_a_paused_run_says_how_far_it_got(bench, job):
    bench.write(50)
    with pytest.raises(Paused) as paused:
        job(token_budget=20, max_concurrency=1)
    page, left = latest(bench), paused.value.summary[0]["rows_left"]
    assert page.headline == f"Paused: {50 - left} of 50 rows have a saved result."
    assert f"Rows left {left} " in page.text
    assert "has paused at" in page.all("pre")[0]


def test_an_engine_that_dies_at_its_start_leaves_a_report_with_the_cause(bench):
    bench.write(3)
    with pytest.raises(EngineError):
        bench.run(engine=bench.fake.engine(die_saying="CUDA out of memory"))
    assert latest(bench).headline == "Failed: 0 of 3 rows have a saved result."
    assert "Hint: It ran out of memory" in latest(bench).all("pre")[0]
    status = bench.cli("status", "out", "later", "out/").stdout
    assert "Not finished: its last try failed" in status
    assert status.endswith("All 2 jobs together: 0 of 3 rows (0%), without 1 not yet begun\n")


def test_a_run_that_is_told_to_stop_spends_no_time_on_a_report_and_leaves_none_out_of_date(bench, server, job):
    fake, engine = server
    bench.write(["one"])
    job()
    bench.write(["now WAIT"], "b.parquet")
    with bench.running(engine=engine) as task:
        wait_for(lambda: "now WAIT" in fake.prompts)
        task.terminate()
        assert task.wait(30) == 143
    assert [path.parent.parent.name for path in bench.destination.rglob("_report.html")] == ["_runs"]


def test_text_stays_text_and_what_keep_columns_leaves_out_stays_out(bench, job):
    markup = "</div><script>alert(1)</script>"
    bench.write({markup: [markup], "prompt": [f"a secret CUT SAY {markup}"]}, "<b>.parquet")
    job(keep_columns=[markup], preview=1)
    page = Page(bench.destination / "_preview/_report.html")
    assert page.headline.startswith("Finished with gaps (a preview)")
    assert page.cards == [f"<b>.parquet:0 cut off {markup} {markup} answer {markup}"]
    assert (page.source.count("<script"), page.source.count("secret")) == (1, 0)
