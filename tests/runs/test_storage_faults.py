import random
import resource
import subprocess
import threading

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_llm_provider.errors import StorageError
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage
from tests.support.fake_engine import answer_to
from tests.support.jobs import CLI, wait_for
from tests.support.stores import fault_proxy, moto_s3


@pytest.fixture(scope="module")
def s3():
    with moto_s3() as store:
        yield store


class OnS3:
    def __init__(self, bench, s3, proxy):
        self.bench, self.proxy, self.storage = bench, proxy, Storage(s3.login)
        self.url = f"{s3.url}/{bench.folder.name}"

    def run(self, **arguments):
        return self.bench.run(
            {"s3": self.proxy.store.login}, destination=self.url, destination_conn_id="s3", **arguments
        )

    def start(self, **arguments):
        self.outcome = []

        def attempt():
            try:
                self.outcome.append(self.run(**arguments))
            except StorageError as error:
                self.outcome.append(error)

        threading.Thread(target=attempt, daemon=True).start()

    @property
    def parts(self):
        return [entry for entry in self.storage.list(self.url) if entry.url.endswith(".parquet")]

    def assert_answered(self, prompts):
        results = read_table(FileSource(self.storage, [self.url]))
        assert results["llm_response"].to_pylist() == list(map(answer_to, prompts))


@pytest.fixture
def job(bench, s3):
    with fault_proxy(s3) as proxy:
        yield OnS3(bench, s3, proxy)


def test_the_engine_works_on_through_an_outage_of_the_destination(bench, job):
    prompts = bench.write([f"WAIT {number}" for number in range(1500)])
    job.start()
    wait_for(lambda: bench.fake.requests)
    job.proxy.always = 503
    (bench.fake.folder / "go").touch()
    wait_for(lambda: len(bench.fake.requests) == 1500)
    bench.fake.assert_gone()  # The accelerator doesn't wait for the uploads.
    assert not job.parts
    job.proxy.always = None
    assert wait_for(lambda: job.outcome)[0]["new_rows"] == 1500
    job.assert_answered(prompts)


def test_a_lost_permission_fails_the_task_and_what_was_saved_stays_good(bench, job):
    prompts = bench.write([f"row {number}" for number in range(250)] + ["wait WAIT"])
    job.start()
    wait_for(lambda: job.parts)
    job.proxy.always = 403
    (error,) = wait_for(lambda: job.outcome)
    assert isinstance(error, StorageError)
    assert "403" in str(error)
    job.proxy.always = None
    (bench.fake.folder / "go").touch()
    assert job.run()["new_rows"] == 1
    job.assert_answered(prompts)


def test_a_disk_that_takes_no_more_fails_the_task_with_the_cause(bench):
    table = bench.write(
        {"prompt": [f"row {n}" for n in range(251)], "blob": [b""] * 250 + [random.Random(0).randbytes(300_000)]}
    )

    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    done = subprocess.run([CLI, "run", bench.job_file()], capture_output=True, text=True, preexec_fn=limit_file_size)
    assert done.returncode == 1
    assert "File too large" in done.stderr
    assert not bench.succeeded
    assert bench.run()["new_rows"] < 251  # The journal still fitted.
    bench.assert_answered(table["prompt"])


def test_more_than_2_gb_of_prompts_run_in_bounded_memory(bench):
    bench.source.mkdir()
    text = pa.array(["x" * 1_000_000] * 100).dictionary_encode()
    with pq.ParquetWriter(bench.source / "a.parquet", pa.schema({"prompt": text.type})) as writer:
        for _ in range(22):
            writer.write_table(pa.table({"prompt": text}))
    most = 0
    with bench.running(engine=bench.fake.engine(log_requests=False)) as task:
        process = psutil.Process(task.pid)

        def ended():
            nonlocal most
            most = max(most, process.memory_info().rss)
            return task.poll() is not None

        wait_for(ended, 500)
    assert task.returncode == 0, bench.log
    assert bench.manifest["rows"] == 2200
    assert most < 1 << 30


def test_asking_waits_while_large_calls_cant_be_saved(bench, job, caplog):
    async def steps(row, llm):
        for turn in range(40):
            await llm(f"{row['prompt']} {turn} SAY {'x' * 400_000}")
        return "done"

    bench.write([f"WAIT {number}" for number in range(16)])
    job.start(steps=steps, max_concurrency=8)
    wait_for(lambda: (bench.fake.folder / "requests").exists())
    job.proxy.always = 503
    (bench.fake.folder / "go").touch()
    wait_for(lambda: "the destination is slow" in caplog.text or job.outcome, 40)
    asked = len(bench.fake.requests)
    job.proxy.always = 403
    assert isinstance(wait_for(lambda: job.outcome)[0], StorageError)
    assert asked < 300  # Of 640.
