"""The command ``cancel``."""

import logging
from argparse import Namespace
from collections.abc import Iterable, Mapping

from airflow_llm_provider.checkpoint.batches import Batches
from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.errors import InvalidInput
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.storage import Storage, normalise
from airflow_llm_provider.threads import Stop, off_loop, run_until_stopped
from airflow_llm_provider.types import Login
from airflow_llm_provider.working.batches.looking import withdraw
from airflow_llm_provider.working.batches.waiting import Waiting

log = logging.getLogger(__name__)


def cancel_batches(arguments: Namespace, stop: Stop) -> None:
    login = _logins([arguments.conn_id])[arguments.conn_id] if arguments.conn_id else None
    destination = Destination(Storage(login), normalise(arguments.destination))
    if destination.read_plan() is None:
        raise InvalidInput(f"{destination.url} has no _plan.json, so no job has run there. Check the path.")
    if not (found := [batch for batch in Batches(destination).all if batch.state != "deleted"]):
        print(f"{destination.url} has no batch at a service.")
        return
    logins = _logins(conn_id for batch in found for conn_id in parse_engine(batch.engine).conn_ids())
    run_until_stopped(_cancel(destination, logins), stop)
    print(f"{len(found)} batch(es) have ended. Their finished rows are kept, and the job's next run sends the others.")


async def _cancel(destination: Destination, logins: Mapping[str, Login]) -> None:
    done = set[str]()
    while True:  # A task that still runs may change the records meanwhile, so they are read anew.
        batches = await off_loop(Batches, destination)
        if not (left := [batch for batch in batches.all if batch.state != "deleted" and batch.name not in done]):
            return
        alike = [batch for batch in left if batch.engine == left[0].engine]
        for batch in alike:
            batch.withdrawn = True
            await off_loop(batches.save, batch)
        try:
            await withdraw(batches, alike, parse_engine(alike[0].engine), logins, "this command says so")
            done |= {batch.name for batch in alike}
        except Waiting as waiting:
            log.info("Waiting for the service to stop, which can take ten minutes.")
            await waiting.watch.wait(logins)


def _logins(conn_ids: Iterable[str]) -> dict[str, Login]:
    if not (wanted := list(conn_ids)):  # Importing Airflow takes seconds.
        return {}
    from airflow_llm_provider.hooks.connections import logins

    return logins(wanted)
