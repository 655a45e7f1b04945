"""Says how far a destination is, without changing it."""

from datetime import UTC, datetime
from typing import Any, NamedTuple

from airflow_llm_provider.checkpoint.batches import Batches
from airflow_llm_provider.checkpoint.counts import total
from airflow_llm_provider.checkpoint.destination import MANIFEST, PAUSED, SUCCESS, Destination
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.paid import money, paid_by
from airflow_llm_provider.checkpoint.tries import TryReader, latest_by_worker, read_shares
from airflow_llm_provider.errors import InvalidInput

# A try saves its record every few seconds.
_SILENT_SECONDS = 120


class Status(NamedTuple):
    text: str
    #: The number of rows that are done, and the number of all rows.
    done: int
    rows: int


def describe_status(destination: Destination) -> Status:
    if (plan := destination.read_plan()) is None:
        raise InvalidInput(f"{destination.url} has no _plan.json, so no job has run there. Check the path.")
    inventory = Inventory(destination)
    files, right, (in_parts, in_journal) = inventory.files, inventory.right_parts(plan), inventory.count(plan)
    counts = total([in_parts, in_journal])
    manifest = destination.read_json(MANIFEST, dict[str, Any]) if SUCCESS in files else None
    tries = [] if manifest else latest_by_worker(TryReader(destination).read(plan_id=plan.id), plan.id)
    states = {one.state for one in tries}
    if "failed" in states and "running" not in states:
        state = "Not finished: its last try failed. The run's log and report say why, and what to do."
    elif PAUSED in files and "paused" in states:
        state = "Paused at a limit. Running the job again, or clearing its Dag run, carries on."
    elif manifest is None:
        state = "Not finished: it is running, or was stopped. Running the job again resumes it."
    elif not destination.is_whole():
        state = "Finished, but parts have changed since. Run the job again to mend them."
    else:
        state = f"Finished at {manifest['finished_at']}."
    shares = [] if manifest else read_shares(destination, plan.id)
    workers = {number: f"not started, {left:,} rows left" if left else "finished" for number, left in enumerate(shares)}
    for one in tries:
        silent = one.state == "running" and (datetime.now(UTC) - one.saved_at).total_seconds() > _SILENT_SECONDS
        ending = f"silent since {one.saved_at.isoformat(timespec='seconds')}" if silent else one.state
        ending += f" at {one.stats.paused}" if one.stats.paused else ""
        workers[one.worker] = f"{ending}, {one.done_rows:,} of {one.rows:,} rows, {one.stats.paid_tokens:,} tokens paid"
        if (cost := paid_by([one]).cost) is not None:
            workers[one.worker] += f", at a cost of {money(cost)}"
    out = [] if manifest else [batch for batch in Batches(destination).all if batch.is_out]
    lines = [
        state,
        f"Model: {plan.fingerprint['engine'].get('model')}" + (f" at {plan.weights}" if plan.weights else ""),
        f"Rows: {counts.rows:,} of {plan.rows:,} done, {in_journal.rows:,} of them in the journal",
        f"Parts: {len(right):,} of {len(plan.parts):,} written",
        f"So far there are {counts.failed:,} failed rows, and {counts.cut_off:,} cut off",
        counts.explain_errors(),
        f"{counts.forgotten:,} of the rows were erased" if counts.forgotten else "",
        f"{len(out):,} batch(es) with {sum(one.requests for one in out):,} requests are at the service" if out else "",
        *(f"Worker {number + 1} of {len(workers)}: {said}" for number, said in sorted(workers.items())),
    ]
    return Status("\n".join(filter(None, lines)), counts.rows, plan.rows)
