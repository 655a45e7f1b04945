"""Reading and publishing on PostgreSQL with pgvector, reading from MariaDB, and killing publishes of every kind."""

import datetime as dt
import itertools
import json
import random
import subprocess
import sys
import time
import uuid
from decimal import Decimal

import pyarrow as pa
import pytest

from airflow_llm_provider.errors import InvalidInput, InvalidJob, StorageError
from airflow_llm_provider.hooks import StorageHook
from airflow_llm_provider.sources import SQL
from tests.publish import test_tables as shared
from tests.support import databases, fake_engine
from tests.support.airflow import REPOSITORY, Airflow, Run
from tests.support.stores import free_ports
from tests.support.tables import KINDS, Postgres, connected

TestEveryTable = shared.TestEveryTable
labels, NUMBERS = shared.labels, itertools.count()


@pytest.fixture(scope="module")
def port():
    with databases.postgres(port := free_ports(1)[0], databases.SQL_BIN):
        yield port


@pytest.fixture
def target(port, tmp_path, monkeypatch):
    Postgres(tmp_path, port, "postgres").execute(f"create database {(name := f'shop{next(NUMBERS)}')}")
    return connected(Postgres(tmp_path, port, name), monkeypatch)


def read(query, **parameters):
    return pa.Table.from_batches(StorageHook().read_batches(SQL(conn_id="target", query=query, parameters=parameters)))


class TestReadingPostgres:
    def test_values_arrive_as_what_they_are(self, target):
        target.execute("create extension vector; create type mood as enum ('sad')")
        target.execute(f"alter database {target.connection['schema']} set datestyle = 'German'")
        values = {
            "1.50::numeric(5, 2)": Decimal("1.50"),
            "12345678901234567890123.000000000000000001": Decimal("12345678901234567890123.000000000000000001"),
            "'2026-03-01 05:00:00.000001+02'::timestamptz": dt.datetime(2026, 3, 1, 3, 0, 0, 1, dt.UTC),
            "'2026-03-01 05:00'::timestamp": dt.datetime(2026, 3, 1, 5),
            "'2026-03-01'::date": dt.date(2026, 3, 1),
            "'05:06'::time": dt.time(5, 6),
            "'1 month'::interval": "P1M",
            f"'{uuid.UUID(int=7)}'::uuid": uuid.UUID(int=7),
            f"array['{uuid.UUID(int=7)}'::uuid, null]": [uuid.UUID(int=7), None],
            """'{"a": [1, null]}'::jsonb""": '{"a": [1, null]}',
            "array[[1, 2], [3, null]]": [[1, 2], [3, None]],
            "array['a,\"b', 'NULL', null]": ['a,"b', "NULL", None],
            "array[1.5]": [Decimal("1.5")],
            "array['sad'::mood]": ["sad"],
            "'[0.5, 1]'::vector": [0.5, 1.0],
            "'\\x00ff'::bytea": b"\0\xff",
            "'10.0.0.1'::inet": "10.0.0.1",
            "0.1::float8": 0.1,
            "true": True,
        }
        columns = (f"case when n = 20 then {value} end as c{at}" for at, value in enumerate(values))
        found = read(f"select {', '.join(columns)} from generate_series(1, 20) n")
        assert list(found.to_pylist()[-1].values()) == list(values.values())
        assert set(found.to_pylist()[0].values()) == {None}
        assert found.schema.field("c9").type == pa.json_()

    def test_parameters_are_bound_and_take_the_type_of_their_place(self, target):
        query = "select :text::text as text, '100% :text' as own where date '2026-03-02' >= :day and 1 = any(:ids);"
        found = read(query, text="'; drop table x; --", day="2026-03-01", ids=[1, 2])
        assert found.to_pylist() == [{"text": "'; drop table x; --", "own": "100% :text"}]

    def test_a_query_can_only_read_and_its_error_shows_no_value(self, target):
        target.make(labels([1], ["private"]))
        for query in (
            "delete from labels returning id",
            "select 1; delete from labels",
            "select label::int from labels",
        ):
            with pytest.raises(InvalidJob, match="Can't read the query on Connection 'target'") as caught:
                read(query)
            assert "private" not in str(caught.value)
        with pytest.raises(InvalidInput, match=r"'day' holds .* an infinite date"):
            read("select 'infinity'::date as day")
        assert target.values() == {1: "private"}

    def test_a_server_that_is_down_is_worth_a_retry(self, target, monkeypatch):
        monkeypatch.setenv("AIRFLOW_CONN_TARGET", json.dumps(target.connection | {"port": free_ports(1)[0]}))
        with pytest.raises(StorageError, match="Connection refused"):
            read("select 1")

    def test_rows_are_streamed(self, target):
        assert (
            databases.growth_while_copying("select repeat('x', 10000) || n as text from generate_series(1, 60000) n")
            < 250 << 20
        )


