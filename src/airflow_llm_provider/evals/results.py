"""Read the answers that an eval is to score."""

from __future__ import annotations

from dataclasses import replace

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.evals import folder
from airflow_llm_provider.evals.answers import Answers, Columns
from airflow_llm_provider.evals.spec import Eval
from airflow_llm_provider.job.job import PREVIEW_FOLDER
from airflow_llm_provider.pipeline.results.destination import PLAN, SUCCESS
from airflow_llm_provider.storage import Storage, join, normalise
from airflow_llm_provider.tables import describe, find_shards, read_table

#: An eval is worked out in memory.
MAX_ROWS = 1_000_000


def read(storage: Storage, spec: Eval) -> Answers:
    sources, destination = list(map(normalise, spec.results)), normalise(spec.destination)
    shards = find_shards(storage, sources)
    scores = join(destination, folder.SCORES)
    if any(folder.is_below(scores, source) for source in sources) or any(shard.url == scores for shard in shards):
        raise InvalidJob(f"The scored rows would land among the results, in {destination}. Choose another destination.")
    for source in sources:
        _check_whole(storage, source, [shard.url for shard in shards])
    rows = 0
    for shard in shards:
        if (rows := rows + describe(storage, shard).rows) > MAX_ROWS:
            raise InvalidInput(f"An eval takes at most {MAX_ROWS:,} rows, and {sources[0]} has more. Score a sample.")

    answers = Answers(read_table(storage, sources), Columns(response=spec.response_column), ", ".join(sources))
    answers = replace(answers, columns=_columns(answers, spec))
    answers.check_ids(repeats_allowed=spec.cluster_by == spec.id_column)
    return answers


def _check_whole(storage: Storage, source: str, files: list[str]) -> None:
    """A batch job that hasn't finished leaves a folder that reads as a table, without some of its rows."""
    if source.endswith(f"/{PREVIEW_FOLDER}") or not any(folder.is_below(file, source) for file in files):
        return
    if storage.stat(join(source, PLAN)) and not storage.stat(join(source, SUCCESS)):
        raise InvalidInput(f"The batch job that writes {source} hasn't finished: there is no _SUCCESS. Run it again.")


def _columns(answers: Answers, spec: Eval) -> Columns:
    """A column that the user didn't name, and that this eval can do without, may be absent."""

    def wanted(option: str, *, needed: bool) -> str | None:
        name: str = getattr(spec, option)
        return name if needed or name != Eval.model_fields[option].default or answers.find(name) else None

    samples = [f"{prefix}sample" for prefix in answers.jobs]
    return Columns(
        id=wanted("id_column", needed=bool(spec.baseline or spec.history)),
        response=wanted("response_column", needed=any(each.needs_response for each in spec.scorer)),
        expected=spec.expected,
        sample=spec.sample_column or next(filter(answers.find, samples), None),
    )
