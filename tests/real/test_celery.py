"""Many workers on a cluster: CeleryExecutor, PostgreSQL, Redis and S3, watched by StatsD and OpenLineage."""

import contextlib
import json
import socket
import threading
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.storage import Storage
from tests.support.airflow import PATIENCE, Airflow
from tests.support.databases import BIN, postgres, running
from tests.support.jobs import Bench, wait_for
from tests.support.real import VENVS
from tests.support.stores import free_ports, seaweedfs

DAGS = """
from datetime import timedelta

from airflow.sdk import DAG, Asset

from airflow_llm_provider.operators import BatchInferenceGroup

job = dict(engine={engine!r}, source="s3://lake/in", source_conn_id="s3", destination_conn_id="s3")
job.update(destination="s3://lake/out", retries=2, retry_delay=timedelta(0), queue="gpu", outlets=[Asset("answers")])
for workers in (2, 3):
    with DAG(f"on_{{workers}}"):
        BatchInferenceGroup(group_id="all", workers=workers, **job)

with DAG("mishaps"):
    BatchInferenceGroup(group_id="empty", workers=2, if_empty="skip", **job | dict(source="s3://lake/none", destination="s3://lake/empty"))
    BatchInferenceGroup(group_id="broken", workers=2, max_error_rate=0, **{broken!r})
"""


@contextlib.contextmanager
def statsd():
    def listen():
        with contextlib.suppress(OSError):
            while True:
                lines.extend(listener.recv(65536).decode().splitlines())

    lines = []
    with socket.socket(type=socket.SOCK_DGRAM) as listener:
        listener.bind(("127.0.0.1", 0))
        threading.Thread(target=listen, daemon=True).start()
        yield listener.getsockname()[1], lines


def worker(airflow, name, queue):
    return airflow.service(
        "celery",
        "worker",
        "-q",
        queue,
        "-c",
        "3",
        "-H",
        name,
        "--skip-serve-logs",
        "--pid",
        f"{airflow.home}/{name}.pid",
        "--without-mingle",
        "--without-gossip",
    )


def kill(worker, fake):
    """The worker and its tasks die at once. Each engine is left to its guardian, which is its parent."""
    guardians = [psutil.Process(fake.start(number)["pid"]).parent() for number in range(fake.starts)]
    spared = {process for guardian in guardians for process in (guardian, *guardian.children(recursive=True))}
    root = psutil.Process(worker.pid)
    for process in [root, *root.children(recursive=True)]:
        if process not in spared:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cluster")
    bench, broken = Bench(folder / "good"), Bench(folder / "broken")
    broken.write(["fine"], "a.parquet")
    broken.write(["REJECT"], "b.parquet")
    broken.write(["fine too"], "c.parquet")
    database_port, redis_port = free_ports(2)
    with contextlib.ExitStack() as stack:
        store = stack.enter_context(seaweedfs(folder / "s3"))
        database = stack.enter_context(postgres(database_port))
        redis = [BIN / "redis-server", "--bind", "127.0.0.1", "--port", redis_port, "--save", ""]
        stack.enter_context(running(redis, redis_port, cwd=folder))
        statsd_port, metrics = stack.enter_context(statsd())
        lineage = folder / "lineage.jsonl"
        env = {
            "AIRFLOW__CORE__EXECUTOR": "CeleryExecutor",
            "AIRFLOW__CORE__PARALLELISM": "8",
            "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": database,
            "AIRFLOW__CELERY__BROKER_URL": f"redis://127.0.0.1:{redis_port}/0",
            "AIRFLOW__CELERY__RESULT_BACKEND": f"redis://127.0.0.1:{redis_port}/1",
            "AIRFLOW__CELERY__OPERATION_TIMEOUT": "60",
            "AIRFLOW__CELERY__SYNC_PARALLELISM": "1",
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT": "20",
            "AIRFLOW__SCHEDULER__TASK_INSTANCE_HEARTBEAT_TIMEOUT_DETECTION_INTERVAL": "2",
            "AIRFLOW__METRICS__STATSD_ON": "True",
            "AIRFLOW__METRICS__STATSD_HOST": "127.0.0.1",
            "AIRFLOW__METRICS__STATSD_PORT": str(statsd_port),
            "AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps(
                {"type": "file", "log_file_path": str(lineage), "append": True}
            ),
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "60",
            "AIRFLOW_CONN_S3": store.connection_json,
        }
        airflow = Airflow(folder / "airflow", env, VENVS / "celery/bin/python")
        airflow.write_dag("groups", DAGS.format(engine=bench.fake.engine(stubborn=True), broken=broken.job()))
        airflow.preload()
        storage = Storage(store.login)

        def upload(prompts, name):
            bench.write(prompts, name)
            storage.write(f"s3://lake/in/{name}", (bench.source / name).read_bytes())

        for name in "abcd":
            upload([*(f"{name} {number}" for number in range(20)), f"{name} WAIT"], f"{name}.parquet")

        stack.enter_context(worker(airflow, "cpu", "default"))
        with worker(airflow, "doomed", "gpu") as doomed:
            stack.enter_context(airflow.scheduler())
            first, mishaps = airflow.trigger("on_2"), airflow.trigger("mishaps")

            def journalled():
                return len([entry for entry in storage.list("s3://lake/out") if "_journal" in entry.url]) >= 2

            wait_for(lambda: doomed.poll() or len(bench.fake.requests) == 84, PATIENCE, "both workers to ask")
            assert doomed.poll() is None, (airflow.home / "celery.log").read_text()
            wait_for(journalled, what="both workers' journals")
            kill(doomed, bench.fake)
            bench.fake.assert_gone()
        bench.fake.forget()
        (bench.fake.folder / "go").touch()
        stack.enter_context(worker(airflow, "spare", "gpu"))
        assert first.settled("all.finish") == ["success"]
        yield SimpleNamespace(**locals(), asked_again=bench.fake.prompts)