class TestPublishingToPostgres:
    def test_embeddings_go_into_pgvector_and_their_length_is_checked(self, target):
        def vectors(*values):
            return {"id": range(len(values)), "llm_embedding": pa.array(values, pa.list_(pa.float32()))}

        target.publish(vectors(None, [0.1, 0.9], [0.9, 0.1]), failed=[0])
        assert target.execute("select id from labels order by llm_embedding <=> '[1, 0]'") == [(2,), (1,)]
        with pytest.raises(InvalidInput, match=r"vector\(2\), and can't hold .* 'a:1', which has 3 items"):
            target.publish(vectors([1, 2], [1, 2, 3]))
        with pytest.raises(InvalidInput, match="can't hold"):
            target.publish(vectors([1, None]))

    def test_a_first_night_of_skipped_rows_makes_a_vector_too(self, target):
        target.publish({"id": [1], "llm_embedding": pa.array([None], pa.list_(pa.float32()))})
        assert target.execute("select pg_typeof(llm_embedding)::text from labels") == [("vector",)]

    def test_a_nul_is_dropped_and_counted(self, target):
        rows = labels([1], ["a\0b\\u0000"], tags=[["\0"]], llm_parsed=[{"why": "c\0\\u0000"}])
        assert target.publish(rows) == {"inserted": 1, "nuls_dropped": 3}
        assert target.rows() == [{"id": 1, "label": "ab\\u0000", "tags": [""], "llm_parsed": {"why": "c\\u0000"}}]
        with pytest.raises(InvalidInput, match="'label'"):
            target.publish(rows, key="label")

    def test_the_tables_own_types_and_constraints_hold(self, target):
        target.execute(
            "create type mood as enum ('sad'); create table labels (id int generated always as identity primary key, "
            "label varchar(3) check (label <> 'bad'), mood mood, raw json, day date)"
        )
        good = {"id": [1], "label": ["a"], "mood": ["sad"], "raw": ['{"a":  1}'], "day": [dt.datetime(2026, 3, 1)]}
        assert [target.publish(good) for _ in range(2)] == [{"inserted": 1}, {"unchanged": 1}]
        written = target.execute("select xmin::text from labels")
        for name, value in {
            "label": "long",
            "mood": "glad",
            "raw": "{",
            "day": dt.datetime(2026, 3, 1, 5),
            "id": 2**40,
        }.items():
            with pytest.raises(InvalidInput, match=f"The column '{name}' .* can't hold"):
                target.publish(good | {name: [value]})
        with pytest.raises(InvalidJob, match="labels_label_check") as caught:
            target.publish(labels([1, 2], ["new", "bad"]))
        assert "bad" not in str(caught.value)
        assert target.execute("select xmin::text from labels") == written

    def test_a_reader_is_never_kept_waiting_and_sees_all_or_nothing(self, target):
        target.publish(labels(range(30_000), "a" * 30_000))
        process, seen = target.start(target.arguments(labels(range(30_000), "b" * 30_000))), set()
        while process.is_alive():
            seen.update(target.execute("select min(label), max(label), count(*) from labels"))
            time.sleep(0.02)
        assert process.exitcode == 0
        assert {("a", "a", 30_000)} <= seen <= {("a", "a", 30_000), ("b", "b", 30_000)}


def test_mariadb_is_read_through_its_hook(tmp_path, monkeypatch):
    with databases.mariadb(port := free_ports(1)[0]):
        connection = {"conn_type": "mysql", "host": "127.0.0.1", "port": port, "login": "root", "schema": "mysql"}
        monkeypatch.setenv("AIRFLOW_CONN_TARGET", json.dumps(connection))
        monkeypatch.setenv("PYTHONPATH", f"{REPOSITORY}:{databases.SQL_BIN.parent / 'python'}")
        # Airflow looks for providers once in a process.
        done = subprocess.run([sys.executable, "-m", "pytest", "-q", "tests/real/mariadb_cases.py"], cwd=REPOSITORY)
    assert done.returncode == 0


