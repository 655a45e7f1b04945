"""What one mapped task of a BatchInferenceGroup does, without a scheduler around it."""

import json
import sys

from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.run import work_share
from airflow_llm_provider.threads import Stop, run_until_stopped

job, share = map(json.loads, sys.argv[1:])
run_until_stopped(work_share(parse_jobs(job), {}, **share), Stop())
