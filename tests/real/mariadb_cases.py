"""test_databases.py runs these, with a MariaDB server and with Airflow's provider for it."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest
from airflow.providers.mysql.hooks.mysql import MySqlHook

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.hooks import StorageHook
from airflow_llm_provider.sources import SQL
from tests.support.databases import growth_while_copying

ROW = {
    "id": 2**64 - 1,
    "text": "é\\' or 1 -- ",
    "price": Decimal("1.50"),
    "time": dt.datetime(2026, 3, 1, 5, 6, 7, 8),
    "day": dt.date(2026, 3, 1),
    "data": b"\0",
}


def read(**options):
    return pa.Table.from_batches(StorageHook().read_batches(SQL(conn_id="target", **options))).to_pylist()


@pytest.fixture(scope="module", autouse=True)
def table():
    hook, columns = MySqlHook("target"), "text text, price decimal(5, 2), time datetime(6), day date, data blob"
    hook.run(f"create table `it``s` (id bigint unsigned, {columns}) charset utf8mb4")
    hook.run("insert into `it``s` (id) select seq from seq_1_to_20")
    hook.run("insert into `it``s` values (%s, %s, %s, %s, %s, %s)", parameters=tuple(ROW.values()))


def test_values_arrive_as_what_they_are():
    assert read(table="it`s") == [*(dict.fromkeys(ROW) | {"id": number} for number in range(1, 21)), ROW]


def test_parameters_stay_text():
    query = "select '100% :text' as own, price from `it``s` where text = :text"
    assert read(query=query, parameters={"text": ROW["text"]}) == [{"own": "100% :text", "price": ROW["price"]}]
    with pytest.raises(InvalidJob, match="inside a string or a comment"):
        read(query="select 'it\\'s :text'", parameters={"text": "x"})


def test_rows_are_streamed():
    assert growth_while_copying("select concat(repeat('x', 10000), seq) as text from seq_1_to_60000") < 250 << 20
