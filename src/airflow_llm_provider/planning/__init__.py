"""Finds out what a destination holds, what of it is still right, and what is left to ask. No engine starts for that."""

import dataclasses
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import NoReturn

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.journal import journal_files, write_journal
from airflow_llm_provider.checkpoint.replaced import note_strays
from airflow_llm_provider.checkpoint.tries import write_shares
from airflow_llm_provider.checkpoint.wordings import WORDINGS
from airflow_llm_provider.job import Job
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.carry_over import carry_over
from airflow_llm_provider.planning.chain import check_chains
from airflow_llm_provider.planning.changes import confirm_or_refuse, refuse_unless_allowed
from airflow_llm_provider.planning.draft import draft, take_inventory
from airflow_llm_provider.planning.identity import LoadedModel, ModelIdentity, identify
from airflow_llm_provider.planning.opened import Logins, OpenJob, open_jobs
from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.planning.served import names_in_doubt, names_in_results, served_names
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.threads import Stop, first_of, off_loop, run_until_stopped
from airflow_llm_provider.types import Bill

__all__ = ["OpenJob", "PlannedJob", "check_jobs", "deployment_for", "open_jobs", "plan_job", "plan_jobs", "take_over"]

log = logging.getLogger(__name__)

Meanwhile = Callable[[OpenJob, ModelIdentity, Inventory], Awaitable[NoReturn]]


def check_jobs(jobs: Sequence[Job], logins: Logins) -> list[PlannedJob | None]:
    """Make every check that a run would, and write nothing."""
    return run_until_stopped(plan_jobs(open_jobs(jobs, logins, writes=False), is_check=True), Stop())[1]


async def plan_jobs(
    opened: Sequence[OpenJob],
    loaded: LoadedModel | None = None,
    *,
    workers: int = 0,
    meanwhile: Meanwhile | None = None,
    is_check: bool = False,
) -> tuple[ModelIdentity, list[PlannedJob | None]]:
    """Identify the model, and plan a task's jobs. One gets None if it is skipped, or waits for another's results.

    :param workers: How many other tasks will do the work, if this one only plans it.
    :param meanwhile: Runs beside the planning of each job, until that has ended.
    :param is_check: Whether nothing will be asked, so that this machine needn't have the model.
    """
    first = opened[0]
    inventories = [await off_loop(take_inventory, one) for one in opened]
    earlier = await off_loop(lambda: [one.plan for one in inventories if one.plan and (one.paid or one.is_finished)])
    model = await off_loop(identify, Deployment(first.job.engine, first.logins), earlier, loaded, is_check=is_check)
    if loaded:
        await off_loop(model.check_unchanged)
    for_cache = any(one.job.answer_cache for one in opened)
    if first.writes or (for_cache and not (is_check and model.unseen)):
        model.require_known(earlier, for_cache=for_cache, loaded_here=not workers)
    caches = Caches(model, writable=False)
    planned: list[PlannedJob | None] = []
    for one, inventory in zip(opened, inventories, strict=True):
        if one.upstream:
            planned.append(None)
        else:
            beside = [meanwhile(one, model, inventory)] if meanwhile else []
            planned.append(await first_of(plan_job(one, caches, inventory), *beside))
    check_chains(opened, planned)
    return model, planned


async def plan_job(opened: OpenJob, caches: Caches, inventory: Inventory | None = None) -> PlannedJob | None:
    """Plan one job, or refuse it. Return None if it has no rows and is to be skipped."""
    inventory = inventory or await off_loop(take_inventory, opened)
    if not (drafted := await off_loop(draft, opened, inventory, caches.model)):
        return None
    planned = await off_loop(confirm_or_refuse, drafted, inventory, caches)
    if not (opened.writes and planned.pending and caches.model.is_remote):
        return planned
    before = await off_loop(names_in_results, planned, inventory)
    if not (doubted := await off_loop(names_in_doubt, planned, before, caches)):
        return planned
    now = await served_names(planned, doubted, probed := Bill())
    if before and now and before.isdisjoint(now):
        old, new = (", ".join(map(repr, sorted(names))) for names in (before, now))
        refuse_unless_allowed(opened.job, [f"the server's replies named the model {old}, and now name it {new}"])
        drafted = await off_loop(draft, opened, inventory, caches.model, min(now))
        planned, before = drafted or planned, set()
    return dataclasses.replace(planned, plan=replace(planned.plan, served=now and now | before), probed=probed)


def take_over(planned: PlannedJob, workers: int = 1) -> None:
    """Write the plan into the destination, which also shows that it can be written. This blocks."""
    destination = planned.destination
    if planned.replaces_answers:  # These go first, so that a kill leaves either plan with all that was paid for.
        write_journal(destination, journal_files(carry_over(planned, Inventory(destination))))
    if planned.strands_calls:
        note_strays(destination)
    if planned.changes_parts:
        destination.withdraw_success()
    destination.take_over(planned.plan)
    if planned.replaces_answers and not planned.confirmed and planned.job.function:
        destination.delete([WORDINGS])
    if workers > 1:
        write_shares(destination, planned.plan.id, planned.rows_left(workers))
    log.info("Planned for %s: %s", planned.job.folder, planned)


def deployment_for(opened: Sequence[OpenJob], model: ModelIdentity) -> Deployment:
    """Say what must be served for these jobs."""
    modes, samplings = frozenset(one.job.mode for one in opened), [one.job.make_mode().sampling for one in opened]
    return dataclasses.replace(model.deployment, modes=modes, samplings=samplings)
