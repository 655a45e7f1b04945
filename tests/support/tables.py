"""Each kind of table that results can be published to, read back by its own library."""

import json
import multiprocessing
import os
import sqlite3
from contextlib import closing

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_llm_provider.hooks.connections import logins
from airflow_llm_provider.publish import Publication, publish
from airflow_llm_provider.sources import SQL, Delta, Iceberg
from airflow_llm_provider.sources.sql.statement import quoted
from airflow_llm_provider.threads import Stop

ERROR = pa.struct({"kind": pa.string(), "message": pa.string()})


def write_results(folder, columns, failed=(), part_rows=10_000):
    """A finished job's columns, without the job."""
    table = pa.table(columns)
    table = table.append_column("llm_row_id", pa.array([f"a:{row}" for row in range(len(table))], pa.string()))
    errors = [{"kind": "rejected"} if row in failed else None for row in range(len(table))]
    table = table.append_column("llm_error", pa.array(errors, ERROR))
    folder.mkdir(parents=True)
    for start in range(0, len(table), part_rows):
        pq.write_table(table[start : start + part_rows], folder / f"part-00000000-{start // part_rows:06}.parquet")
    (folder / "_SUCCESS").touch()
    return str(folder)


def run_publish(arguments, env=(), ready=None):
    os.environ.update(env)
    publication = Publication.parse(arguments)
    found = logins(publication.conn_ids())
    if ready:
        ready.wait()
    return publish(publication, found, Stop())


class Target:
    """A table that isn't there yet. Its Connection is `target`."""

    connection = None

    def __init__(self, folder, name="labels"):
        self.folder, self.name, self.nights = folder, name, 0

    @property
    def env(self):
        return {"AIRFLOW_CONN_TARGET": json.dumps(self.connection)} if self.connection else {}

    def arguments(self, rows, failed=(), **options):
        self.nights += 1
        results = write_results(self.folder / f"night-{self.nights}", rows, failed)
        return {"results": results, "to": self.to, "key": "id", "columns": pa.table(rows).schema.names, **options}

    def publish(self, rows, failed=(), **options):
        """Return the counts that aren't zero."""
        summary = run_publish(self.arguments(rows, failed, **options))
        return {name: count for name, count in summary.items() if count and name not in ("table", "rows")}

    def start(self, arguments):
        return self.start_together([arguments])[0]

    def start_together(self, each_ones_arguments):
        """Publish in other processes, which all begin now."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["tests.support.publisher"])
        ready = context.Barrier(len(each_ones_arguments) + 1)
        processes = [context.Process(target=run_publish, args=(each, self.env, ready)) for each in each_ones_arguments]
        for process in processes:
            process.start()
        ready.wait(120)
        return processes

    def values(self, column="label"):
        return {row["id"]: row[column] for row in self.rows()}


class Database(Target):
    @property
    def to(self):
        return SQL(conn_id="target", table=quoted(self.name))

    def rows(self):
        with closing(self.connect()) as connection:
            if not connection.execute(self.EXISTS, [self.name]).fetchall():
                return []
            cursor = connection.execute(f"select * from {quoted(self.name)}")
            names = [column[0] for column in cursor.description]
            return [dict(zip(names, row, strict=True)) for row in cursor.fetchall()]

    def execute(self, statement):
        with closing(self.connect()) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def make(self, rows):
        """Make the table without a key, with these columns of integers and texts."""
        table = pa.table(rows)
        columns = (f"{each.name} {'text' if each.type == pa.string() else 'integer'}" for each in table.schema)
        self.execute(f"create table {self.name} ({', '.join(columns)})")
        for row in table.to_pylist():
            self.execute(f"insert into {self.name} values ({', '.join(map(repr, row.values()))})")


class Sqlite(Database):
    EXISTS = "select 1 from sqlite_master where name = ?"

    @property
    def connection(self):
        return {"conn_type": "sqlite", "host": str(self.folder / "shop.db")}

    def connect(self):
        return sqlite3.connect(self.folder / "shop.db", isolation_level=None)


class Duck(Database):
    EXISTS = "select 1 from duckdb_tables() where table_name = ?"

    @property
    def connection(self):
        return {"conn_type": "duckdb", "host": str(self.folder / "shop.duckdb")}

    def connect(self):
        return duckdb.connect(self.folder / "shop.duckdb")


class Postgres(Database):
    EXISTS = "select 1 from pg_tables where tablename = %s"

    def __init__(self, folder, port, database):
        super().__init__(folder)
        self.connection = {"conn_type": "postgres", "host": "127.0.0.1", "port": port, "login": "airflow"}
        self.connection |= {"schema": database, "password": "hunter2"}

    def connect(self):
        import psycopg

        about = self.connection
        return psycopg.connect(
            host="127.0.0.1", port=about["port"], user="airflow", dbname=about["schema"], autocommit=True
        )


class DeltaLake(Target):
    @property
    def to(self):
        return Delta(self.folder / "delta")

    def rows(self):
        from deltalake import DeltaTable, QueryBuilder

        if not any(self.to.url.glob("_delta_log/*.json")):
            return []
        return pa.table(QueryBuilder().register("t", DeltaTable(self.to.url)).execute("select * from t")).to_pylist()

    def make(self, rows):
        from deltalake import write_deltalake

        write_deltalake(self.to.url, pa.table(rows), partition_by=list(rows)[-1:])


class IcebergLake(Target):
    def __init__(self, folder):
        from tests.support.lakes import sql_catalog

        super().__init__(folder)
        self.catalog, self.to = sql_catalog(folder), Iceberg("shop.labels", catalog_conn_id="target")
        self.connection = {"conn_type": "iceberg", "host": f"sqlite:///{folder}/catalog.db"}
        self.connection["extra"] = {"name": "lake", "warehouse": f"file://{folder}"}

    def rows(self):
        if not self.catalog.table_exists("shop.labels"):
            return []
        return self.catalog.load_table("shop.labels").scan().to_arrow().to_pylist()

    def make(self, rows):
        table = self.catalog.create_table("shop.labels", pa.table(rows).schema)
        table.update_spec().add_identity(list(rows)[-1]).commit()
        table.append(pa.table(rows))


KINDS = {"sqlite": Sqlite, "duckdb": Duck, "delta": DeltaLake, "iceberg": IcebergLake}


def connected(target, monkeypatch):
    for name, value in target.env.items():
        monkeypatch.setenv(name, value)
    return target
