"""PublishOperator, rendered and executed with no database of Airflow's."""

import inspect
import json
from collections import defaultdict
from unittest.mock import MagicMock

import pytest
from airflow.sdk import DAG, Asset, AssetAlias

from airflow_llm_provider.hooks.lineage import asset_uri, dataset_names
from airflow_llm_provider.operators import PublishOperator
from airflow_llm_provider.operators.base import AirflowFailException, AirflowSkipException
from airflow_llm_provider.publish import Publication
from airflow_llm_provider.sources import SQL, Delta, Iceberg
from tests.support.tables import Sqlite, connected, write_results


@pytest.fixture
def target(tmp_path, monkeypatch):
    return connected(Sqlite(tmp_path), monkeypatch)


def execute(target, context=(), folder="out", **arguments):
    results = {"destination": write_results(target.folder / folder, {"id": [1], "label": ["a"]}), "rows": 1}
    arguments = {"results": results, "to": SQL(conn_id="target", table="{{ name }}"), "key": "id", **arguments}
    with DAG("night"):
        task = PublishOperator(task_id="publish", **arguments)
    task.render_template_fields({"name": "labels"})
    return task.execute(dict(context))


def test_the_summary_is_the_xcom_and_the_extra_of_each_asset_event(target):
    outlets, events = [Asset("labels"), AssetAlias("tables")], defaultdict(MagicMock)
    summary = execute(target, {"outlet_events": events}, outlets=outlets, delete_missing="{{ false }}")
    counts = {"inserted": 1, "updated": 0, "unchanged": 0, "deleted": 0, "failed": 0, "nuls_dropped": 0}
    assert summary == events[outlets[0]].extra == {"table": "labels", "rows": 1, **counts}
    events[outlets[1]].add.assert_called_once_with(Asset(f"sqlite://{target.folder}/shop.db/labels"), extra=summary)
    assert target.values() == {1: "a"}


def test_after_a_preview_the_task_is_skipped(target):
    with pytest.raises(AirflowSkipException):
        execute(target, folder="out/_preview")
    assert target.rows() == []


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ({"results": None}, "results is None"),
        ({"results": "/no/such/folder"}, "not the destination of a finished job"),
        ({"to": SQL(conn_id="target", query="select 1")}, "to should be SQL"),
        ({"to": Delta("a", version=1)}, "to should be SQL"),
        ({"to": Iceberg("a")}, "to should be SQL"),
        ({"to": "labels"}, "to should be SQL"),
        ({"key": []}, "key"),
        ({"to_conn_id": "lake"}, "SQL has its own conn_id"),
        ({"columns": {"label": "label.inner"}}, "which the results lack"),
    ],
)
def test_bad_arguments_fail_the_task_without_a_retry(target, arguments, said):
    with pytest.raises(AirflowFailException, match=said):
        execute(target, **arguments)


def test_the_operator_and_a_file_have_the_same_arguments():
    assert set(inspect.getfullargspec(PublishOperator.__init__.__wrapped__).kwonlyargs) == set(Publication.model_fields)


def test_tables_are_named_as_airflows_provider_names_them(monkeypatch):
    from airflow.providers.postgres.assets.postgres import create_asset

    monkeypatch.setenv("AIRFLOW_CONN_SHOP", json.dumps({"conn_type": "postgres", "host": "db", "schema": "shop"}))
    query = SQL(conn_id="shop", query="with t as (select * from tickets) select * from t, crm.people where day > :day")
    names = [("postgres://db:5432", "shop.crm.people"), ("postgres://db:5432", "shop.public.tickets")]
    assert sorted(dataset_names(query)) == names
    asset = create_asset(host="db", database="shop", schema="public", table="labels")
    assert asset_uri(SQL(conn_id="shop", table="labels")) == asset.uri
    assert dataset_names(Delta("s3://lake/labels")) == [("s3://lake", "labels")]
