"""What a process that is forked to publish would otherwise have to import and discover anew."""

import importlib

import pyarrow as pa
from airflow.models import Connection

for name in ("delta", "iceberg", "postgres"):
    importlib.import_module(f"airflow_llm_provider.publish.{name}")
for name in ("tests.support.tables", "pyiceberg.catalog.sql", "pyarrow.dataset", "pytest"):
    importlib.import_module(name)
for kind in ("postgres", "sqlite"):
    Connection(conn_id="unused", conn_type=kind).get_hook()
pa.array([1])  # The first one imports pandas.
