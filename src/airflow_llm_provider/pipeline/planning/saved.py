"""What a destination holds already, and whether a new plan may have it."""

from __future__ import annotations

import dataclasses
import logging
from dataclasses import dataclass

from airflow_llm_provider.errors import WouldMixResults
from airflow_llm_provider.job import Job
from airflow_llm_provider.pipeline.planning.fingerprint import differences
from airflow_llm_provider.pipeline.results.destination import Destination, Footer
from airflow_llm_provider.pipeline.results.journal import read_segments
from airflow_llm_provider.pipeline.results.plan import Plan, Seal

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Saved:
    plan: Plan | None
    footers: dict[str, Footer | None] = dataclasses.field(default_factory=dict)
    #: The seals of all results in parts and the journal, each with its part's name.
    seals: list[tuple[str, Seal]] = dataclasses.field(default_factory=list)
    #: Those that hold an answer that is right under the saved plan: the work that has been paid for.
    paid: list[tuple[str, Seal]] = dataclasses.field(default_factory=list)


def read_saved(destination: Destination, job: Job) -> Saved:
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
        return Saved(None)
    if plan is None and ours and job.overwrite is not True:
        raise WouldMixResults(
            f"{destination.url} holds results, but not the _plan.json that says what made them. "
            "Set overwrite=True to replace them, or use another destination."
        )
    found = [(name, footer.seal, footer.counts.answered > 0) for name, footer in footers.items() if footer]
    for _, pages in read_segments(destination, files):
        for name, page in pages.items():
            found.append((name, page.seal, any(answer.error is None for answer in page.answers.values())))
    paid = [(name, seal) for name, seal, answered in found if answered and plan and plan.accepts(name, seal)]
    return Saved(plan, footers, [(name, seal) for name, seal, _ in found], paid)


def refuse_to_mix(job: Job, saved: Saved, plan: Plan) -> None:
    """Raise if the plan would drop paid work and ``overwrite`` doesn't allow that."""
    lost = [(name, seal) for name, seal in saved.paid if not plan.accepts(name, seal)]
    if not lost or saved.plan is None:
        return
    of_job = list(differences(saved.plan.fingerprint, plan.fingerprint))
    of_inputs: dict[str, str] = {}
    now = {shard.name: {key.partition("-")[0] for key in shard.verified} for shard in plan.shards}
    for name, seal in lost if not of_job else ():
        shard = saved.plan.parts[name].shard.name
        if shard not in now:
            of_inputs[shard] = f"{shard} is gone from the source"
        elif seal.key.partition("-")[0] not in now[shard]:
            of_inputs[shard] = f"the rows of {shard} have changed"
        elif not of_job:
            of_job = list(differences(saved.plan.prompt, plan.prompt)) or ["the prompt function gives other prompts"]
    changes = [*of_job, *of_inputs.values()]
    listed = "".join(f"\n  - {change}" for change in changes[:10])
    listed += f"\n  - and {len(changes) - 10:,} more" if changes[10:] else ""
    if job.overwrite is True or (job.overwrite == "inputs" and not of_job):
        log.info("Some results in %s will be replaced or removed, as overwrite allows:%s", job.folder, listed)
        return
    allow = "overwrite=True" if of_job else 'overwrite="inputs"'
    raise WouldMixResults(
        f"{job.folder} holds results that this run would make differently:{listed}\n"
        f"Nothing was changed. Use another destination, or set {allow} to redo what differs."
    )
