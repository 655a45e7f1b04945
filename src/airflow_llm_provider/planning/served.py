"""A hosted model can change behind its name. The name that the server gives in its replies then shows it."""

from collections.abc import Collection

from airflow_llm_provider.checkpoint.batches import Batches
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.planning.caches import Caches
from airflow_llm_provider.planning.foresight import foresee
from airflow_llm_provider.planning.planned import PlannedJob
from airflow_llm_provider.runtimes.batch import BatchAPI
from airflow_llm_provider.threads import first_of, off_loop
from airflow_llm_provider.types import Bill

# A gateway may spread its requests over deployments of one model that have different names.
_MOST_PROBES = 8
_ROWS_FOR_NAMES = 20_000


def names_in_results(planned: PlannedJob, inventory: Inventory) -> set[str]:
    """Return the names under which the destination's results were answered, if they are this model's."""
    if not (inventory.plan and inventory.paid and inventory.plan.model == planned.plan.model):
        return set()
    return {name for counts in inventory.count(inventory.plan) for name in counts.models}


def names_in_doubt(planned: PlannedJob, in_results: set[str], caches: Caches) -> set[str]:
    """Return the names of the stored answers that the job would use, if the server must say whether they still hold.

    That is so where new answers would join them, or where the cache has answers under several names. This blocks.
    """
    cache = caches.open(planned.job)
    if not (in_results or cache):
        return set()
    names, rows, asks = set(in_results), 0, False
    for _, classified in foresee(planned, planned.pending, cache):
        names.update(answer.model for answer in classified.results.values() if answer.model)
        rows, asks = rows + len(classified.results) + len(classified.unanswered), asks or bool(classified.unanswered)
        if asks and (names or rows > _ROWS_FOR_NAMES):
            break
    if asks and cache and cache.has_answers and not names:  # A steps function's calls can't be foreseen.
        return {planned.deployment.model}
    return names if asks or (names != in_results and len(names) > 1) else set()


async def served_names(planned: PlannedJob, expected: Collection[str], bill: Bill) -> frozenset[str]:
    """Ask the server for its model's name, with requests that hold no row, until it has given all that are expected."""
    if isinstance(planned.job.engine.runtime, BatchAPI) and not planned.job.preview:
        # A batch deployment takes no live request. Its replies say the name, before any of them joins the results.
        return (await off_loop(Batches, planned.destination)).served_names()
    mode, names = planned.new_mode(), set[str]()

    async def ask() -> None:
        for _ in range(_MOST_PROBES):
            for probe in mode.probes():
                if not (answer := await RequestGroup(queue).ask(probe)).error:
                    break
            if not answer.model:
                return
            names.add(answer.model)
            if names.issuperset(expected):
                return

    async with Dispatcher(planned.deployment) as dispatcher:
        with dispatcher.open(planned.job.limits(mode)) as queue:
            await first_of(ask(), queue.failed())
    bill.add(queue.bill)
    return frozenset(names)
