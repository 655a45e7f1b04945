"""python -m benchmarks.tables [NAME ...] [--rows N ...]: rows in and out of tables, on an otherwise idle machine.

It starts the PostgreSQL that `make test-real` installs. The targets are in brackets.
"""

import argparse
import json
import math
import os
import sys
import tempfile
import time
from pathlib import Path

import psutil
import psycopg
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.harness import HERE, OURS, PEERS, job_for, measure, our_command, python_for, simulated, stats
from tests.support import databases
from tests.support.stores import free_ports

PEERS["Daft"] = ("tables_with_daft", ("daft[sql]==0.7.26", "psycopg[binary]", "pandas"))
TICKETS = """
create table tickets as
select n::bigint as id, 'Ticket ' || n || ': ' || repeat(md5(n::text), 3) || ' [5]' as body,
       (n %% 10000 / 100.0)::numeric(8, 2) as price, timestamptz '2026-03-01' + n * interval '1 second' as time
from generate_series(0, %s - 1) n
"""
LABELS = "create table labels (id bigint primary key, body text, price numeric(8, 2), time timestamptz)"
COLUMNS = ["body", "price", "time"]


class Shop:
    """A database with so many tickets, and a folder."""

    def __init__(self, folder, port, rows, daft):
        self.folder, self.rows, self.daft = folder, rows, daft
        self.address = f"postgresql://airflow@127.0.0.1:{port}/postgres"
        catalog = {"name": "lake", "warehouse": f"file://{folder}"}
        connections = {
            "SHOP": {
                "conn_type": "postgres",
                "host": "127.0.0.1",
                "port": port,
                "login": "airflow",
                "schema": "postgres",
            },
            "SQLITE": {"conn_type": "sqlite", "host": f"{folder}/shop.db"},
            "DUCKDB": {"conn_type": "duckdb", "host": f"{folder}/shop.duckdb"},
            "CATALOG": {"conn_type": "iceberg", "host": f"sqlite:///{folder}/catalog.db", "extra": catalog},
        }
        os.environ |= {f"AIRFLOW_CONN_{name}": json.dumps(each) for name, each in connections.items()}
        os.environ["AIRFLOW_HOME"] = f"{folder}/airflow"
        self.sql(TICKETS % rows, "vacuum analyze tickets")

    def sql(self, *statements):
        with psycopg.connect(self.address, autocommit=True) as database:
            for statement in statements:
                database.execute(statement)

    def new_labels(self):
        self.sql("drop table if exists labels", LABELS, "checkpoint")

    def step(self, step, argument, daft=False):
        """Its seconds, those of its own and the server's CPU, and its peak memory."""
        python, script = (python_for("Daft"), PEERS["Daft"][0]) if daft else (sys.executable, "table_steps")
        report, before = self.folder / "seconds", server_seconds()
        if not (found := measure([python, HERE / f"drivers/{script}.py", step, self.address, argument, report])):
            return dict.fromkeys(("seconds", "CPU seconds", "peak MiB"), math.nan)
        seconds, cpu, *_ = *map(float, report.read_text().split()), found["cpu"]
        return {"seconds": seconds, "CPU seconds": cpu + server_seconds() - before, "peak MiB": found["mib"]}

    def results(self, name, changed_every=None):
        """The tickets as a finished job's parts. In each so many, the body has changed."""
        if not (copy := self.folder / "copy").exists():
            self.step("read", copy)
        if not (folder := self.folder / name).exists():
            folder.mkdir()
            batches = (
                batch for path in sorted(copy.rglob("*.parquet")) for batch in pq.ParquetFile(path).iter_batches(10_000)
            )
            for number, batch in enumerate(batches):
                ids, bodies = batch["id"].to_pylist(), batch["body"].to_pylist()
                if changed_every:
                    bodies = [
                        f"{body}!" if key % changed_every == 0 else body for key, body in zip(ids, bodies, strict=True)
                    ]
                table = pa.table(batch).set_column(1, "body", pa.array(bodies))
                table = table.append_column("llm_row_id", batch["id"].cast(pa.string()))
                table = table.append_column("llm_error", pa.nulls(len(batch), pa.struct({"kind": pa.string()})))
                pq.write_table(table, folder / f"part-00000000-{number:06}.parquet")
            (folder / "_SUCCESS").touch()
        return folder

    def publish(self, results, to, columns=COLUMNS):
        arguments = {"results": str(results), "to": to, "key": "id", "columns": columns}
        (path := self.folder / "publish.json").write_text(json.dumps(arguments))
        return self.step("publish_file", path), json.loads(Path(f"{path}.summary").read_text())


def server_seconds():
    """The CPU time of the server's sessions that have ended."""
    time.sleep(0.3)
    (server,) = (child for child in psutil.Process().children() if child.name() == "postgres")
    return sum(server.cpu_times()[2:4])


