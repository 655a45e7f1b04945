"""One round of one job: download, answer, send, save, delete at the service, and say what comes next."""

import contextlib
import logging
import random
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from airflow_llm_provider.checkpoint.batches import Batches
from airflow_llm_provider.checkpoint.tries import RunStats, read_tries
from airflow_llm_provider.engines.batch_apis import connect
from airflow_llm_provider.errors import EngineRefused, InvalidJob, PlanReplaced, ProviderError
from airflow_llm_provider.job.limits import pause_time
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.reporting.progress import rows_of
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.working.batches.looking import owner_of
from airflow_llm_provider.working.batches.outbox import Commitments, Outbox
from airflow_llm_provider.working.batches.replies import OpenBatch, Replies
from airflow_llm_provider.working.batches.tracker import Tracker
from airflow_llm_provider.working.batches.waiting import Waiting, Watch, described, poll_seconds
from airflow_llm_provider.working.batches.worker import BatchWorker
from airflow_llm_provider.working.share import WorkerShare
from airflow_llm_provider.working.turns import Turn

log = logging.getLogger(__name__)


async def answer_in_batches(planned: PlannedJob, turn: Turn, commitments: Commitments) -> list[RunStats]:
    """Do a round. After the job's last, return what each of this try's rounds did. Else raise ``Waiting``."""
    await turn.begin_reading()  # This comes first, so that a task's jobs take their turns in order.
    batches, run = await off_loop(Batches, planned.destination), planned.run
    if planned.pending or batches.all:
        async with connect(planned.job.engine, planned.logins) as service:
            tracker = Tracker(service, batches, owner_of(run))
            try:
                await Round(planned, turn, tracker, commitments).run()
            except ProviderError as error:
                if not (error.retryable or isinstance(error, PlanReplaced)):  # No retry will take them up.
                    with contextlib.suppress(ProviderError):
                        await tracker.cancel(batches.all, "the job has failed")
                raise
    tries = await off_loop(read_tries, planned.destination, run.id)
    rounds = [one for one in tries if (one.task_id, one.try_number) == (run.task_id, run.try_number)]
    if any(one.stats.paid_tokens for one in rounds):  # The service works between the rounds.
        rounds[-1].stats.run_seconds = (rounds[-1].saved_at - rounds[0].started_at).total_seconds()
    return [one.stats for one in rounds]


