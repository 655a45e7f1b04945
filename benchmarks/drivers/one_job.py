"""Runs a job file, with a function in place of its prompt if that is "function"."""

import json
import sys
from pathlib import Path

from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import run
from airflow_llm_provider.threads import Stop, run_until_stopped

job = json.loads(Path(sys.argv[1]).read_text())
if job.get("prompt") == "function":
    job["prompt"] = lambda row: f"Summarise: {row['prompt']}"
assert run_until_stopped(run(parse_jobs(job), {}), Stop())[0]["new_rows"] == 0
