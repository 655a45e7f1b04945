"""Tasks under a real scheduler. One scheduler runs all the cases side by side, and each test looks at its own."""

import json
import os
import re
import signal
import time
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.threads import in_thread
from tests.support.airflow import PATIENCE, Airflow, Run
from tests.support.databases import postgres
from tests.support.jobs import MODEL, Bench, wait_for
from tests.support.stores import free_ports

TIMEOUT = 60
WAYS = ("timeout", "exception", "SIGTERM", "SIGINT", "SIGKILL", "mark_failed", "clear")
DEATHS = [f"{way}_{phase}" for way in WAYS for phase in ("serving", "loading")]
SECRETS = {
    "hub": "hf_a_secret_token",
    "key": "a-secret-api-key",
    "header": "a-secret-header",
    "other": "not-for-engines",
}

DAGS = f"""
import os, sys, time
from datetime import timedelta
from pathlib import Path

from airflow.sdk import DAG, Asset, task

from airflow_llm_provider.engines import VLLM, OpenAICompatible
from airflow_llm_provider.hooks import EngineHook
from airflow_llm_provider.operators import BatchInferenceOperator
from airflow_llm_provider.runtimes import Process, Remote

CASES = Path(os.environ["AIRFLOW_HOME"], "cases")
RETRY = dict(retries=1, retry_delay=timedelta(0))


def engine(case, behaviour='"stubborn": true', model={MODEL!r}, **options):
    env = dict(FAKE_ENGINE='{{"folder": "%s/%s/fake", %s }}' % (CASES, case, behaviour))
    command = [sys.executable, os.environ["PYTHONPATH"] + "/tests/support/fake_engine.py"]
    return VLLM(model=model, runtime=Process(command=command, env=env), **options)


def job(case, **arguments):
    folders = dict(source=f"{{CASES}}/{{case}}/in", destination=f"{{CASES}}/{{case}}/out")
    return dict(task_id=case, engine=engine(case), **folders) | arguments


def announce(context):
    # A later try waits until the test has seen what the first one left.
    folder = CASES / context["ti"].task_id
    while context["ti"].try_number > 1 and not (folder / "fake/go").exists():
        time.sleep(0.2)
    (folder / "pid").write_text(str(os.getpid()))


with DAG("deaths", max_active_tasks=99, default_args=dict(pre_execute=announce)):
    for case in {DEATHS}:
        options = dict(RETRY, max_attempts=1, max_error_rate=0)
        if case == "exception_loading":
            options = dict(engine=engine(case, '"stubborn": true, "die_saying": "CUDA out of memory"'))
        elif case.endswith("loading"):
            slow = '"stubborn": true, "load_seconds": {{{{ 600 if ti.try_number == 1 else 0 }}}}'
            options = dict(engine=engine(case, slow))
        if case.startswith("timeout"):
            options.update(execution_timeout=timedelta(seconds={TIMEOUT}), priority_weight=100)
        BatchInferenceOperator(**job(case, **options))

    @task
    def own_task():
        with EngineHook(engine("own_task")).serve() as server:
            try:
                server.generate(["WAIT"])
            except Exception:
                pass

    own_task()

with DAG("features", max_active_tasks=99):
    first = BatchInferenceOperator(
        **job("first", engine=engine("first", hf_conn_id="hub"), column_prefix="first_", outlets=[Asset("answers")])
    )
    BatchInferenceOperator(**job("second", source=first.output, prompt="SAY again ${{first_response}}"))
    BatchInferenceOperator(**job("preview", preview=1, outlets=[Asset("answers")]))
    BatchInferenceOperator(**job("remote", engine=OpenAICompatible(model={MODEL!r}, runtime=Remote(conn_id="server"))))
    BatchInferenceOperator(**job("invalid", prompt="${{promt}}", **RETRY))
    BatchInferenceOperator(**job("mixing", sampling=dict(temperature=1), **RETRY))
    BatchInferenceOperator(**job("empty", if_empty="skip"))

    by_engine = job("by_engine", destination=f"{{CASES}}/by_engine/out/{{{{{{{{ ti.map_index }}}}}}}}")
    del by_engine["engine"]
    engines = [engine("by_engine", model=name + "-{{{{ ti.map_index }}}}") for name in ("fake/a", "fake/b")]
    BatchInferenceOperator.partial(**by_engine).expand(engine=engines)

    @task
    def sources():
        top = CASES / "by_source"
        return [dict(source=f"{{top}}/in/{{name}}.parquet", destination=f"{{top}}/{{name}}") for name in "ab"]

    BatchInferenceOperator.partial(task_id="by_source", engine=engine("by_source")).expand_kwargs(sources())

    @task
    def checkpoint():
        return "fake/last-night"

    BatchInferenceOperator(**job("by_output", engine=engine("by_output", model=checkpoint())))

with DAG("downstream", schedule=[Asset("answers")]):

    @task
    def read(triggering_asset_events=None):
        return [event.extra for event in triggering_asset_events[Asset("answers")]]

    read()
"""