class Round:
    def __init__(self, planned: PlannedJob, turn: Turn, tracker: Tracker, commitments: Commitments) -> None:
        self._planned, self._turn, self._tracker, self._commitments = planned, turn, tracker, commitments
        self._job, self._batches, self._allowance = planned.job, tracker.batches, turn.ledger.allowance

    async def run(self) -> None:
        planned, tracker = self._planned, self._tracker
        await (replies := Replies(tracker, self._job.max_attempts)).load()
        outbox = Outbox(planned, tracker, self._commitments, self._turn.ledger)
        outbox.is_closed = bool(self._failure())
        if self._job.answer_cache:
            self._commitments.awaited[self._job.answer_cache] += replies.places, outbox.added
        share = await off_loop(WorkerShare, planned, 0, 1)
        cache = await off_loop(self._turn.caches.open, self._job)
        classifier = await off_loop(planned.classifier, share.inventory, cache)
        worker = BatchWorker(share, classifier, self._turn, tracker, replies, outbox)
        ended = [one for one in replies.open if one.is_read]
        new = [one for one in ended if await self._count_bill(one, worker)]
        try:
            await worker.run()
            await worker.results.save()
            running = [one for one in replies.open if one.batch.state == "running"]
            await self._see_to_unclaimed(new, running, worker.record.id)
            for one in ended:
                await tracker.close(one.batch, one.status)
            if not (self._failure() or self._allowance.reached):
                await outbox.send()
        finally:
            outbox.discard()
        await self._conclude(worker, outbox)

    async def _count_bill(self, one: OpenBatch, worker: BatchWorker) -> bool:
        """Count a batch's tokens, unless a try that was then killed has. Return whether this round is the first."""
        batch = one.batch
        self._commitments.release(batch)
        if await off_loop(self._batches.is_billed, batch):
            return False
        if batch.withdrawn:  # The command ``cancel`` may be collecting it too.
            await off_loop(self._batches.bill_sender, batch, one.bill)
        else:
            batch.billed_to = worker.record.name
            await self._tracker.save(batch)
            worker.pay(one.bill, one.retries)
        return True

    async def _see_to_unclaimed(self, new: Sequence[OpenBatch], running: Sequence[OpenBatch], round_id: str) -> None:
        """Requests that no row has made are those of a job that has changed."""
        for one in new:
            await off_loop(one.keep_unclaimed, self._tracker)
        strays = [one for one in new if 2 * sum(not one.claimed[number] for number in one.answers) > len(one.claimed)]
        for one in (*strays, *(one for one in running if 2 * one.claimed.count(0) > len(one.claimed))):
            if one.batch.owner == self._tracker.owner:
                one.batch.outdated_in = one.batch.outdated_in or round_id
        await self._tracker.cancel([one.batch for one in running if 0 in one.claimed], "the job has changed")

    def _failure(self) -> ProviderError | None:
        """Say why this try sends no more batches, if there is a reason."""
        own = [batch for batch in self._batches.all if batch.owner == self._tracker.owner]
        if withdrawn := next((batch for batch in own if batch.withdrawn), None):
            return EngineRefused(
                f"Someone has cancelled the batch {withdrawn.id}, so no more are sent. The finished rows are kept in "
                f"{self._job.folder}. To send the others, run the job again."
            )
        if len({batch.outdated_in for batch in own} - {None}) > 1:
            return InvalidJob(
                "The job's requests have changed twice while their batches ran, so no more are sent. A prompt function "
                "and prompt_vars must give the same prompts each time. If the Dag was edited, run the job again."
            )
        return next((EngineRefused(batch.refusal) for batch in own if batch.refusal), None)

    async def _conclude(self, worker: BatchWorker, outbox: Outbox) -> None:
        batches, failure, has_rows_left = self._batches.all, self._failure(), bool(worker.put_off)
        if outbox.awaits_others:
            log.info("The task's other instances hold the rest of the budget, so rows wait for their batches' bills.")
        elif outbox.is_over_budget and not self._commitments.requests:
            log.info("What is left of the budget might not cover one more request, with all its max_tokens.")
            self._allowance.reach("token_budget" if self._job.token_budget else "cost_budget")
        if self._allowance.reached:
            await self._tracker.cancel(batches, f"the run has reached {self._allowance.reached}")
        elif isinstance(failure, InvalidJob) or any(
            one.withdrawn and one.owner == self._tracker.owner for one in batches
        ):
            await self._tracker.cancel(batches, "the job stops")
        is_open = any(batch.is_open for batch in batches)
        if is_open or (has_rows_left and not (failure or self._allowance.reached)):
            raise Waiting(await self._watch(worker))
        if has_rows_left and failure:
            raise failure
        if has_rows_left:
            await worker.pause()
        for batch in [batch for batch in batches if batch.state == "deleted"]:
            await off_loop(self._batches.remove, batch)

    async def _watch(self, worker: BatchWorker) -> Watch:
        job, until = self._job, None
        out = [batch for batch in self._batches.all if batch.is_out]
        if job.pause_at and not self._allowance.reached:
            until = pause_time(job.pause_at, datetime.now(UTC), self._planned.run.zone).timestamp()
        if not (out or self._commitments.requests):  # Others' batches fill the queue, or hold the budget.
            # Instances that have given way to each other must not meet again.
            until = time.time() + poll_seconds(job.engine) * random.uniform(0.5, 1)
        log.info(
            "%s%s. The service has %d batch(es), with %s requests.",
            f"{job.name}: " if job.name else "",
            rows_of(worker.record.done_rows, worker.record.rows),
            *(len(out), f"{sum(batch.requests for batch in out):,}"),
        )
        return await self._tracker.watch(self._batches.all, Watch(engine=described(job.engine), until=until))