def assert_same_as_one_tasks(cluster):
    urls = [entry.url for entry in cluster.storage.list("s3://lake/out")]
    assert "s3://lake/out/_SUCCESS" in urls
    parts = [pq.read_table(pa.BufferReader(cluster.storage.read(url))) for url in urls if url.endswith(".parquet")]
    alone = Bench(cluster.folder / "alone")
    (alone.fake.folder / "go").touch()
    alone.run(source=cluster.bench.source)
    assert pa.concat_tables(parts).equals(pq.read_table(alone.destination))


def test_a_killed_workers_share_is_resumed_on_another_and_the_table_is_one_tasks(cluster):
    assert [task["try_number"] for task in cluster.first.tasks("all.work")] == [2, 2]
    assert sorted(cluster.asked_again) == [f"{name} WAIT" for name in "abcd"]
    assert_same_as_one_tasks(cluster)


def test_only_the_workers_ran_on_the_gpu_queue(cluster):
    queues = [task["queue"] for name in ("plan", "work", "finish") for task in cluster.first.tasks(f"all.{name}")]
    assert queues == ["default", "gpu", "gpu", "default"]


def test_the_group_makes_one_asset_event_with_its_summary(cluster):
    (event,) = cluster.airflow.api("GET", "/assets/events?source_dag_id=on_2")["asset_events"]
    assert event["extra"] == cluster.first.xcom("all.finish")
    assert event["extra"]["rows"] == 84


def test_metrics_reach_statsd(cluster):
    wait_for(lambda: "airflow.llm.new_rows:4|c" in cluster.metrics, 10, "the count of rows")
    assert [line for line in cluster.metrics if line.startswith("airflow.llm.startup_duration:")]


def test_openlineage_learns_the_source_and_the_destination(cluster):
    def completed():
        events = map(json.loads, cluster.lineage.read_text().split("\n")[:-1])
        return [
            event for event in events if (event["job"]["name"], event["eventType"]) == ("on_2.all.finish", "COMPLETE")
        ]

    (event,) = wait_for(completed, what="the event")
    assert [(dataset["namespace"], dataset["name"]) for dataset in event["inputs"]] == [("s3://lake", "in")]
    assert [(dataset["namespace"], dataset["name"]) for dataset in event["outputs"]] == [("s3://lake", "out")]


def test_a_skipped_plan_skips_the_group(cluster):
    assert [cluster.mishaps.settled(f"empty.{name}") for name in ("plan", "work", "finish")] == [["skipped"]] * 3


def test_a_failed_worker_fails_the_group(cluster):
    assert cluster.mishaps.settled("broken.finish") == ["upstream_failed"]
    assert cluster.mishaps.settled("broken.work") == ["success", "failed"]
    assert not cluster.broken.succeeded


def test_a_rerun_with_more_workers_asks_only_for_what_is_new_and_then_for_nothing(cluster):
    fake = cluster.bench.fake
    cluster.upload(["late"], "e.parquet")
    fake.forget()
    starts = fake.starts
    for run_id, work, new_rows in (("more", "success", 1), ("nothing", "skipped", 0)):
        run = cluster.airflow.trigger("on_3", run_id)
        assert run.settled("all.finish") == ["success"]
        assert run.settled("all.work") == [work]
        assert (run.xcom("all.finish")["rows"], run.xcom("all.finish")["new_rows"]) == (85, new_rows)
        assert (fake.prompts, fake.starts) == (["late"], starts + 1)
    assert_same_as_one_tasks(cluster)
