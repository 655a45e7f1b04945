"""Evals, a suite and some batch runs under a real scheduler, and their reports in Chromium, from a real API server."""

import hashlib
import json
import re
import shutil
import urllib.request

import pytest
from playwright.sync_api import expect, sync_playwright

from airflow_llm_provider.evals import Eval, evaluate
from tests.support.airflow import Airflow, Run
from tests.support.clients import save_tokenizer
from tests.support.jobs import MODEL, Bench, Fake, wait_for
from tests.support.stores import moto_s3
from tests.support.suites import Nights, write_lines

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>"
DAG = """
import json, os, pathlib
from airflow.sdk import DAG, task
from airflow_llm_provider.operators import EvaluateOperator

HOME = pathlib.Path(os.environ["AIRFLOW_HOME"])

def notify(context):
    error = context["exception"]
    said = {"name": type(error).__name__, "text": str(error), "link": error.link, "verdict": error.summary["verdict"]}
    (HOME / "notified.json").write_text(json.dumps(said))

with DAG("gate"):
    @task
    def answer(run_id):
        return {"destination": str(HOME / f"{run_id}.jsonl")}

    EvaluateOperator(
        task_id="score", results=answer(), destination="EVALS/{{ run_id }}", history="EVALS",
        destination_conn_id="lake", scorer="exact", expected="gold", id_column="id",
        retries=2, on_failure_callback=notify,
    )
"""
BATCH_DAG = """
import os
from airflow.sdk import DAG
from airflow_llm_provider.operators import BatchInferenceGroup, BatchInferenceOperator

with DAG("batch"):
    BatchInferenceOperator(task_id="answer", **{answer!r})
    BatchInferenceGroup(group_id="dies", workers=1, **{dies!r})
    BatchInferenceOperator(
        task_id="retried", retries=1, retry_delay=0, on_retry_callback=lambda _: os.remove({outage!r}), **{retried!r}
    )
"""
NIGHT_DAG = """
from airflow.sdk import DAG
from airflow_llm_provider.operators import EvalSuite, EvaluateOperator

with DAG("night"):
    EvalSuite(group_id="suite", **{suite!r})
    EvaluateOperator.partial(task_id="samples", **{samples!r}).expand(alpha=[0.01])
"""
HARNESS_TASK = {
    "task": "spelling",
    "dataset_path": "json",
    "test_split": "test",
    "output_type": "generate_until",
    "doc_to_text": "Spell word {{number}}.",
    "generation_kwargs": {"until": [" "]},
    "doc_to_target": "word",
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
}
expect.set_options(timeout=60_000)


class WithUsers(Airflow):
    """Its own calls are the admin's. Each user's password is their name."""

    def __init__(self, home):
        users = {"admin": "admin", "reader": "viewer", "stranger": ""}
        (home / "passwords.json").write_text(json.dumps({name: name for name in users}))
        settings = {
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_ALL_ADMINS": "False",
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_USERS": ",".join(map(":".join, users.items())),
            "AIRFLOW__CORE__SIMPLE_AUTH_MANAGER_PASSWORDS_FILE": str(home / "passwords.json"),
        }
        super().__init__(home, settings)

    def request(self, method, path, body=None):
        def send(method, path, body, **headers):
            data = None if body is None else json.dumps(body).encode()
            request = urllib.request.Request(self.url + path, data, {"Content-Type": "application/json"} | headers)
            request.method = method
            with urllib.request.urlopen(request) as reply:
                return reply.read()

        token = json.loads(send("POST", "/auth/token", {"username": "admin", "password": "admin"}))["access_token"]
        return send(method, path, body, Authorization=f"Bearer {token}")


def batch_dag(home, store):
    answer, dies = Bench(home / "answer"), Bench(home / "dies")
    answer.write([f"review {n}" for n in range(40)])
    troubled = {3: "REJECT", 5: f"CUT SAY {MARKUP}", 8: "CUT SAY " + "long " * 300 + "needle"}
    answer.write([f"ticket {n} {troubled.get(n, '')}" for n in range(40)], "b.parquet")
    jobs = {name: {"source": f"{answer.source}/{name}.parquet", "destination": f"{home}/{name}"} for name in "ab"}
    dies.write(2)
    retried = Bench(home / "retried")
    retried.write(["fine", *(f"FLAKY {n}" for n in range(3))])
    (outage := retried.fake.folder / "outage").touch()
    return BATCH_DAG.format(
        answer={"engine": answer.fake.engine(delay=0.2, slots=4), "jobs": jobs},
        dies=dies.job(engine=dies.fake.engine(die_saying="CUDA out of memory")),
        retried=retried.job(max_attempts=1, destination=f"{store.url}/retried", destination_conn_id="lake"),
        outage=str(outage),
    )


