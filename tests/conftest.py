import itertools
import os
import tempfile

import pytest

# Before anything imports Airflow or the Hub's client. Real engines turn the Hub back on for themselves.
_HOME = tempfile.TemporaryDirectory(prefix="airflow-home-")
os.environ |= {
    "AIRFLOW_HOME": _HOME.name,
    "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
    "AWS_EC2_METADATA_DISABLED": "true",
    "CUDA_VISIBLE_DEVICES": "",
    "HF_DATASETS_CACHE": f"{_HOME.name}/datasets",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NO_GCE_CHECK": "true",
}


def pytest_configure(config):
    if "tests/real" not in " ".join(config.args):
        os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture
def bench(tmp_path):
    from tests.support.jobs import Bench

    bench = Bench(tmp_path)
    yield bench
    bench.fake.assert_gone()


@pytest.fixture
def new_task(tmp_path):
    from tests.support.task import Task

    tasks, numbers = [], itertools.count()

    def new(name="task"):
        """Several threads may call this at once."""
        task = Task(tmp_path / f"{name}-{next(numbers)}")
        tasks.append(task)
        return task

    yield new
    for task in tasks:
        task.close()
