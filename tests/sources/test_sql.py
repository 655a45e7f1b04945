"""A query as a source, on SQLite and DuckDB. tests/real/test_databases.py has PostgreSQL and MariaDB."""

import datetime as dt
import json
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_llm_provider.errors import InvalidInput, InvalidJob, ProviderError
from airflow_llm_provider.hooks import StorageHook
from airflow_llm_provider.hooks.connections import logins
from airflow_llm_provider.sources import SQL
from airflow_llm_provider.sources.opening import Surroundings, open_source
from airflow_llm_provider.sources.sql.statement import Statement, name_parts
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage
from tests.support.tables import Duck, Sqlite, connected

TABLE = SQL(conn_id="target", table="labels")


@pytest.fixture
def database(tmp_path, monkeypatch):
    database = connected(Sqlite(tmp_path), monkeypatch)
    database.make({"id": [1, 2, 3], "label": ["a", "b", "c"]})
    return database


def read(**options):
    return pa.Table.from_batches(StorageHook().read_batches(SQL(conn_id="target", **options)))


def opened(folder, source=TABLE, **options):
    options = {"copies": str(folder / "_source"), "scratch_only": False, **options}
    return open_source(source, Surroundings(storage=Storage(), logins=logins(source.conn_ids()), **options))


def ids(source):
    return read_table(source)["id"].to_pylist()


class TestCopies:
    def test_a_retry_reads_its_copy_and_a_finished_job_queries_again(self, database, tmp_path):
        first = opened(tmp_path)
        assert ids(first) == [1, 2, 3]
        database.execute("delete from labels where id = 2")
        retry = opened(tmp_path)
        assert retry.stay_at(first.pin)
        assert ids(retry) == [1, 2, 3]
        assert not opened(tmp_path, SQL(conn_id="target", query="select id from labels")).stay_at(first.pin)
        later = opened(tmp_path)
        assert ids(later) == [1, 3]
        later.tidy()
        assert {path.parent.name for path in tmp_path.glob("_source/*/*")} == {str(later.pin.snapshot)}
        assert not opened(tmp_path).stay_at(first.pin)

    @pytest.mark.parametrize("scratch_only", [False, True])
    def test_the_same_rows_in_another_order_are_the_same_copy(self, database, tmp_path, scratch_only):
        shards, files = opened(tmp_path).shards(), set(tmp_path.rglob("*.*"))
        database.execute("update labels set rowid = 9 where id = 1")
        assert read(table="labels")["id"].to_pylist() == [2, 3, 1]
        assert opened(tmp_path, scratch_only=scratch_only).shards() == shards
        assert set(tmp_path.rglob("*.*")) == files
        database.execute("update labels set label = case label when 'a' then 'b' when 'b' then 'a' else 'c' end")
        assert ids(opened(tmp_path, scratch_only=scratch_only)) == [2, 3, 1]
        assert (set(tmp_path.rglob("*.*")) == files) == scratch_only

    def test_a_copy_that_lost_a_file_or_is_from_a_later_release_is_not_read(self, database, tmp_path):
        first = opened(tmp_path)
        assert ids(first)
        next(tmp_path.rglob("*.parquet")).unlink()
        assert not opened(tmp_path).stay_at(first.pin)
        next(tmp_path.rglob("_copy.json")).write_text('{"format_version": 2}')
        with pytest.raises(InvalidJob, match="later release"):
            opened(tmp_path).stay_at(first.pin)

    def test_a_preview_copies_only_its_rows(self, database, tmp_path):
        endless = "with recursive n(id) as (select 1 union all select id + 1 from n) select id from n"
        assert ids(opened(tmp_path, SQL(conn_id="target", query=endless), first_rows=10)) == list(range(1, 11))


def test_types_widen_over_the_rows_but_text_and_numbers_do_not_mix(database):
    query = "with recursive n(i) as (select 1 union all select i + 1 from n where i < 99) select {} as value from n"
    values = read(query=query.format("case when i = 99 then 0.5 when i > 20 then i end"))["value"].to_pylist()
    assert values == [*[None] * 20, *range(21, 99), 0.5]
    for place in (2, 9, 99):
        with pytest.raises(InvalidInput, match="'value' holds values of different types"):
            read(query=query.format(f"case when i >= {place} then 'x' else i end"))


