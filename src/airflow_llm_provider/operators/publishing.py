"""What a finished run tells Airflow, besides its XCom: asset events, metrics and lineage."""

from __future__ import annotations

from collections.abc import Sequence
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_llm_provider.job import Job
    from airflow_llm_provider.operators.base import ProviderOperator
    from airflow_llm_provider.sources.spec import SourceSpec


def asset_events(context: Context, outlets: Sequence[Any], extra: dict[str, Any]) -> None:
    for outlet in outlets:
        if isinstance(outlet, Asset):
            context["outlet_events"][outlet].extra = extra


def metrics(task: ProviderOperator, summaries: Sequence[dict[str, Any]]) -> None:
    try:
        from airflow.sdk.observability.stats import Stats
    except ImportError:  # Airflow 3.1
        from airflow.stats import Stats

    tags = {"dag_id": task.dag_id, "task_id": task.task_id}
    for summary in summaries:
        for name in ("new_rows", "reused", "new_tokens", "failed", "retries", "restarts"):
            Stats.incr(f"llm.{name}", count=summary[name], tags=tags)
        for name in ("startup", "run"):
            Stats.timing(f"llm.{name}_duration", timedelta(seconds=summary[f"{name}_seconds"]), tags=tags)


def name_table(context: Context, outlets: Sequence[Any], table: SourceSpec, extra: dict[str, Any]) -> None:
    """Make the table an asset of each alias among the outlets."""
    from airflow_llm_provider.hooks.lineage import asset_uri

    for outlet in outlets:
        if isinstance(outlet, AssetAlias):
            context["outlet_events"][outlet].add(Asset(asset_uri(table)), extra=extra)


def lineage(jobs: Sequence[Job]) -> Any:
    return lineage_of([job.source for job in jobs], [[job.folder] for job in jobs])


def lineage_of(inputs: Sequence[list[str] | SourceSpec], outputs: Sequence[list[str] | SourceSpec]) -> Any:
    """Only the OpenLineage provider calls this, so it is installed."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import Dataset

    from airflow_llm_provider.hooks.lineage import dataset_names

    def datasets(places: Sequence[list[str] | SourceSpec]) -> list[Any]:
        names = dict.fromkeys(name for place in places for name in dataset_names(place))
        return [Dataset(namespace=namespace, name=name) for namespace, name in names]

    return OperatorLineage(inputs=datasets(inputs), outputs=datasets(outputs))