class Night:
    def __init__(self, airflow):
        self.airflow = airflow
        airflow.write_dag("night", DAGS)
        airflow.preload()
        for case in DEATHS:
            self.bench(case).write(self.prompts(case))
        (self.bench("exception_serving").fake.folder / "outage").touch()
        for case in ("first", "preview", "remote", "invalid", "mixing", "by_engine", "by_source", "by_output"):
            self.bench(case).write(["one", "two"])
        for case in ("second", "own_task"):
            self.bench(case)
        self.bench("by_source").write(["three"], "b.parquet")
        self.bench("mixing").run()

    def bench(self, case):
        return Bench(self.airflow.home / "cases" / case)

    def prompts(self, case):
        return [*(f"row {number}" for number in range(5)), "FLAKY SLOW=2" if "exception" in case else "WAIT"]

    def begin(self, server):
        extra = json.dumps({"headers": {"X-Team": SECRETS["header"]}})
        for connection in (
            {"connection_id": "hub", "conn_type": "generic", "password": SECRETS["hub"]},
            {"connection_id": "server", "conn_type": "llm", "host": server, "password": SECRETS["key"], "extra": extra},
        ):
            self.airflow.api("POST", "/connections", connection)
        self.deaths, self.features = self.airflow.trigger("deaths"), self.airflow.trigger("features")
        self.outcomes = {case: in_thread(self.die, case) for case in DEATHS}
        self.outcomes["own_task"] = in_thread(self.stop_own_task)

    def pid(self, case):
        return int((self.bench(case).folder / "pid").read_text())

    def die(self, case):
        """Ends the task, and returns what its first try left."""
        bench, run, (way, phase) = self.bench(case), self.deaths, case.rsplit("_", 1)
        wait_for((bench.fake.folder / "loading").exists, PATIENCE, "the engine to load")
        if phase == "serving":
            wait_for(lambda: len(bench.fake.requests) == 6, what="the requests")
        if phase == "serving" and way != "exception":
            wait_for(lambda: list(bench.destination.glob("_journal/*.msgpack")), what="the journal")
        if way != "exception":
            assert len(bench.fake.survivors) == 3
        if way == "exception":
            wait_for(lambda: "Task failed" in run.log(case), what="the failure")
        elif way == "timeout":
            time.sleep(max(0, (bench.folder / "pid").stat().st_mtime + TIMEOUT - time.time()))
        elif way == "mark_failed":
            self.airflow.api("PATCH", f"{run.path}/taskInstances/{case}", {"new_state": "failed"})
        elif way == "clear":
            run.clear(case)
        else:
            os.kill(self.pid(case), signal.Signals[way])
        bench.fake.assert_gone()
        if way == "mark_failed" and phase == "serving":
            assert run.settled(case) == ["failed"]
            run.clear(case)
        if again := phase == "serving" or way == "clear":
            wait_for(lambda: run.log(case, attempt=2), PATIENCE, "the second try")
        left = {"succeeded": bench.succeeded, "starts": bench.fake.starts}
        bench.fake.forget()
        (bench.fake.folder / "outage").unlink(missing_ok=True)
        (bench.fake.folder / "go").touch()
        return left, run.settled(case, tries=2 if again else 1)

    def stop_own_task(self):
        fake = self.bench("own_task").fake
        wait_for(lambda: fake.requests, PATIENCE, "the request")
        os.kill(self.pid("own_task"), signal.SIGTERM)
        fake.assert_gone()
        return self.deaths.settled("own_task")