def test_text_that_is_not_utf8_is_not_quoted(database):
    with pytest.raises(ProviderError, match="UTF-8 column 'body'") as caught:
        read(query="select cast(x'736563726574e9' as text) as body")
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("use", ["timezone({}, timestamp '2026-03-01')", "cast({} as int)"])
@pytest.mark.parametrize("place", [0, 300_000])
def test_duckdb_quotes_no_row_however_late_it_comes(tmp_path, monkeypatch, use, place):
    connected(Duck(tmp_path), monkeypatch).execute("select 1")
    value = f"case when i = {place} then 'sec' || 'ret' end"
    with pytest.raises(ProviderError, match="may quote a row") as caught:
        read(query=f"select {use.format(value)} as value from range({place + 1}) t(i)")
    assert "secret" not in str(caught.value)


def test_duckdbs_values_arrive_as_what_they_are(tmp_path, monkeypatch):
    connected(Duck(tmp_path), monkeypatch).execute("select 1")
    values = {
        "1.50::decimal(5, 2)": Decimal("1.50"),
        "'2026-03-01 05:00+02'::timestamptz": dt.datetime(2026, 3, 1, 3, tzinfo=dt.UTC),
        "'2026-03-01 05:00'::timestamp": dt.datetime(2026, 3, 1, 5),
        f"'{uuid.UUID(int=7)}'::uuid": uuid.UUID(int=7),
        "'[1]'::json": "[1]",
        "[{'a': 1}, null]": [{"a": 1}, None],
        ":text": "'; --",
    }
    query = f"select {', '.join(f'{value} as c{at}' for at, value in enumerate(values))}"
    assert list(read(query=query, parameters={"text": "'; --"}).to_pylist()[0].values()) == list(values.values())
    with pytest.raises(InvalidInput, match="Cast it to text"):
        read(query="select interval 1 month as span")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "either a query or a table"),
        ({"table": "a", "query": "b"}, "either a query or a table"),
        ({"table": "a..b"}, "no name of a table"),
        ({"table": "labels; drop table labels"}, "no such table"),
        ({"query": "delete from labels"}, "readonly"),
        ({"query": "select id, id from labels"}, "two columns named 'id'"),
        ({"query": "select ':day'", "parameters": {"day": 1}}, "doesn't use the parameter 'day'"),
    ],
)
def test_a_bad_source_is_refused(database, options, said):
    with pytest.raises(InvalidJob, match=said):
        read(**options)
    assert len(database.rows()) == 3


@pytest.mark.parametrize(("kind", "said"), [("fs", "is no DbApiHook"), ("nothing", "whose hook can't be made")])
def test_a_connection_to_no_database_is_refused(monkeypatch, kind, said):
    monkeypatch.setenv("AIRFLOW_CONN_TARGET", json.dumps({"conn_type": kind}))
    with pytest.raises(InvalidJob, match=said):
        read(table="labels")


@pytest.mark.parametrize(
    ("style", "marks", "values"),
    [
        ("qmark", ("?", "%", "?"), [1, 1]),
        ("format", ("%s", "%%", "%s"), [1, 1]),
        ("pyformat", ("%(p1)s", "%%", "%(p2)s"), {"p1": 1, "p2": 1}),
        ("named", (":p1", "%", ":p2"), {"p1": 1, "p2": 1}),
        ("dollar", ("$1", "%", "$2"), [1, 1]),
    ],
)
def test_parameters_are_found_outside_strings_names_and_comments(style, marks, values):
    text = """select {}::a, ':a '' {}', ":a", $q$ :a $q$, E'\\' :a', x[1:a] /* :a */ -- it's :a\n, :ab, {}"""
    assert Statement(text.format(":a", "%", ":a"), None, {"a": 1}).bound(style) == (text.format(*marks), values)


def test_a_tables_name_is_split_at_its_dots():
    assert name_parts('shop."a.b ""c""".d"e') == ["shop", 'a.b "c"', 'd"e']
