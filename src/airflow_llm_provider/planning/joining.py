"""A group's workers and its last task work under the plans that its first task wrote, and each reads the Dag anew."""

from collections.abc import Sequence

from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.plan import MIXED_CODE
from airflow_llm_provider.errors import PlanReplaced
from airflow_llm_provider.planning.changes import Recheck
from airflow_llm_provider.planning.fingerprint import differences, fingerprint, templates
from airflow_llm_provider.planning.identity import ModelIdentity, identify
from airflow_llm_provider.planning.opened import OpenJob
from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.runtimes import Deployment

_RUN_AGAIN = "Run the plan task again."


def join_plan(opened: OpenJob, plan_id: str | None) -> PlannedJob | None:
    """Take up the plan with this id, unless the job has changed since. This blocks."""
    if not plan_id:
        return None
    plan = opened.destination.join(plan_id)
    if plan.pin:
        opened.source.stay_at(plan.pin)
    planned = PlannedJob(**vars(opened), plan=plan, pending=list(plan.parts.values()))
    if plan.parts and plan.reading > 1:
        model = {name: value for name, value in plan.fingerprint.items() if name in ("revision", "files", "served_as")}
        own = fingerprint(opened.job, {"engine": opened.job.engine.identity(), **model}, planned.columns.carried)
        if change := next(differences(plan.fingerprint | plan.prompt, own | templates(opened.job)), None):
            raise PlanReplaced(f"The job has changed since it was planned: {change}. {_RUN_AGAIN}")
    return planned


def identify_as_planned(opened: OpenJob, planned: Sequence[PlannedJob]) -> ModelIdentity:
    """Identify the model that this worker would load, and refuse another than the planned one. This blocks."""
    plans = [one.plan for one in planned if one.plan.parts]
    model = identify(Deployment(opened.job.engine, opened.logins), plans)
    for plan in plans:
        # The plan task may have had only the user's revision for what this worker can see.
        vouched = (None, opened.job.engine.revision)
        seen = {name: value for name, value in model.entries.items() if plan.fingerprint.get(name) not in vouched}
        if change := next(differences({name: plan.fingerprint[name] for name in seen}, seen), None):
            raise PlanReplaced(f"This worker has another model than was planned: {change}. {_RUN_AGAIN}")
    return model


def check_same_code(planned: PlannedJob) -> None:
    """Refuse results of workers that ran different versions of the user's function, as when the Dag was edited.

    Earlier runs' parts count too. A prompt function's are rendered again, and others are replayed if stamps differ.
    """
    inventory, plan = Inventory(planned.destination), planned.plan
    made = [saved for saved in inventory if not saved.entry and plan.accepts(saved.name, saved.provenance)]
    if not any(saved.provenance.plan == plan.id for saved in made):
        return
    stamps = {saved.provenance.code for saved in made}
    reads = {read for saved in made for read in saved.provenance.reads or ()}
    if len(stamps) < 2 and MIXED_CODE not in stamps and len(dict(reads)) == len(reads):
        if not callable(planned.job.prompt):
            return
        stored = {saved.name: saved.provenance.digest.split("-")[1] for saved in made}
        parts = planned.render(plan.parts[name] for name in stored)
        made = [saved for saved, now in zip(made, parts, strict=True) if stored[saved.name] != now.of_requests]
    recheck = Recheck(planned, inventory, plan, None)
    recheck.compare(made)
    if changes := [*recheck.of_job, *recheck.of_inputs.values()]:
        shown = "".join(f"\n{note}" for note in recheck.notes)
        raise PlanReplaced(f"The job has changed while its workers ran: {changes[0]}.{shown}\n{_RUN_AGAIN}")