def night_dag(home, store, url):
    """Write a suite's and an eval's earlier nights to the store, and return the Dag of the latest."""
    runtime = {"kind": "remote", "url": url}
    engine = {"kind": "vllm", "model": MODEL, "tokenizer": save_tokenizer(home / "tokenizer"), "runtime": runtime}
    nights = Nights(home, engine, {"lake": store.login})
    words = write_lines(home / "words.jsonl", [{"number": n, "word": "answer" if n % 5 else "no"} for n in range(20)])
    write_lines(home / "tasks/spelling.yaml", [HARNESS_TASK | {"dataset_kwargs": {"data_files": {"test": words}}}])

    def suite(day, wrong):
        benchmarks = [{"task": "spelling", "include_path": str(home / "tasks")}, nights.quiz("sums", range(wrong), 40)]
        places = {"destination": f"{store.url}/suites/{day}", "history": f"{store.url}/suites"}
        return {"benchmarks": benchmarks, "destination_conn_id": "lake", **places}

    def samples(day, failed):
        rows = [
            {
                "llm_row_id": f"q{n}" if n else f"q\u202e{'0' * 3000}",
                "llm_sample": sample,
                "gold": "yes",
                "topic": "late" if n < 4 else "other",
                "llm_response": None if failed(n, sample) else "yes" if n % 5 and sample < 3 else "no",
                "llm_error": {"kind": "timeout", "message": "No answer in 600 s"} if failed(n, sample) else None,
            }
            for n in range(100)
            for sample in range(4)
        ]
        places = {"destination": f"{store.url}/samples/{day}", "history": f"{store.url}/samples"}
        scoring = {"scorer": "exact", "expected": "gold", "group_by": "topic", "destination_conn_id": "lake"}
        return {"results": write_lines(home / f"samples-{day}.jsonl", rows), **places, **scoring}

    for day, wrong in {1: 0, 2: 6}.items():
        nights.run(day, **suite(day, wrong))
    evaluate(Eval(**samples(1, lambda n, sample: n == 50), as_of="2026-03-01"), nights.logins)
    baselines = {"release": f"{store.url}/suites/1", "rival": {"destination": f"{store.url}/suites/2", "gate": False}}
    return NIGHT_DAG.format(
        suite={"engine": engine, "baselines": baselines, "as_of": "2026-03-03", **suite(3, wrong=12)},
        samples={"as_of": "2026-03-02", **samples(2, lambda n, sample: n < 4 and sample < 3)},
    )


