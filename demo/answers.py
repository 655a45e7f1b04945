"""``make demo``: a few dozen prompts through a real engine, from a real Airflow task."""

import shutil
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from home import DATA, airflow

COUNTRIES = {
    "americas": "Argentina Brazil Canada Chile Colombia Cuba Ecuador Jamaica Mexico Peru Uruguay Venezuela",
    "asia": "China India Indonesia Iran Iraq Japan Jordan Mongolia Nepal Pakistan Thailand Vietnam",
    "europe": "Austria Denmark Finland France Germany Greece Ireland Italy Norway Poland Portugal Spain",
}
source, results = DATA / "countries", DATA / "capitals"

source.mkdir(parents=True, exist_ok=True)
for region, names in COUNTRIES.items():
    pq.write_table(pa.table({"country": names.split()}), source / f"{region}.parquet")
shutil.rmtree(results, ignore_errors=True)  # A finished job would start no engine.

airflow("db", "migrate", dag_file="quickstart.py", quiet=True)
airflow("tasks", "test", "quickstart", "answer", dag_file="quickstart.py")
if not (results / "_SUCCESS").exists():  # `airflow tasks test` exits with 0 even when its task fails.
    sys.exit("The task failed. Its log, above, says why.")

rows = pq.read_table(results).to_pylist()
print()
for row in rows[::4]:
    print(f"{row['llm_row_id']:<20}{row['country']:<12}{row['llm_response']}")
print(f"\nAll {len(rows)} rows are in {results}")