@pytest.fixture(params=[*KINDS, "postgres"])
def any_target(request, tmp_path, monkeypatch):
    if request.param == "postgres":
        return request.getfixturevalue("target")
    return connected(KINDS[request.param](tmp_path), monkeypatch)


def night(target, number, **options):
    """Each night changes every row, adds some and deletes some."""
    ids = range(number * 1000, number * 1000 + 8000)
    rows = labels(ids, [f"night {number}"] * len(ids), day=[number] * len(ids))
    return target.arguments(rows, delete_missing=True, **options), [(each, f"night {number}") for each in ids]


def pairs(target):
    return sorted((row["id"], row["label"]) for row in target.rows())


def test_a_publish_that_is_killed_leaves_the_old_table_or_the_new(any_target):
    target, moments, old, cut_short = any_target, random.Random(22), [], 0
    seconds = 0.3
    for number in range(3):
        arguments, new = night(target, number)
        for share in sorted(moments.uniform(0.2, 1.1) for _ in range(3)):
            process = target.start(arguments)
            process.join(share * seconds)
            process.kill()
            process.join()
            found = pairs(target)
            assert found in (old, new)
            cut_short += found == old
        process, began = target.start(arguments), time.monotonic()
        process.join()
        seconds = time.monotonic() - began
        assert (process.exitcode, pairs(target)) == (0, new)
        old = new
    assert cut_short


def test_two_publishes_at_once_leave_the_newer_table(any_target):
    for first in (0, 2):  # The first two also race to make the table.
        nights = [night(any_target, number, version_column="day") for number in (first + 1, first)]
        for process in any_target.start_together([arguments for arguments, _ in nights]):
            process.join()
            assert process.exitcode == 0
        assert pairs(any_target) == nights[0][1]


def test_two_publishes_of_the_same_new_rows_insert_them_once(any_target):
    any_target.publish(labels([0], "a"))
    arguments = any_target.arguments(labels(range(5000), "a" * 5000))
    for process in any_target.start_together([arguments, arguments]):
        process.join()
        assert process.exitcode == 0
    assert pairs(any_target) == [(number, "a") for number in range(5000)]


def test_the_example_labels_two_nights_on_a_real_scheduler(target, bench):
    def ticket(label):
        """The fake engine says what it is told to."""
        return f"""'SAY {{"label": "{label}"}}'"""

    target.execute(
        "create table tickets as select n as id, n || ' ' || "
        f"{ticket('billing')} as body, timestamptz '2026-03-01' as updated_at from generate_series(1, 100) n"
    )
    (program := bench.folder / "vllm").write_text(f'#!/bin/sh\nexec {sys.executable} {fake_engine.__file__} "$@"\n')
    program.chmod(0o755)
    airflow = Airflow(
        bench.folder / "airflow", {"AIRFLOW_CONN_SHOP": json.dumps(target.connection), **bench.fake.env()}
    )
    airflow.env |= {"PATH": f"{bench.folder}:{airflow.env['PATH']}", "AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE": "False"}
    # The cache needs a commit, and no Hub can be asked for one.
    example = (REPOSITORY / "dags/label_tickets.py").read_text()
    airflow.write_dag("example", example.replace('-Instruct"', f'-Instruct", revision="{"a" * 40}"'))
    airflow.preload()

    def labelled(day):
        body = {"dag_run_id": day, "logical_date": f"{day}T00:00:00Z", "conf": {"lake": str(bench.folder)}}
        airflow.api("POST", "/dags/label_tickets/dagRuns", body)
        run = Run(airflow, "label_tickets", day)
        assert run.settled("publish") == ["success"], run.log("label") + run.log("publish")
        assert "hunter2" not in run.log("label") + run.log("publish")
        return run.xcom("publish")

    with airflow.scheduler():
        assert labelled("2026-03-01")["inserted"] == 100
        target.execute(f"update tickets set body = {ticket('other')}, updated_at = '2026-03-02' where id = 7")
        bench.fake.forget()
        summary = labelled("2026-03-02")
        asset, _ = airflow.api("GET", "/assets/events")["asset_events"]
    assert (len(bench.fake.prompts), summary["updated"], summary["unchanged"]) == (1, 1, 99)
    assert target.execute("select id, label from ticket_labels where label <> 'billing'") == [(7, "other")]
    assert asset["uri"] == "postgres://127.0.0.1:{port}/{schema}/public/ticket_labels".format(**target.connection)