@pytest.fixture(scope="module")
def failed(tmp_path_factory):
    """The second of two nights, which regressed."""
    with moto_s3() as store, Fake(tmp_path_factory.mktemp("engine")).remote() as url:
        airflow = WithUsers(tmp_path_factory.mktemp("airflow"))
        assert airflow.cli("connections", "add", "lake", "--conn-json", store.connection_json).returncode == 0
        airflow.write_dag("gate", DAG.replace("EVALS", f"{store.url}/evals"))
        for night, wrong in {"first": 0, "second": 12}.items():
            rows = [
                {"id": f"q{n}", "gold": "yes", "llm_response": f"no{n}! {MARKUP}" if n < wrong else "yes"}
                for n in range(30)
            ]
            (airflow.home / f"{night}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        airflow.write_dag("batch", batch_dag(airflow.home, store))
        airflow.write_dag("night", night_dag(airflow.home, store, url))
        with airflow.scheduler():
            airflow.trigger("batch")
            airflow.trigger("night")
            assert airflow.trigger("gate", "first").settled("score") == ["success"]
            run = airflow.trigger("gate", "second")
            assert run.settled("score") == ["failed"]
            yield run


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        flags = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


@pytest.fixture(scope="module")
def reader(browser, failed):
    """A page on which a viewer has signed in."""
    page = browser.new_page()
    page.set_default_timeout(120_000)
    page.goto(failed.airflow.url)
    sign_in(page, "reader")
    page.wait_for_url(f"{failed.airflow.url}/")
    return page


@pytest.fixture(scope="module")
def batch(failed):
    run = Run(failed.airflow, "batch", "test")
    assert (run.settled("answer"), run.settled("dies.work")) == (["success"], ["failed"])
    return run


@pytest.fixture(scope="module")
def night(failed):
    run = Run(failed.airflow, "night", "test")
    assert (run.settled("suite.score"), run.settled("samples")) == (["failed"], ["success"])
    return run


def sign_in(page, user):
    for field in ("username", "password"):
        page.fill(f"input[name={field}]", user)
    page.click("button[type=submit]")


def link(run, task="score", query=""):
    return wait_for(lambda: run.get(f"/taskInstances/{task}/links{query}")["extra_links"].get("Report"))


def last_words(run, task):
    """What the log ends in, before Airflow's own folded group."""
    lines = [json.loads(line) for line in run.log(task).splitlines()]
    said = [line for line in lines if line["level"] == "error" or line.get("logger", "").startswith("airflow_llm")]
    return [line["error_detail"][0]["exc_value"] if "error_detail" in line else line["event"] for line in said[-3:]]


def test_a_failed_gate_is_not_retried_and_leaves_its_summary_for_xcom_and_notifiers(failed):
    assert [task["try_number"] for task in failed.tasks("score")] == [1]
    summary = failed.xcom("score")
    assert (summary["verdict"], summary["scores"]["exact"]["comparison"]["worse"]) == ("regressed", 12)
    assert json.loads(wait_for(lambda: next(failed.airflow.home.glob("notified.json"), None)).read_text()) == {
        "name": "EvalGateFailed",
        "text": f"{summary['message']} Report: {summary['report']}",
        "link": link(failed),
        "verdict": "regressed",
    }


def test_a_viewer_opens_the_report_from_the_task_and_searches_it(failed, reader, tmp_path):
    reader.goto(f"{failed.airflow.url}/dags/gate/runs/second/tasks/score/details")
    expect(button := reader.get_by_role("link", name="Report")).to_be_visible()
    reader.screenshot(path=tmp_path / "task.png")
    button.click()
    expect(reader.locator("h1")).to_contain_text("Regressed: exact fell 40.0 points")
    expect(reader.locator("article:visible")).to_have_count(12)
    reader.fill("#search", "NO11!")
    expect(reader.locator("article:visible .answer")).to_have_text(["yes", f"no11! {MARKUP}"])
    reader.screenshot(path=tmp_path / "report.png")
    assert reader.title().startswith("Regressed")
    assert reader.evaluate("origin") == "null"


def test_a_viewer_opens_a_runs_report_searches_it_and_goes_back_to_the_task(batch, reader, tmp_path):
    task = f"{batch.airflow.url}/dags/batch/runs/test/tasks/answer"
    reader.goto(f"{task}/details")
    reader.get_by_role("link", name="Report").click()
    expect(reader.locator("h1")).to_have_text("Finished with gaps: of 80 rows in 2 jobs, 1 failed and 2 were cut off.")
    expect(reader.locator("#origin")).to_contain_text("Model fake/model on VLLM 0.0.fake · Dag batch · task answer")
    reader.screenshot(path=tmp_path / "run.png", full_page=True)
    reader.get_by_label("cut off").check()
    expect(reader.locator("article:visible")).to_have_count(2)
    reader.fill("#search", "Needle")
    expect(reader.locator("article:visible h3 .text")).to_have_text(["b.parquet:8"])
    assert reader.title().startswith("Finished with gaps")
    reader.get_by_role("link", name="Open the task in Airflow").click()
    reader.wait_for_url(task)
    expect(reader.get_by_text("The report in Airflow:")).to_be_visible()
    reader.screenshot(path=tmp_path / "log.png")


def test_a_suite_opens_on_the_rows_behind_its_verdict(night, reader, tmp_path):
    reader.goto(link(night, "suite.score"))
    expect(reader.locator("h1")).to_contain_text("In sums, against release, final_number fell 30.0 points")
    reader.screenshot(path=tmp_path / "suite.png", full_page=True)
    expect(reader.locator("#overview th")).to_contain_text(["release", "rival (not gated)"])
    shown = ["100.0%", "\u221230.0", "12"]
    expect(
        reader.locator("#scores-sums td:is([data-label=release], [data-label=Change], [data-label=Worse])")
    ).to_contain_text(shown)
    expect(reader.locator("article:visible .sides > div:first-child h4")).to_contain_text(["release"] * 12)
    expect(reader.locator("#scores-sums")).to_be_visible()
    expect(reader.locator("#scores-spelling")).to_be_hidden()
    reader.get_by_role("link", name="spelling").click()
    expect(reader.locator("#scores-spelling")).to_contain_text("80.0%")
    expect(reader.locator("#scores-spelling")).to_be_visible()


def test_samples_that_failed_are_no_regression_and_can_be_listed_by_group(night, reader, tmp_path):
    reader.goto(link(night, "samples", "?map_index=0"))
    expect(reader.locator("h1")).to_contain_text("Passed: exact stayed at 58.3% (0 rows worse, 0 better)")
    expect(reader.locator("h1")).to_contain_text("left out on both sides: 12 in this run and 4 in the baseline")
    expect(reader.locator("#scores")).to_contain_text("58.3%")
    expect(reader.locator("#origin")).to_contain_text("task samples, map index 0")
    reader.screenshot(path=tmp_path / "samples.png", full_page=True)
    reader.get_by_role("link", name="other").click()
    expect(reader.locator("article:visible")).to_have_count(0)
    reader.locator("td[data-label=Failed]").get_by_role("link", name="12").click()
    expect(reader.locator("article:visible .samples")).to_contain_text(["1 wrong, 3 failed"] * 4)
    title = reader.locator("article:visible h3").first.inner_text()
    assert (title[:9], len(title) < 160) == ("q\\u202e00", True)


def test_each_trys_link_opens_its_own_report(batch, reader):
    assert batch.settled("retried", tries=2) == ["success"]
    first, second = (re.findall(r"The report in Airflow: ([^\"]+)", batch.log("retried", n))[-1] for n in (1, 2))
    for url, verdict in {first: "Failed", second: "All is well"}.items():
        reader.goto(url)
        expect(reader.locator("h1")).to_contain_text(verdict)
    assert second == link(batch, "retried")


def test_an_address_that_leads_to_no_report_gets_a_page_that_says_why(failed, reader):
    assert reader.goto(link(failed).partition("?")[0]).status == 400
    expect(reader.locator("h1")).to_contain_text("Use the Report button")
    assert reader.goto(link(failed).replace("sha256=", "sha256=0")).status == 410
    reader.get_by_role("link", name="Open the latest try's report").click()
    expect(reader.locator("h1")).to_contain_text("Regressed")


def test_logs_end_in_the_summary_or_the_cause_and_a_link(failed, batch):
    *_, summary, where = last_words(batch, "answer")
    assert summary.startswith("Finished with gaps: of 80 rows")
    assert where == f"The report in Airflow: {link(batch, 'answer')}"
    *_, hint, where = last_words(batch, "dies.work")[-1].splitlines()
    assert hint.startswith("Hint: It ran out of memory")
    assert where == f"The report in Airflow: {link(batch, 'dies.work', '?map_index=0')}"
    assert f"The report in Airflow: {link(failed)}" in last_words(failed, "score")


def test_a_visitor_on_a_dark_phone_signs_in_and_is_led_to_the_report(batch, browser, tmp_path):
    page = browser.new_page(viewport={"width": 360, "height": 740}, color_scheme="dark")
    page.set_default_timeout(120_000)
    failure = link(batch, "dies.work", "?map_index=0")
    assert page.goto(failure).status == 401
    page.screenshot(path=tmp_path / "signed-out.png")
    page.get_by_role("link", name="Sign in").click()
    sign_in(page, "reader")
    expect(page.locator("h1")).to_have_text("Failed: 0 of 2 rows have a saved result.")
    for name, url in {"failed": failure, "gaps": link(batch, "answer")}.items():
        page.goto(url)
        page.screenshot(path=tmp_path / f"{name}.png", full_page=True)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(18, 22, 29)"


def test_a_user_who_may_not_read_the_dag_sees_nothing_of_its_reports(failed, batch, night, browser):
    page = browser.new_page()
    page.set_default_timeout(120_000)
    page.goto(link(failed))
    page.get_by_role("link", name="Sign in").click()
    sign_in(page, "stranger")
    page.wait_for_url(link(failed))
    for url in (
        link(failed),
        link(batch, "answer"),
        link(night, "suite.score"),
        link(night, "samples", "?map_index=0"),
    ):
        assert page.goto(url).status == 403
        assert page.inner_text("h1").startswith("Sign in to Airflow as a user who may read this Dag")


def test_an_edited_xcom_fetches_no_other_file_and_runs_no_script(failed, reader, tmp_path):
    def opened(**pointer):
        path = "/dags/gate/dagRuns/first/taskInstances/score/xcomEntries/report"
        failed.airflow.api("PATCH", path, {"value": pointer})
        return reader.goto(link(failed).replace("second", "first").partition("&sha256")[0])

    known, content = failed.xcom("score", "report"), f"<title>private</title>{MARKUP}".encode()
    digest = hashlib.sha256(content).hexdigest()
    for name in ("_report.html", "private.txt"):
        (tmp_path / name).write_bytes(content)
    for pointer in (
        known | {"url": known["url"].replace("second", "first")},
        known | {"url": str(tmp_path / "_report.html"), "conn_id": None},
        {"url": str(tmp_path / "private.txt"), "conn_id": None, "sha256": digest},
        {"url": str(tmp_path / "_report.html"), "conn_id": None},
    ):
        assert opened(**pointer).status == 404
    assert opened(url=str(tmp_path / "_report.html"), conn_id=None, sha256=digest).status == 200
    assert reader.title() == "private"


def test_the_report_names_its_dag_and_task_and_links_back(failed, reader):
    reader.goto(link(failed))
    expect(reader.locator("#origin")).to_contain_text("Dag gate · task score")
    reader.get_by_role("link", name="Open the task in Airflow").click()
    expect(reader.get_by_role("heading", name="score")).to_be_visible()


@pytest.fixture(scope="module")
def long_answers(tmp_path_factory):
    """The report of a night on which every row got worse. One answer holds a rare word deep inside."""
    folder, filler = tmp_path_factory.mktemp("report"), "and so on " * 2000
    before = ["yes", "yes", "yes", f"{filler} The answer is yes"]
    after = ["no", f"{filler} zebra {filler}", "That is wrong.", f"{filler} The answer is no"]
    for day, answers in {1: before, 2: after}.items():
        rows = [{"llm_row_id": n, "gold": "yes", "llm_response": text} for n, text in enumerate(answers)]
        spec = {"results": write_lines(folder / f"{day}.jsonl", rows), "scorer": "exact", "expected": "gold"}
        spec |= {"destination": folder / f"evals/{day}", "history": folder / "evals", "as_of": f"2026-03-0{day}"}
        evaluate(Eval.parse(spec | {"on_regression": "warn"}))
    return (folder / "evals/2/_report.html").as_uri()


@pytest.mark.parametrize(("word", "row"), [("wrong", "2"), ("zebra", "1")])
def test_a_search_finds_the_rows_own_words_and_holds_after_back(browser, long_answers, word, row):
    page = browser.new_page()
    page.goto(long_answers)
    page.fill("#search", word)
    expect(page.locator("article:visible h3 .text")).to_have_text([row])
    page.goto(long_answers.replace("/2/", "/1/"))
    page.go_back()
    expect(page.locator("#search")).to_have_value(word)
    expect(page.locator("article:visible h3 .text")).to_have_text([row])


def test_two_long_answers_open_where_they_differ(browser, long_answers):
    page = browser.new_page()
    page.goto(long_answers)
    answers = page.locator("article").last.locator(".answer:visible")
    expect(answers).to_contain_text(["The answer is yes", "The answer is no"])
    assert max(map(len, answers.all_inner_texts())) < 120


@pytest.mark.parametrize("width", [360, 1024])
def test_no_column_is_out_of_sight_and_no_label_is_tiny(browser, long_answers, width):
    page = browser.new_page(viewport={"width": width, "height": 800})
    page.goto(long_answers)
    assert max(cell.bounding_box()["x"] + cell.bounding_box()["width"] for cell in page.locator("td").all()) <= width
    assert min(label.bounding_box()["height"] for label in page.locator("svg text").all()) >= 12
