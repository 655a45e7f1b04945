"""A destination may have been planned with an older reading, which found other rows or prompts in some files."""

import logging
import uuid

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.columns import ResultColumns
from airflow_llm_provider.checkpoint.destination import is_final
from airflow_llm_provider.checkpoint.plan import READING_VERSION, Plan
from airflow_llm_provider.planning.context import JobContext
from airflow_llm_provider.planning.fingerprint import fingerprint
from airflow_llm_provider.planning.listing import wanted_columns
from airflow_llm_provider.planning.reading import read_parts
from airflow_llm_provider.planning.stored import StoredResults
from airflow_llm_provider.sources.base import Shard
from airflow_llm_provider.sources.files import is_text

log = logging.getLogger(__name__)


def finished_plan(
    context: JobContext, stored: StoredResults, files: list[Shard], weights: str | None, engine_stamp: str
) -> Plan | None:
    """Return the older plan itself, if its destination is finished and this run has nothing to add or to change."""
    job, old = context.job, stored.plan
    if not (old and old.reading < READING_VERSION and stored.finished and old.parts) or job.csv:
        return None
    if {(file.name, file.stamp) for file in files} != {(shard.name, shard.stamp) for shard in old.shards}:
        return None
    if (old.wanted, old.prompt) != (wanted_columns(job), context.prompt.value) or not context.prompt.complete:
        return None
    plan, mode = replace(old, id=uuid.uuid4().hex, engine_stamp=engine_stamp), context.mode(old.schema)
    if old.fingerprint != fingerprint(job, weights, ResultColumns(job, mode, old.schema).carried):
        return None
    if not all(is_final(plan, name, stored.footers.get(name)) for name in plan.parts):
        return None
    first = next(iter(plan.parts.values()))
    # Every reading gives a function the same rows of a Parquet file, so a difference there is the function's own.
    if callable(job.prompt) and not is_text(first.shard.url):
        rendered = next(read_parts(context.source, plan, mode, [first]))
        if rendered.digest.partition("-")[2] != old.prompt_sample:
            return None
    log.info("%s was finished by an earlier release, and is left as it is.", job.folder)
    return plan
