"""Before a job is planned, looks at the batches that its destination has, and ends those that no round will see to."""

import logging
from collections.abc import Mapping, Sequence

from airflow_llm_provider.checkpoint.batches import Batch, Batches
from airflow_llm_provider.engines import Engine
from airflow_llm_provider.engines.batch_apis import connect
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import Job, parse_engine
from airflow_llm_provider.planning import OpenJob
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.runtimes.batch import BatchAPI
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Login, RunInfo
from airflow_llm_provider.working.batches.replies import OpenBatch
from airflow_llm_provider.working.batches.tracker import Tracker
from airflow_llm_provider.working.batches.waiting import Waiting, Watch, described

log = logging.getLogger(__name__)


def uses_batches(job: Job) -> bool:
    """A preview is there to be looked at now, so it asks live."""
    return isinstance(job.engine.runtime, BatchAPI) and not job.preview


def owner_of(run: RunInfo) -> str:
    """Name a try. A task that is deferred goes on in the same one."""
    return f"{run.id} {run.task_id} {run.try_number}"


async def look_in(jobs: Sequence[OpenJob]) -> list[Batch]:
    """Bring the records up to date, and return them. Raise ``Waiting`` while batches of another runtime still run."""
    return [batch for opened in jobs for batch in await _look_in(opened)]


async def look_in_until_ended(jobs: Sequence[OpenJob]) -> None:
    """Do as ``look_in`` does, for a group whose workers will ask live, and wait here."""
    while live := [opened for opened in jobs if not uses_batches(opened.job)]:
        try:
            await look_in(live)
            return
        except Waiting as waiting:
            await waiting.watch.wait(jobs[0].logins)


async def _look_in(opened: OpenJob) -> list[Batch]:
    batches, engine, owner = await off_loop(Batches, opened.destination), opened.job.engine, owner_of(opened.run)
    if not batches.all:
        return []
    addresses = list(engine.runtime.addresses(Deployment(engine, opened.logins)))
    here = [batch for batch in batches.all if [batch.address] == addresses and batch.engine["kind"] == engine.kind]
    for batch in [batch for batch in batches.all if batch.state != "deleted"]:
        if not (batch in here and uses_batches(opened.job)):
            former = _reachable(batch, opened.logins) or (engine if batch in here else None)
            if former is None and batch.is_open:
                raise InvalidJob(
                    f"{opened.job.folder} has a batch at {batch.address}, whose Connection this job doesn't name. "
                    f"Run `airflow-llm cancel {opened.job.folder}`, which keeps its finished rows, and then this job."
                )
            if former:
                alike = [one for one in batches.all if one.engine == batch.engine]
                await withdraw(batches, alike, former, opened.logins, "the job has moved to another runtime")
    if uses_batches(opened.job):
        async with connect(engine, opened.logins) as service:
            for batch in here:
                await Tracker(service, batches, owner).look(batch)
    for batch in [one for one in batches.all if one.state == "deleted" and one.owner != owner]:
        await off_loop(batches.remove, batch)
    return batches.all


async def withdraw(
    batches: Batches, some: Sequence[Batch], engine: Engine, logins: Mapping[str, Login], reason: str
) -> None:
    """Cancel batches, and keep their answers among the destination's calls. Raise ``Waiting`` until all have ended."""
    async with connect(engine, logins) as service:
        for batch in some:
            tracker = Tracker(service, batches, batch.owner)
            await tracker.look(batch)
            await tracker.cancel([batch], reason)
        for batch in some:
            if batch.state == "ended":
                await _collect(OpenBatch.of(batch), tracker)
        if out := [batch for batch in some if batch.is_out]:
            raise Waiting(await tracker.watch(out, Watch(engine=described(engine))))


def _reachable(batch: Batch, logins: Mapping[str, Login]) -> Engine | None:
    engine = parse_engine(batch.engine)
    if not logins.keys() >= set(engine.conn_ids()):
        return None
    return engine if list(engine.runtime.addresses(Deployment(engine, logins))) == [batch.address] else None


async def _collect(one: OpenBatch, tracker: Tracker) -> None:
    await one.read(tracker, Scratch(bool(disk_room())))
    await off_loop(one.keep_unclaimed, tracker)
    await off_loop(tracker.batches.bill_sender, one.batch, one.bill)
    await tracker.close(one.batch, one.status)
