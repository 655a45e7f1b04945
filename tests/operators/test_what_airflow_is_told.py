"""A task's asset events and metrics, and the provider's Connection type."""

import importlib.metadata
import json
from types import SimpleNamespace

from airflow.sdk import Asset
from airflow.sdk.observability.stats import Stats

from airflow_llm_provider.operators import BatchInferenceOperator


def test_the_xcom_is_the_assets_extra_and_a_list_with_jobs(bench):
    def execute(**arguments):
        asset, event = Asset("summaries"), SimpleNamespace(extra={})
        task = BatchInferenceOperator(task_id="answer", outlets=[asset], **bench.job(**arguments))
        return task.execute({"outlet_events": {asset: event}}), event.extra

    bench.write(1)
    xcom, extra = execute()
    assert (extra, xcom["new_rows"]) == (json.loads(json.dumps(xcom)), 1)
    xcom, extra = execute(jobs=[{}])
    assert (extra, [summary["new_rows"] for summary in xcom]) == ({"jobs": xcom}, [0])


def test_a_task_sends_its_metrics(bench, monkeypatch):
    sent = set()
    for method in ("incr", "timing"):
        monkeypatch.setattr(Stats, method, lambda name, *_, method=method, **__: sent.add((method, name)))
    bench.write(1)
    BatchInferenceOperator(task_id="answer", **bench.job()).execute({})
    assert {("incr", f"llm.{name}") for name in ("new_rows", "new_tokens", "failed", "retries", "restarts")} <= sent
    assert {("timing", "llm.startup_duration"), ("timing", "llm.run_duration")} <= sent


def test_the_provider_has_a_connection_type():
    (provider,) = importlib.metadata.distribution("airflow-llm-provider").entry_points.select(
        group="apache_airflow_provider"
    )
    assert "llm" in [each["connection-type"] for each in provider.load()()["connection-types"]]
