"""Follows all of a run's tries, workers and jobs, to hold them to the run's limits and to log their progress."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import AsyncIterator, Sequence
from datetime import UTC, datetime

from airflow_llm_provider.checkpoint.paid import Paid, cost_of, money, paid_by
from airflow_llm_provider.checkpoint.plan import Plan
from airflow_llm_provider.checkpoint.tries import Try, TryReader, latest_by_worker, read_shares
from airflow_llm_provider.dispatch.allowance import Allowance
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.job.limits import pause_time
from airflow_llm_provider.planning import OpenJob, PlannedJob
from airflow_llm_provider.reporting.progress import LOG_SECONDS, duration, rows_of
from airflow_llm_provider.threads import all_of, in_parallel, off_loop
from airflow_llm_provider.types import Bill, Limit
from airflow_llm_provider.working.instances import OtherInstances
from airflow_llm_provider.working.recorder import Recorder

log = logging.getLogger(__name__)

_READ_SECONDS = 5
# A worker reports what it pays as soon as that comes to one in this many of its fair share of what is left. So
# reports get more frequent towards the end of the budget, where a late one would let the others overspend.
_REPORTS_PER_SHARE = 8


class Ledger:
    """One task's view of its run. It learns of other tries from the records that they keep in the destinations."""

    def __init__(self, jobs: Sequence[OpenJob], worker: int = 0, workers: int = 1) -> None:
        self._jobs, self._worker, self._workers = jobs, worker, workers
        self._job, self._run = jobs[0].job, jobs[0].run
        self.allowance = Allowance()
        self._price = Price.of(self._job.engine.price)
        self._has_budget = bool(self._job.token_budget or self._job.cost_budget)
        self._instances = OtherInstances(jobs)
        #: What the run's other tries have paid, as far as their records have been read.
        self._by_others = Paid()
        #: The most that the other instances' open batches can cost, and whether it is worth waiting for their bills.
        self._held, self.awaits_bills = Paid(), False
        self._reading = asyncio.Lock()
        # The rest is by the jobs' folders.
        self._readers = {one.job.folder: TryReader(one.destination) for one in jobs}
        self._stored: dict[str, list[Try]] = {folder: [] for folder in self._readers}
        self._recorders: dict[str, Recorder] = {}
        #: Each plan, with the rows that each worker had left to make when it was written.
        self._plans: dict[str, tuple[Plan, list[int]]] = {}

    async def expect(self, planned: PlannedJob) -> None:
        """Count a job in, once it has its plan."""
        shared = self._workers > 1
        left = await off_loop(read_shares, planned.destination, planned.plan.id) if shared else planned.rows_left(1)
        self._plans[planned.job.folder] = planned.plan, left

    def add(self, planned: PlannedJob, recorder: Recorder) -> None:
        self._recorders[planned.job.folder] = recorder

    @contextlib.asynccontextmanager
    async def keeping(self) -> AsyncIterator[None]:
        """Enforce the limits, and log the progress, for as long as the block lasts."""
        if self._workers > 1 or self._has_budget:
            await self._read_tries()
        works = [self._log_progress()] if self._workers > 1 or self._jobs[1:] else []
        if self._has_budget:
            sharing = ", which the task's instances share" if self._run.meet and self._workers == 1 else ""
            log.info("This run has paid %s%s.", self._describe_budgets(), sharing)
            works.append(self._share_budgets())
        if self._job.pause_at:
            moment = pause_time(self._job.pause_at, await off_loop(self._began), self._run.zone)
            log.info("This run pauses at %s, if it has rows left then.", moment.isoformat(" ", "seconds"))
            if datetime.now(UTC) >= moment:
                self.allowance.reach("pause_at")
            works.append(self._pause_at(moment))
        tasks = list(map(asyncio.create_task, works))
        try:
            yield
        finally:
            for task in tasks:
                task.cancel()

    async def log_end(self) -> None:
        """Say how this worker's share has ended, and how far the others are."""
        await self._catch_up()
        records = [recorder.update() for recorder in self._recorders.values()]
        left = sum(record.rows - record.done_rows for record in records)
        paused = next(filter(None, (record.stats.paused for record in records)), None)
        ending = f"has reached {paused}, with {left:,} of its rows left" if paused else "has finished its share"
        log.info("Worker %d of %d %s. %s.", self._worker + 1, self._workers, ending, self._describe(*self._rows()))

    def has_room_for(self, bill: Bill) -> bool:
        """Say whether the budgets allow requests that are paid for only later, as those of a batch are."""
        if not self._has_budget:
            return True
        left, tokens = self._left(), bill.tokens + self._held.tokens
        cost = cost_of(bill, self._price, through_batch=True) + (self._held.cost or 0) if self._price else 0
        return tokens <= left.get("token_budget", math.inf) and cost <= left.get("cost_budget", math.inf)

    async def confirm(self, bill: Bill) -> bool:
        """Say whether there is still room, once a batch's record is stored.

        Each instance stores its record before it reads the others', so of two that race, at least one sees the other.
        """
        if not (self._run.meet and self._has_budget):
            return True
        await self._read_tries()
        return self.has_room_for(bill)

    def _paid(self) -> tuple[int, float]:
        """Return the tokens and the money that the run has paid."""
        own = paid_by(recorder.update() for recorder in self._recorders.values()).cost if self._price else 0
        return self.allowance.paid_tokens + self._by_others.tokens, (own or 0) + (self._by_others.cost or 0)

    def _left(self) -> dict[Limit, float]:
        budgets: dict[Limit, float | None] = {
            "token_budget": self._job.token_budget,
            "cost_budget": self._job.cost_budget,
        }
        return {name: most - paid for (name, most), paid in zip(budgets.items(), self._paid(), strict=True) if most}

    def _check_budgets(self) -> dict[Limit, float]:
        """Stop the requests if a budget is used up, and return what is left of each."""
        for name, amount in (left := self._left()).items():
            if amount <= 0:
                self.allowance.reach(name)
        return left

    def _describe_budgets(self) -> str:
        (tokens, cost), job = self._paid(), self._job
        said = [f"for {tokens:,} tokens of its token_budget of {job.token_budget:,}"] if job.token_budget else []
        said += [f"{money(cost)} of its cost_budget of {money(job.cost_budget)}"] if job.cost_budget else []
        return ", and ".join(said)

    def _began(self) -> datetime:
        """Airflow keeps the start of a Dag run that is cleared while it runs. A pause before that must not recur."""
        run = self._run
        tries = [one for reader in self._readers.values() for one in reader.read()] if run.cleared else []
        earlier = [one for one in tries if one.dag_run_id == run.dag_run_id and one.run_id != run.id]
        if not any(one.stats.paused == "pause_at" and one.saved_at > run.started_at for one in earlier):
            return run.started_at
        return min((one.started_at for one in tries if one.run_id == run.id), default=datetime.now(UTC))

    async def _pause_at(self, moment: datetime) -> None:
        while (seconds := moment.timestamp() - time.time()) > 0:
            await asyncio.sleep(min(seconds, 10))  # The machine's clock may be set meanwhile.
        self.allowance.reach("pause_at")

    async def _share_budgets(self) -> None:
        while not self.allowance.reached:
            kept = 1 - 1 / (self._workers + self._instances.at_work) / _REPORTS_PER_SHARE
            due, due_time = {name: left * kept for name, left in self._left().items()}, time.monotonic() + _READ_SECONDS
            while time.monotonic() < due_time:
                await asyncio.sleep(0.02)
                if any(left <= due[name] for name, left in self._check_budgets().items()):
                    break
            with contextlib.suppress(ProviderError):  # The job whose destination fails will say so itself.
                await all_of(asyncio.sleep(0), *(recorder.save_if_paid() for recorder in self._recorders.values()))
            await self._catch_up()

    async def _catch_up(self) -> None:
        try:
            if self._workers > 1 or (self._run.meet and self._has_budget):
                await self._read_tries()
        except ProviderError as error:
            log.warning("The records of the run's other workers can't be read just now: %s", error)

    async def _read_tries(self) -> None:
        def read(folder: str) -> list[Try]:
            return self._readers[folder].read(
                self._run.id, self._plans[folder][0].id if folder in self._plans else None
            )

        async with self._reading:  # An older reading must not land after a newer one.
            self._stored = dict(zip(self._readers, await off_loop(list, in_parallel(read, self._readers)), strict=True))
            if self._has_budget and self._workers == 1:  # A group's workers are mapped too, but have the same folders.
                await off_loop(self._instances.read)
        self._held = paid_by((batch.at_most for batch in self._instances.batches), self._price)
        self.awaits_bills = self._instances.may_release
        own = {recorder.record.id for recorder in self._recorders.values()}
        stored = (one for tries in self._stored.values() for one in tries if one.id not in own)
        tries = [one for one in stored if one.run_id == self._run.id] + self._instances.tries
        self._by_others = paid_by(tries, self._price)
        if budget := self._job.token_budget:
            self.allowance.lower_to(budget - self._by_others.tokens)
        self._check_budgets()

    def _rows(self) -> tuple[int, int]:
        """Count the rows that are done, and all the rows, of the jobs that have been planned."""
        rows = left = 0
        for folder, (plan, shares) in self._plans.items():
            own = [self._recorders[folder].update()] if folder in self._recorders else []
            latest = latest_by_worker([*self._stored[folder], *own], plan.id)
            by_worker = dict(enumerate(shares)) | {one.worker: one.rows - one.done_rows for one in latest}
            rows, left = rows + plan.rows, left + sum(by_worker.values())
        return rows - left, rows

    def _describe(self, done: int, rows: int) -> str:
        counts = {"workers": self._workers, "jobs": len(self._jobs)}
        whole = " and ".join(f"{count} {name}" for name, count in counts.items() if count > 1) or "workers"
        said = f"All {whole} together: {rows_of(done, rows)}"
        if unplanned := sum(bool(one.upstream) and one.job.folder not in self._plans for one in self._jobs):
            said += f", without {unplanned} job(s) whose rows aren't known yet"
        tokens, cost = self._paid()
        if budget := self._job.token_budget:
            said += f", {tokens:,} of {budget:,} tokens paid"
        if self._price:
            said += f", {money(cost)}" + (f" of {money(most)} paid" if (most := self._job.cost_budget) else " paid")
        return said

    async def _log_progress(self) -> None:
        first: tuple[float, int] | None = None
        while True:
            await asyncio.sleep(LOG_SECONDS)
            await self._catch_up()
            now, (done, rows), left = time.monotonic(), self._rows(), ""
            if first and done > first[1]:
                left = f", about {duration((rows - done) * (now - first[0]) / (done - first[1]))} left"
            elif self.allowance.paid_tokens:  # The pace is measured once the engine has started.
                first = now, done
            log.info("%s%s.", self._describe(done, rows), left)
