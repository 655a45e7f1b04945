"""Finds out what a destination holds already, and whether a new plan may have it."""

import dataclasses
import logging
from dataclasses import dataclass

from airflow_llm_provider.checkpoint.destination import MANIFEST, SUCCESS, Destination, Footer, is_final
from airflow_llm_provider.checkpoint.journal import decode_answers, read_segments
from airflow_llm_provider.checkpoint.plan import Plan, Provenance
from airflow_llm_provider.errors import WouldMixResults
from airflow_llm_provider.job import Job
from airflow_llm_provider.planning.fingerprint import differences

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class StoredResults:
    plan: Plan | None
    footers: dict[str, Footer | None] = dataclasses.field(default_factory=dict)
    #: The provenance of every part and every page of the journal, each with its part's name.
    found: list[tuple[str, Provenance]] = dataclasses.field(default_factory=list)
    #: Those of them that hold an answer which is right under the stored plan. This is the work that was paid for.
    answered: list[tuple[str, Provenance]] = dataclasses.field(default_factory=list)
    finished: bool = False


def read_stored(destination: Destination, job: Job) -> StoredResults:
    plan, files = destination.read_plan(), destination.files()
    footers = destination.footers(files)
    ours = {name for name, footer in footers.items() if footer or (plan and name in plan.parts)}
    visible = [name for name in files if not any(piece.startswith(("_", ".")) for piece in name.split("/"))]
    if strangers := [name for name in visible if name not in ours]:
        if tables := [name for name in strangers if name.lower().endswith(".parquet")]:
            raise WouldMixResults(
                f"{destination.url} holds {tables[0]}, which this provider didn't write and will never delete. "
                "Readers would take it for results. Use a folder of its own as the destination."
            )
        log.warning("%s holds %s, which is no result. Some readers will stumble on it.", destination.url, strangers[0])
    if job.preview:
        return StoredResults(None)
    if plan is None and ours and job.overwrite is not True:
        raise WouldMixResults(
            f"{destination.url} holds results, but not the _plan.json that says what made them. "
            "Set overwrite=True to replace them, or use another destination."
        )
    found = {(name, footer.provenance): footer.counts.answered > 0 for name, footer in footers.items() if footer}
    for _, pages in read_segments(destination, files):
        for name, page in pages.items():
            if not found.get(key := (name, page.provenance)):
                found[key] = any(answer.error is None for answer in decode_answers(page.answers).values())
    answered = [
        (name, provenance)
        for (name, provenance), has_answer in found.items()
        if has_answer and plan and plan.accepts(name, provenance)
    ]
    # A run withdraws _SUCCESS just before it writes its own plan, and may have been killed in between.
    whole = MANIFEST in files and plan and all(is_final(plan, name, footers.get(name)) for name in plan.parts)
    return StoredResults(plan, footers, list(found), answered, finished=SUCCESS in files or bool(whole))


def refuse_to_mix(job: Job, stored: StoredResults, plan: Plan) -> None:
    """Raise if the plan would drop paid work and ``overwrite`` doesn't allow that."""
    lost = [(name, provenance) for name, provenance in stored.answered if not plan.accepts(name, provenance)]
    if stored.plan is None or not stored.answered:
        return
    of_inputs = _recounted(stored.plan, plan)
    if not lost and not of_inputs:
        return
    of_job = list(differences(stored.plan.fingerprint, plan.fingerprint))
    now = {shard.name: {digest.partition("-")[0] for digest in shard.digests} for shard in plan.shards}
    for name, provenance in lost if not of_job else ():
        shard = stored.plan.parts[name].shard.name
        if shard not in now:
            of_inputs[shard] = f"{shard} is gone from the source"
        elif provenance.digest.partition("-")[0] not in now[shard]:
            of_inputs.setdefault(shard, f"the rows of {shard} have changed")
        elif stored.plan.prompt != plan.prompt:
            of_job = list(differences(stored.plan.prompt, plan.prompt))
        elif callable(job.prompt) and stored.plan.reading == plan.reading:
            of_job = ["the prompt function gives other prompts"]
        else:
            of_inputs.setdefault(shard, f"the rows of {shard} give other prompts")
    changes = [*of_job, *of_inputs.values()]
    listed = "".join(f"\n  - {change}" for change in changes[:10])
    listed += f"\n  - and {len(changes) - 10:,} more" if changes[10:] else ""
    if stored.plan.reading != plan.reading:
        listed += "\nAn earlier release made these results, and it misread some files that this one reads as written."
    if job.overwrite is True or (job.overwrite == "inputs" and not of_job):
        log.info("Some results in %s will be replaced or removed, as overwrite allows:%s", job.folder, listed)
        return
    allow = "overwrite=True" if of_job else 'overwrite="inputs"'
    raise WouldMixResults(
        f"{job.folder} holds results that this run would make differently:{listed}\n"
        f"Nothing was changed. Use another destination, or set {allow} to redo what differs."
    )


def _recounted(old: Plan, new: Plan) -> dict[str, str]:
    """Describe the shards that haven't changed, but in which another number of rows is found now."""
    before = {(shard.name, shard.stamp): shard.rows for shard in old.shards}
    return {
        shard.name: f"{shard.name} was read as {rows:,} row(s), and is now read as {shard.rows:,}"
        for shard in new.shards
        if (rows := before.get((shard.name, shard.stamp), shard.rows)) != shard.rows
    }