def in_table(conn_id, table="labels"):
    return {"kind": "sql", "conn_id": conn_id, "table": table}


def postgres(shop):
    """Reading and publishing, beside COPY, the hook's insert_rows and Daft."""
    found = {("read", "COPY TO"): shop.step("copy_out", shop.folder / "rows.csv")}
    found["read", OURS] = shop.step("read", shop.folder / "own-copy")
    if shop.daft:
        found["read", "Daft"] = shop.step("read", shop.folder / "daft", daft=True)
    shop.new_labels()
    found["publish", "COPY FROM"] = shop.step("copy_in", shop.folder / "rows.csv")
    shop.new_labels()
    found["publish", OURS], summary = shop.publish(shop.results("first"), in_table("shop"))
    assert summary["inserted"] == shop.rows
    found["publish, 1% changed", OURS], _ = shop.publish(shop.results("few", 100), in_table("shop"))
    if shop.rows <= 1_000_000:  # Beyond that, each takes an hour.
        shop.new_labels()
        found["publish", "insert_rows"] = shop.step("insert_rows", shop.results("first"))
        if shop.daft:
            shop.new_labels()
            found["publish", "Daft"] = shop.step("write", shop.results("first"), daft=True)
    for (what, driver), figures in found.items():
        yield from ((f"{what}: {name}", driver, value) for name, value in figures.items())
    for what, one, other, target in [
        ("read / COPY TO", ("read", OURS), ("read", "COPY TO"), ""),
        ("read / COPY FROM", ("read", OURS), ("publish", "COPY FROM"), " [at most 2]"),
        ("publish / COPY FROM", ("publish", OURS), ("publish", "COPY FROM"), " [at most 2]"),
        ("insert_rows / publish", ("publish", "insert_rows"), ("publish", OURS), " [at least 10]"),
    ]:
        if one in found:
            yield f"{what}{target}", OURS, found[one]["seconds"] / found[other]["seconds"]


def merges(shop, name, to):
    for night, changed_every, counted in (("first", None, "inserted"), ("few", 100, "updated"), ("all", 1, "updated")):
        figures, summary = shop.publish(shop.results(night, changed_every), to)
        what = f"{name}, {summary[counted]:,} {counted}"
        yield f"{what}: seconds [60 a million]", OURS, figures["seconds"]
        yield f"{what}: peak MiB [1024]", OURS, figures["peak MiB"]


def delta(shop):
    return merges(shop, "Delta", {"kind": "delta", "url": f"{shop.folder}/delta"})


def iceberg(shop):
    return merges(shop, "Iceberg", {"kind": "iceberg", "table": "shop.labels", "catalog_conn_id": "catalog"})


def duckdb(shop):
    return merges(shop, "DuckDB", in_table("duckdb"))


def sqlite(shop):
    return merges(shop, "SQLite", in_table("sqlite"))


def second_night(shop):
    """Whole jobs on the simulated engine, from PostgreSQL into PostgreSQL, with the answer cache."""
    with simulated(slots=4096) as url:
        for night in ("first", "second"):
            options = {"prompt": "${body}", "answer_cache": f"{shop.folder}/cache"}
            job = job_for(url, "", shop.folder / f"{night}-night", **options) | {"source": in_table("shop", "tickets")}
            before = stats(url)["rows"]
            ran = measure(our_command(job, shop.folder), limit=4 * 3600)
            figures, summary = shop.publish(job["destination"], in_table("shop", "answers"), ["body", "llm_response"])
            yield f"{night} night: peak MiB of job and publish [1024]", OURS, max(ran["mib"], figures["peak MiB"])
            yield f"{night} night: % asked", OURS, 100 * (stats(url)["rows"] - before) / shop.rows
            yield f"{night} night: % written", OURS, 100 * (summary["inserted"] + summary["updated"]) / shop.rows
            shop.sql(f"update tickets set body = '{night} ' || body where id % 100 = 0")


CASES = {case.__name__: case for case in (postgres, delta, iceberg, duckdb, sqlite, second_night)}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"any of: {', '.join(CASES)}; by default all")
    parser.add_argument("--rows", type=int, nargs="+", default=[1_000_000, 10_000_000])
    parser.add_argument("--without", choices=["Daft"], help="a peer to leave out")
    arguments = parser.parse_args()
    if unknown := set(arguments.names) - set(CASES):
        parser.error(f"there is no benchmark {unknown.pop()}")
    for rows in arguments.rows:
        port = free_ports(1)[0]
        with tempfile.TemporaryDirectory() as folder, databases.postgres(port, databases.SQL_BIN, durable=True):
            shop = Shop(Path(folder), port, rows, daft=not arguments.without)
            for name in (name for name in CASES if name in (arguments.names or CASES)):
                for measured, driver, value in CASES[name](shop):
                    print(f"{rows:<12,}{measured:<56}{driver:<22}{value:9.2f}", flush=True)
