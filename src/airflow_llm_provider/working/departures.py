"""A finished destination keeps nothing of a row that has left it, among its calls or in its old reports."""

import uuid
from collections.abc import Iterable

import msgspec

from airflow_llm_provider.checkpoint.destination import CALLS, Destination
from airflow_llm_provider.checkpoint.dropping import drop_answers
from airflow_llm_provider.checkpoint.in_use import KeysInUse
from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.checkpoint.plan import Plan
from airflow_llm_provider.checkpoint.replaced import REPLACED, Replaced
from airflow_llm_provider.checkpoint.wordings import WORDINGS
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.reporting.report import RunReport
from airflow_llm_provider.storage import join
from airflow_llm_provider.threads import in_parallel


def note_replaced(inventory: Inventory, plan: Plan) -> None:
    """Note whose results are about to go, so that the job's last step still knows, in whichever try that comes."""
    if rows := _replaced(inventory, plan):
        name = f"{REPLACED}{uuid.uuid4().hex}.json"
        inventory.destination.write(name, msgspec.json.encode(Replaced(rows=rows)))


def remove_traces(planned: PlannedJob, inventory: Inventory, report: RunReport) -> None:
    """Remove what is left of earlier rows, unless the results that were replaced were of the very same rows."""
    destination, right = planned.destination, inventory.right_parts(planned.plan)
    notes = [name for name in inventory.files if name.startswith(REPLACED)]
    before = _replaced(inventory, planned.plan).union(*_noted(destination, notes))
    if before - {footer.provenance.digest.partition("-")[0] for footer in right.values()}:
        report.blank_earlier(planned)
        destination.delete(inventory.files.keys() & {WORDINGS})
        if inventory.has_calls:
            in_use = KeysInUse()
            for keys in in_parallel(destination.read_keys, right, 8):
                in_use.add(keys.joined())
            drop_answers(planned.outputs, join(destination.url, CALLS), lambda key, _: key not in in_use)
    destination.delete(notes)


def _replaced(inventory: Inventory, plan: Plan) -> set[str]:
    gone = (saved for saved in inventory if not plan.accepts(saved.name, saved.provenance))
    return {saved.provenance.digest.partition("-")[0] for saved in gone} - {""}


def _noted(destination: Destination, names: Iterable[str]) -> Iterable[set[str]]:
    return (note.rows for name in names if (note := destination.read_json(name, Replaced)))
