"""``read_answers`` checks an eval's results, reads them, and finds the column that has each role."""

import json
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa

from airflow_llm_provider.checkpoint.destination import MANIFEST
from airflow_llm_provider.checkpoint.whole import require_whole
from airflow_llm_provider.errors import InvalidInput, InvalidJob, NotFound
from airflow_llm_provider.evals.answers import Answers, ColumnRoles
from airflow_llm_provider.evals.history import SCORES, is_below
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.sources.tables import read_table
from airflow_llm_provider.storage import Storage, join, normalise

#: An eval is worked out in memory.
MAX_ROWS = 1_000_000


def read_answers(storage: Storage, spec: Eval) -> Answers:
    source = FileSource(storage, list(map(normalise, spec.results)), spec.csv, spec.columns_named())
    _check_results(source, normalise(spec.destination))
    answers = Answers(read_table(source), ColumnRoles(), str(source))

    def column(option: str, *, needed: bool) -> str | None:
        """A column may be absent if the user didn't name it and this eval can do without it."""
        name: str = getattr(spec, option)
        return name if needed or name != Eval.model_fields[option].default or answers.find(name) else None

    roles = ColumnRoles(
        id=column("id_column", needed=bool(spec.baseline or spec.history or spec.baselines)),
        response=column("response_column", needed=any(each.needs_response for each in spec.scorer)),
        expected=spec.expected,
        sample=spec.sample_column or next(filter(answers.find, (f"{x}sample" for x in answers.job_prefixes)), None),
    )
    answers = replace(answers, roles=roles)
    answers.check_ids(repeats_allowed=spec.cluster_by == spec.id_column)
    pa.default_memory_pool().release_unused()
    return answers


def model_of(storage: Storage, spec: Eval, answers: Answers) -> str | None:
    """Name the model that gave the answers, if one batch job wrote them. A judge's manifest names only the judge."""
    url = normalise(spec.results[0])
    if len(spec.results) == len(answers.job_prefixes) == 1 and not storage.stat(url):
        with suppress(NotFound, ValueError, KeyError):
            return str(json.loads(storage.read(join(url, MANIFEST)))["model"])
    return None


def _check_results(source: FileSource, destination: str) -> None:
    shards, scores = source.shards(), join(destination, SCORES)
    if any(is_below(scores, url) for url in source.urls) or any(shard.url == scores for shard in shards):
        raise InvalidJob(f"The scored rows would land among the results, in {destination}. Choose another destination.")
    require_whole(source.storage, source.urls, (shard.url for shard in shards))
    rows = 0
    for shard in shards:
        if (rows := rows + source.describe(shard).rows) > MAX_ROWS:
            raise InvalidInput(f"An eval takes at most {MAX_ROWS:,} rows, and {source} has more. Score a sample.")
