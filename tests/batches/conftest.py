import pytest

from tests.support.fake_batches import FakeBatches


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setenv("AIRFLOW_LLM_BATCH_SETTLE_SECONDS", "0.05")
    with FakeBatches().running() as running:
        yield running
