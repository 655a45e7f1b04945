"""One step of benchmarks/tables.py. It reports its seconds, without those of importing Airflow and the libraries."""

import importlib
import json
import sys
import time
from pathlib import Path

import psycopg
import pyarrow as pa
from airflow.providers.postgres.hooks.postgres import PostgresHook

from airflow_llm_provider.hooks import StorageHook
from airflow_llm_provider.hooks.connections import logins
from airflow_llm_provider.publish import Publication, publish
from airflow_llm_provider.sources import SQL
from airflow_llm_provider.sources.opening import Surroundings, open_source
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import Stop

COLUMNS = ["id", "body", "price", "time"]


def read(folder):
    source = SQL(conn_id="shop", table="tickets")
    around = Surroundings(storage=Storage(), logins=logins(source.conn_ids()), copies=folder, scratch_only=False)
    return open_source(source, around).shards


def publish_file(path):
    publication = Publication.parse(json.loads(Path(path).read_text()))
    importlib.import_module(f"airflow_llm_provider.publish.{publication.to.kind.replace('sql', 'postgres')}")
    found = logins(publication.conn_ids())
    return lambda: Path(f"{path}.summary").write_text(json.dumps(publish(publication, found, Stop())))


def copy_out(path):
    def work():
        with (
            psycopg.connect(address) as database,
            open(path, "wb") as file,
            database.cursor().copy("copy tickets to stdout (format csv)") as copy,
        ):
            file.writelines(copy)

    return work


def copy_in(path):
    def work():
        with (
            psycopg.connect(address) as database,
            open(path, "rb") as file,
            database.cursor().copy("copy labels from stdin (format csv)") as copy,
        ):
            while data := file.read(1 << 20):
                copy.write(data)

    return work


def insert_rows(folder):
    hook, batches = PostgresHook("shop"), StorageHook().read_batches(folder)
    rows = (tuple(row.values()) for batch in batches for row in batch.select(COLUMNS).to_pylist())
    return lambda: hook.insert_rows("labels", rows, COLUMNS)


step, address, argument, report = sys.argv[1:]
pa.array([1])  # The first one imports pandas.
work = {each.__name__: each for each in (read, publish_file, copy_out, copy_in, insert_rows)}[step](argument)
began, cpu = time.monotonic(), time.process_time()
work()
Path(report).write_text(f"{time.monotonic() - began} {time.process_time() - cpu}")
