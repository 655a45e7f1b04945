"""What becomes of a job that has reached a limit, and of a job that would read its unfinished results."""

import contextlib
from collections.abc import Iterable, Mapping, Sequence

from airflow_llm_provider.checkpoint.counts import Counts
from airflow_llm_provider.checkpoint.destination import PAUSED, SUCCESS
from airflow_llm_provider.checkpoint.plan import PART_NAME
from airflow_llm_provider.checkpoint.status import count_saved
from airflow_llm_provider.checkpoint.tries import RunStats
from airflow_llm_provider.errors import InvalidInput, Paused, StorageError
from airflow_llm_provider.planning.context import JobContext, raise_failures
from airflow_llm_provider.reporting.summary import Summary, summarise
from airflow_llm_provider.sources.base import Shard
from airflow_llm_provider.storage import join
from airflow_llm_provider.threads import in_parallel


def raise_if_paused(context: JobContext, by_worker: Sequence[RunStats]) -> None:
    """Raise ``Paused``, with the job's summary, if one of its workers has paused."""
    job, plan = context.job, context.plan
    if not (plan and (limit := next(filter(None, (stats.paused for stats in by_worker)), None))):
        return
    saved = count_saved(context.destination, plan)
    if not (left := plan.rows - saved.done) and not saved.in_journal.rows:  # Another try has done the rest.
        return
    which = f"pause_at, {job.pause_at}" if limit == "pause_at" else f"its token_budget of {job.token_budget:,}"
    carry_on = "clear the Dag run" if context.run.dag_id else "run it again"
    if limit == "pause_at" and "T" in (job.pause_at or ""):
        carry_on = f"set a later pause_at, and {carry_on}"
    raise Paused(
        f"The run has paused at {which}, with {left:,} of {plan.rows:,} rows left. Its answers are saved in "
        f"{job.folder}. To carry on, {carry_on}.",
        summarise(job, saved.counts, by_worker) | {"paused": True, "rows_left": left},
    )


def paused_by_upstream(context: JobContext, upstream: JobContext) -> Paused:
    """Describe a job that has not been planned, and so doesn't know how many rows it has."""
    summary = summarise(context.job, Counts(), []) | {"paused": True, "rows_left": None}
    return Paused(f"It was not run, because it reads the results of {upstream.job.label}, which has paused.", summary)


def summaries_of(contexts: Sequence[JobContext], finished: Mapping[JobContext, Summary]) -> list[Summary]:
    """Return each job's summary or, if jobs have paused and none has failed, raise ``Paused`` with that list."""
    paused = {context: context.failure for context in contexts if isinstance(context.failure, Paused)}
    if len(paused) + len(finished) < len(contexts):
        raise_failures(contexts)
    summaries = [paused[context].summary if context in paused else finished[context] for context in contexts]
    if len(contexts) == len(paused) == 1:
        raise Paused(str(contexts[0].failure), summaries)
    if paused:
        listed = "".join(f"\n- {each.job.name or each.job.folder}: {error}" for each, error in paused.items())
        raise Paused(f"{len(paused)} of {len(contexts)} jobs have paused:{listed}", summaries)
    return summaries


def refuse_paused_sources(context: JobContext, shards: Iterable[Shard]) -> None:
    """A paused destination reads as a table, without some of its rows. It may not even have a part yet."""

    def is_paused(folder: str) -> bool:
        with contextlib.suppress(StorageError):  # The credentials may reach only the files that are named.
            return bool(context.inputs.stat(join(folder, PAUSED)) and not context.inputs.stat(join(folder, SUCCESS)))
        return False

    urls = {shard.url for shard in shards}
    folders = {folder for folder, _, name in (url.rpartition("/") for url in urls) if PART_NAME.fullmatch(name)}
    folders |= {url for url in context.job.source_urls if "*" not in url and url not in urls}
    ordered = sorted(folders - {other.job.destination for other in (context, *context.upstream)})
    for folder, paused in zip(ordered, in_parallel(is_paused, ordered), strict=True):
        if paused:
            raise InvalidInput(
                f"The job that writes {folder} has paused, so rows are missing there. Let that job finish first."
            )
