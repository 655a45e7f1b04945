"""A mapped task's instances share its budgets. Each learns from the others' records what they have paid."""

import time
from collections.abc import Sequence

from airflow_llm_provider.checkpoint.batches import Batch, Batches
from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.tries import Try, TryReader
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.planning import OpenJob
from airflow_llm_provider.threads import in_parallel

# A batch ends within a day. If it is still open after this, its instance has given up.
_BATCH_SECONDS = 26 * 3600


class OtherInstances:
    def __init__(self, jobs: Sequence[OpenJob]) -> None:
        self._run, self._stores = jobs[0].run, {one.job.destination_conn_id: one.outputs for one in jobs}
        self._own = {one.job.folder: one.job.destination_conn_id for one in jobs}
        # The rest is by the other instances' folders. Airflow forgets one at its retry, so they are remembered here.
        self._readers: dict[str, TryReader] = {}
        self._tries: dict[str, list[Try]] = {}
        self._try_numbers: dict[str, int | None] = {}
        #: The number of the try that has ended there. The folder is read again only once another has begun.
        self._ended: dict[str, int | None] = {}
        self._sends_batches = jobs[0].job.engine.runtime.kind == "batch"
        self._destinations: dict[str, Destination] = {}
        #: The batches that they have open, or are about to send.
        self.batches: list[Batch] = []

    @property
    def may_release(self) -> bool:
        """Whether a bill is still to come, which may be lower than what its batch holds of the budgets."""
        return any(not batch.unwanted and time.time() < batch.made_at + _BATCH_SECONDS for batch in self.batches)

    @property
    def tries(self) -> list[Try]:
        return [one for tries in self._tries.values() for one in tries]

    @property
    def at_work(self) -> int:
        return len(self._readers) - len(self._ended)

    def read(self) -> None:
        """Read the records of the instances that may still pay for something. This blocks."""
        run = self._run
        if not run.meet:
            return
        own = [{"folder": url, "conn_id": conn_id, "try": run.try_number} for url, conn_id in self._own.items()]
        for other in run.meet(own):
            if (folder := other["folder"]) in self._own:
                continue
            if (conn_id := other["conn_id"]) not in self._stores:
                raise InvalidJob(
                    "A mapped task's instances share its budgets by reading each other's destinations, but another "
                    f"instance reaches {folder} with the Connection {conn_id!r}. Give all the same destination_conn_id."
                )
            destination = self._destinations.setdefault(folder, Destination(self._stores[conn_id], folder))
            self._readers.setdefault(folder, TryReader(destination))
            self._try_numbers[folder] = other["try"]
        self._ended = {folder: number for folder, number in self._ended.items() if number == self._try_numbers[folder]}
        folders = [folder for folder in self._readers if folder not in self._ended]
        # Batches are read first, so that one which is billed meanwhile is counted twice, and not missed.
        stored = list(in_parallel(Batches, self._destinations.values())) if self._sends_batches else []
        found = in_parallel(lambda folder: self._readers[folder].read(run.id), folders)
        self._tries = self._tries | dict(zip(folders, found, strict=True))
        self.batches = [batch for some in stored for batch in some.all if batch.is_open]
        for folder in folders:
            number = self._try_numbers[folder]
            last = next(reversed(self._tries[folder]), None)
            # A try that waits for a batch goes on later, under the same number.
            if last and last.try_number == number and last.state != "running" and not last.through_batch:
                self._ended[folder] = number