@pytest.fixture(scope="module")
def database():
    """On SQLite, requests that come at once can lock each other out of the API server."""
    with postgres(*free_ports(1)) as address:
        yield address


@pytest.fixture(scope="module")
def night(tmp_path_factory, database):
    env = {
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database,
        "AIRFLOW__CORE__PARALLELISM": "7",
        "AIRFLOW_CONN_OTHER": json.dumps({"conn_type": "generic", "password": SECRETS["other"]}),
    }
    airflow = Airflow(tmp_path_factory.mktemp("airflow"), env)
    night = Night(airflow)
    with night.bench("remote").fake.remote(key=SECRETS["key"]) as server, airflow.scheduler():
        night.begin(server)
        yield night


@pytest.mark.parametrize("way", WAYS)
def test_a_task_that_dies_while_serving_leaves_no_process_and_resumes(night, way):
    case = f"{way}_serving"
    assert night.outcomes[case].result() == ({"succeeded": False, "starts": 1}, ["success"])
    bench, prompts = night.bench(case), night.prompts(case)
    assert bench.fake.prompts == prompts[-1:]
    bench.assert_answered(prompts)
    bench.fake.assert_gone()


@pytest.mark.parametrize("way", WAYS)
def test_a_task_that_dies_while_loading_leaves_no_process(night, way):
    state = "success" if way == "clear" else "failed"
    assert night.outcomes[f"{way}_loading"].result() == ({"succeeded": False, "starts": 1}, [state])


def test_an_own_task_that_swallows_a_sigterm_fails_and_leaves_no_process(night):
    assert night.outcomes["own_task"].result() == ["failed"]


def test_the_log_has_the_engines_lines_the_progress_and_the_summary(night):
    night.outcomes["timeout_serving"].result()
    assert "[vllm] fake engine is loading" in night.deaths.log("timeout_serving")
    assert re.search(r"5 of 6 rows \(83%\), 0 failed, .* 1 in flight", night.deaths.log("timeout_serving"))
    assert "Done: 6 rows (1 new)" in night.deaths.log("timeout_serving", attempt=2)


def test_a_failed_tasks_first_error_gives_the_cause(night):
    night.outcomes["exception_loading"].result()
    lines = map(json.loads, night.deaths.log("exception_loading").splitlines())
    errors = [line["event"] for line in lines if line["level"] == "error"]
    assert "CUDA out of memory" in errors[0]
    assert errors[1:] == ["Task failed with exception"]


@pytest.mark.parametrize(("case", "message"), [("invalid", "Did you mean 'prompt'"), ("mixing", "overwrite=True")])
def test_what_a_retry_cant_cure_is_not_retried(night, case, message):
    assert night.features.settled(case) == ["failed"]
    assert night.features.tasks(case)[0]["try_number"] == 1
    assert message in night.features.log(case)


def test_a_night_without_rows_can_be_skipped(night):
    assert night.features.settled("empty") == ["skipped"]


def test_the_engine_gets_its_token_and_nothing_of_airflows(night):
    assert night.features.settled("first") == ["success"]
    env = night.bench("first").fake.start()["env"]
    assert env.pop("HF_TOKEN") == SECRETS["hub"]
    assert not [name for name in env if "AIRFLOW" in name]
    assert not [secret for secret in SECRETS.values() if secret in json.dumps(env)]
    night.bench("first").fake.assert_gone()


def test_no_secret_reaches_a_log_an_xcom_the_rendered_fields_or_the_results(night):
    run = night.features
    for case in ("first", "remote"):
        assert run.settled(case) == ["success"]
        fields = run.get(f"/taskInstances/{case}")["rendered_fields"]
        assert MODEL in str(fields["engine"])
        stored = [path.read_text(errors="replace") for path in night.bench(case).destination.glob("_*.*")]
        shown = json.dumps([run.log(case), run.xcom(case), run.xcom(case, "report"), fields, stored])
        secrets = [*SECRETS.values(), night.bench("first").fake.start()["env"]["VLLM_API_KEY"]]
        assert not [secret for secret in secrets if secret in shown]


