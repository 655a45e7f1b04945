"""Jobs from a database, and into one."""

import json

import pytest

from airflow_llm_provider.errors import InvalidInput, NoRows, Paused, WouldMixResults
from airflow_llm_provider.hooks.connections import logins
from airflow_llm_provider.sources import SQL
from tests.support.fake_engine import answer_to
from tests.support.tables import Duck, Sqlite, connected, run_publish

SOURCE = SQL(conn_id="target", query="select id, label as prompt from labels where id < :n", parameters={"n": 1000})


@pytest.fixture
def database(bench, monkeypatch):
    database = connected(Sqlite(bench.folder), monkeypatch)
    database.execute(
        "create table labels as with recursive n(id) as (select 0 union all select id + 1 from n where id < 599) "
        "select id, 'ticket ' || id as label from n"
    )
    return database


def run(bench, **arguments):
    bench.fake.forget()
    return bench.run(logins(SOURCE.conn_ids()), source=SOURCE, **arguments)


def publish(results):
    return run_publish({"results": results, "to": SQL(conn_id="target", table="answers"), "key": "id"})


def test_a_retry_has_the_same_rows_and_only_a_finished_job_is_published(bench, database):
    with pytest.raises(Paused):
        run(bench, token_budget=200, max_concurrency=2)
    with pytest.raises(InvalidInput, match="hasn't finished"):
        publish(bench.destination)
    database.execute("delete from labels where id > 9")
    assert publish(run(bench))["inserted"] == 600
    bench.assert_answered([f"ticket {number}" for number in range(600)])


def test_a_finished_job_asks_and_writes_only_what_has_changed(bench, database):
    publish(run(bench))
    database.execute("update labels set rowid = rowid + 1000 where id % 2")
    assert (run(bench)["new_rows"], bench.fake.starts) == (0, 1)
    database.execute("update labels set label = 'new ' || id where id % 100 = 0")
    with pytest.raises(WouldMixResults):
        run(bench)
    summary = publish(run(bench, overwrite="inputs"))
    assert (len(bench.fake.prompts), summary["updated"], summary["unchanged"]) == (6, 6, 594)
    assert all(answer_to(row[0]) == row[1] for row in database.execute("select prompt, llm_response from answers"))
    assert len(list(bench.destination.glob("_source/*/_copy.json"))) == 1


def test_a_query_without_rows_is_an_empty_night(bench, database):
    database.execute("delete from labels")
    with pytest.raises(NoRows, match="no rows in the query on Connection 'target'"):
        run(bench)
    assert publish(run(bench, if_empty="succeed"))["rows"] == 0


def test_the_commands_check_run_and_publish(bench, monkeypatch):
    database = connected(Duck(bench.folder), monkeypatch)
    database.execute("create table tickets as select uuid() as id, 1.50 as price, '[1]'::json as tags")
    job = bench.job_file(
        source={"kind": "sql", "conn_id": "target", "table": "tickets"}, prompt="${id} ${price} ${tags}"
    )
    prompt = f"{database.execute('select id from tickets')[0][0]} 1.50 [1]"
    assert prompt in bench.cli("check", job).stdout
    assert not bench.destination.exists()
    assert bench.cli("run", job).returncode == 0
    to = {"kind": "sql", "conn_id": "target", "table": "labels"}
    (bench.folder / "publish.json").write_text(json.dumps({"results": "out", "to": to, "key": "id"}))
    assert json.loads(bench.cli("publish", "publish.json").stdout)["inserted"] == 1
    assert database.execute("select llm_response from labels join tickets using (id)") == [(answer_to(prompt),)]
