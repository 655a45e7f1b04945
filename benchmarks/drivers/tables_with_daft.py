"""Daft, with its defaults: a table into Parquet, or Parquet appended to a table. It has no merge by key."""

import sys
import time
from pathlib import Path

import daft
from sqlalchemy import Numeric

step, address, folder, report = sys.argv[1:]
began = time.monotonic()
if step == "read":
    daft.read_sql("select * from tickets", address).write_parquet(folder)
else:
    rows = daft.read_parquet(f"{folder}/part-*.parquet").select("id", "body", "price", "time")
    rows.write_sql(
        "labels", address.replace("postgresql:", "postgresql+psycopg:"), column_types={"price": Numeric(8, 2)}
    )
Path(report).write_text(str(time.monotonic() - began))