def test_the_connection_type_has_a_form_and_reaches_a_remote_engine(night):
    (form,) = (
        hook
        for hook in json.loads(night.airflow.request("GET", "/ui/connections/hook_meta"))
        if hook["connection_type"] == "llm"
    )
    assert form["hook_name"] == "LLM server"
    assert form["standard_fields"]["password"]["title"] == "API key"
    assert form["standard_fields"]["login"]["hidden"]
    assert list(form["extra_fields"]) == ["headers", "secret_headers"]
    assert night.features.settled("remote") == ["success"]
    night.bench("remote").assert_answered(["one", "two"])


def test_one_tasks_output_is_the_next_ones_source(night):
    assert night.features.settled("second") == ["success"]
    rows = night.bench("second").rows
    assert [row["llm_response"] for row in rows] == [f"again {row['first_response']}" for row in rows]
    assert [row["prompt"] for row in rows] == ["one", "two"]


def test_tasks_map_over_engines_and_models(night):
    assert night.features.settled("by_engine") == ["success"] * 2
    manifests = sorted(night.bench("by_engine").destination.glob("*/_manifest.json"))
    assert [json.loads(path.read_text())["model"] for path in manifests] == ["fake/a-0", "fake/b-1"]


def test_tasks_map_over_sources_that_another_task_finds(night):
    assert night.features.settled("by_source") == ["success"] * 2
    tables = [pq.read_table(night.bench("by_source").folder / name) for name in "ab"]
    assert [table["prompt"].to_pylist() for table in tables] == [["one", "two"], ["three"]]


def test_the_model_can_be_another_tasks_output(night):
    assert night.features.settled("by_output") == ["success"]
    assert night.features.xcom("by_output")["model"] == "fake/last-night"


def test_results_trigger_a_downstream_dag_with_their_summary_and_a_preview_doesnt(night):
    assert night.features.settled("first") == night.features.settled("preview") == ["success"]
    events = night.airflow.api("GET", "/assets/events")["asset_events"]
    assert [event["source_task_id"] for event in events] == ["first"]
    (triggered,) = wait_for(lambda: night.airflow.api("GET", "/dags/downstream/dagRuns")["dag_runs"])
    run = Run(night.airflow, "downstream", triggered["dag_run_id"].replace("+", "%2B"))
    assert run.settled("read") == ["success"]
    assert run.xcom("read") == [night.features.xcom("first")]


def test_the_task_links_to_its_report(night):
    assert night.features.settled("first") == ["success"]
    link = wait_for(lambda: night.features.get("/taskInstances/first/links")["extra_links"].get("Report"))
    page = night.airflow.request("GET", link.removeprefix(night.airflow.url))
    (own,) = night.bench("first").destination.glob("_runs/*/first/try-1/_report.html")
    assert page == own.read_bytes()
    assert f"The report in Airflow: {link}" in night.features.log("first")


def test_the_report_of_a_task_that_was_cleared_has_both_its_tries(night):
    night.outcomes["clear_serving"].result()
    page = Path(night.deaths.xcom("clear_serving", "report")["url"]).read_text()
    assert re.findall(r'"New rows">(\d+)', page) == ["5", "1", "6"]


def test_the_command_line_finds_a_connection_in_the_database(night, database, monkeypatch):
    bench = night.bench("command_line")
    prompts = bench.write(2)
    monkeypatch.setenv("AIRFLOW_HOME", str(night.airflow.home))
    monkeypatch.setenv("AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", database)
    engine = {"kind": "openai", "model": MODEL, "runtime": {"kind": "remote", "conn_id": "server"}}
    done = bench.cli("run", bench.job_file(engine=engine))
    assert done.returncode == 0, done.stderr
    bench.assert_answered(prompts)
