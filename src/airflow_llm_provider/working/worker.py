"""A worker reads, asks, journals and writes at the same time, so that the engine waits for none of it."""

import asyncio
import logging
import time
from contextlib import aclosing

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.classifier import Classifier
from airflow_llm_provider.checkpoint.counts import Counts, FirstRows, check_failures
from airflow_llm_provider.checkpoint.reuse import follow_up_key, other_key, stored_key
from airflow_llm_provider.checkpoint.row_asker import RowAsker
from airflow_llm_provider.checkpoint.tries import RunStats
from airflow_llm_provider.dispatch.order import Item, SendOrder
from airflow_llm_provider.dispatch.queue import RequestGroup, RequestQueue
from airflow_llm_provider.errors import PlanReplaced, ProviderError
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.planning.replay import RememberingAsker
from airflow_llm_provider.planning.sizes import BATCHES_HELD, BLOCK
from airflow_llm_provider.reporting.progress import Progress
from airflow_llm_provider.threads import all_of, each_off_loop, first_of, off_loop
from airflow_llm_provider.types import Answer
from airflow_llm_provider.working.duplicates import RecentAnswers
from airflow_llm_provider.working.intake import PART_STEP, Arrival, Intake, Work
from airflow_llm_provider.working.recorder import Recorder
from airflow_llm_provider.working.results import ResultWriter
from airflow_llm_provider.working.share import OpenPart, WorkerShare
from airflow_llm_provider.working.turns import Turn

log = logging.getLogger(__name__)

_LAST_SAVE_SECONDS = 3
# The calls of this many of a part's first rows show how a steps function words its prompts.
_ROWS_FOR_WORDINGS = 8


async def answer_rows(planned: PlannedJob, turn: Turn, index: int = 0, workers: int = 1) -> RunStats:
    """Answer one worker's share of a job. The engine starts only if there is something to ask it."""
    if not planned.pending:
        return RunStats()
    await turn.begin_reading()
    if not (share := await off_loop(WorkerShare, planned, index, workers)).pending:
        return RunStats()
    if workers > 1:
        mine = f"{share.rows:,} of the {planned.plan.rows:,} rows for {planned.job.folder}"
        log.info("Worker %d of %d has %s, with %d part(s) left to make.", index + 1, workers, mine, len(share.pending))
    cache = await off_loop(turn.caches.open, planned.job)
    return await Worker(share, await off_loop(planned.classifier, share.inventory, cache), turn).run()


class Worker:
    def __init__(self, share: WorkerShare, classifier: Classifier, turn: Turn) -> None:
        self._job, self._share, self._classifier, self._turn = share.planned.job, share, classifier, turn
        self._mode, self._reuse, self._results = classifier.mode, classifier.reuse, ResultWriter(share, classifier)
        job = self._job.name or (None if turn.is_alone else self._job.folder)
        worker = f"Worker {share.index + 1} of {share.workers}" if share.workers > 1 else None
        self._progress = Progress(share.rows, share.finished, ", ".join(filter(None, (worker, job))))
        self._reuse.origin, self._progress.stats.from_cache = self._job.folder, self._reuse.from_cache
        self._recorder = Recorder(share, self._progress)
        turn.ledger.add(share.planned, self._recorder)
        self._order = SendOrder[Work]()
        self._arrived, self._all_read = asyncio.Event(), False
        #: The rows that have been read and not yet answered, and the bytes of the latest one's requests.
        self._waiting, self._row_bytes = 0, 0.0
        # With a cache, an answer is as good for the task's later jobs, which may have been read before it came.
        self._recent = turn.recent if self._reuse.cache else RecentAnswers()
        self._shares_answers = bool(self._reuse.cache and not turn.is_last)
        self._first_rows = FirstRows(self._job)
        self._warned = False
        #: How often the engine had been restarted when the model's files were last found to be unchanged.
        self._checked_at = -1

    async def run(self) -> RunStats:
        results, recorder = self._results, self._recorder
        try:
            await first_of(self._answer_all(), results.keep_saving(), recorder.keep_saving(results.interval))
            if self._progress.stats.paused:
                await results.save_for_pause()
        except BaseException as error:
            if not isinstance(error, PlanReplaced):
                seconds = 60 if isinstance(error, ProviderError) else _LAST_SAVE_SECONDS
                await all_of(results.save_what_is_left(seconds), recorder.save_failure(error, seconds))
            raise
        await all_of(results.settle(), recorder.save_end())
        return self._progress.stats

    async def _answer_all(self) -> None:
        limits, stats = self._job.limits(self._mode), self._progress.stats
        with self._turn.asking(
            limits, stats, lambda: BLOCK.share(self._waiting, self._waiting * self._row_bytes)
        ) as queue:
            work = all_of(self._read(queue), self._send(queue))
            self._recorder.queue = queue
            queue.pay(self._share.planned.probed)
            try:
                await first_of(work, self._pause(queue), queue.failed(), self._progress.show(queue))
            finally:
                self._progress.note(queue)
                self._recorder.queue = None
        if self._all_read and not self._waiting:  # The last answers came in as the limit was reached.
            stats.paused = None
        await self._results.all_written()

    async def _pause(self, queue: RequestQueue) -> None:
        self._progress.stats.paused = await queue.paused()

    async def _read(self, queue: RequestQueue) -> None:
        """Take the rows in. One batch follows another at once, so the engine never drains between them."""
        intake = Intake(self._share, self._classifier, lambda: queue.hungry)
        async with aclosing(each_off_loop(intake.arrivals())) as arrivals:
            async for arrival in arrivals:
                self._take_in(arrival)
                if arrival.needs_engine:
                    queue.warm_up()
                if arrival.ends_batch and arrival.opened.part is not self._share.pending[-1]:
                    del arrival  # It would keep its batch's file.
                    await self._wait_for_room(queue)
        self._all_read = True
        self._arrived.set()
        self._turn.end_reading()

    def _take_in(self, arrival: Arrival) -> None:
        opened = self._results.parts.setdefault(arrival.position, arrival.opened)
        opened.weight += arrival.weight
        opened.has_unasked |= bool(arrival.reused or arrival.unasked)
        self._progress.stats.new_rows += arrival.unasked
        self._progress.stats.reused += arrival.reused
        self._count_stored(arrival.counts)
        self._results.count_off(arrival.position, arrival.counts.rows)
        if arrival.waiting:
            self._waiting, self._row_bytes = self._waiting + arrival.waiting, arrival.size / arrival.waiting
        if arrival.block:
            self._order.add(arrival.block)
        if arrival.ends_batch:
            self._order.end_batch()
        self._arrived.set()

    async def _send(self, queue: RequestQueue) -> None:
        samples, group, group_row = self._reuse.samples, RequestGroup(queue), None
        while (item := self._order.take()) or not self._all_read:
            if item is None:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            # An input row's samples follow each other, and are blamed together.
            if (row := item.rows[0] - item.rows[0] % PART_STEP % samples) != group_row:
                group, group_row = RequestGroup(queue, -item.place), row
            if self._results.is_behind:
                await self._wait_for_destination()
            await queue.start(self._answer, (item, group, self._order.provisional or self._shares_answers))
        await queue.join()

    async def _answer(self, task: tuple[Item[Work], RequestGroup, bool]) -> None:
        """Get a row's result, and give it to the row and its duplicates."""
        item, group, may_recur = task
        stats, duplicates = self._progress.stats, len(item.rows) - 1
        earlier = self._recent.get(item.key) if item.key else None
        if earlier and (reply := await asyncio.shield(earlier)) and (answer := self._mode.result_of(reply)):
            stats.new_rows += 1
            stats.duplicates += len(item.work[0].requests)
            answer = _copy_of(answer)
        else:
            expected, answer = self._recent.expect(item.key) if item.key and may_recur else None, None
            try:
                answer = await self._ask(item, group)
            finally:
                if expected:
                    self._recent.settle(expected, answer if answer and _may_be_shared(answer, item.key) else None)
        stats.new_rows += duplicates
        stats.duplicates += duplicates * len(item.work[0].requests)
        for row in item.rows:
            self._record(*divmod(row, PART_STEP), answer)
            if duplicates:
                answer = _copy_of(answer)
                await self._wait_for_destination()

    async def _ask(self, item: Item[Work], group: RequestGroup) -> Answer:
        (prepared, key), (position, number) = item.work, divmod(item.rows[0], PART_STEP)
        asker = self._asker(group, prepared, self._results.parts[position], number)
        place = self._first_rows.begin()
        answer = await self._mode.answer(prepared, asker)
        if group.begun and (restarts := group.queue.restarts) != self._checked_at:
            # An engine loads whatever the model's files hold at each of its starts.
            self._turn.caches.model.check_unchanged()
            self._checked_at = restarts
        if answer.error and not self._progress.counts.answered:
            self._first_rows.failed(place, answer.error)
        self._progress.answered(answer, asker.recalled_tokens, reused=bool(asker.recalled and not asker.paid))
        if not prepared.direct:
            return replace(answer, used=asker.used, origin=None)
        if asker.followed_up:
            return replace(answer, key=follow_up_key(key, self._share.plan.fingerprint), used=asker.used, origin=None)
        self._reuse.add_to_cache(prepared.requests[0], key, answer)
        return replace(answer, key=stored_key(key), used=other_key(key))

    def _asker(self, group: RequestGroup, prepared: Prepared, opened: OpenPart, number: int) -> RowAsker:
        arguments = (
            group,
            self._reuse,
            opened.row_id(number),
            number % self._reuse.samples,
            self._wait_for_destination,
        )
        if number < _ROWS_FOR_WORDINGS and not prepared.requests and (wordings := self._share.wordings):
            part, values = opened.part.name, list((prepared.row or {}).values())
            return RememberingAsker(*arguments, note=lambda prompt, said: wordings.note(part, prompt, values + said))
        return RowAsker(*arguments)

    def _record(self, position: int, number: int, answer: Answer) -> None:
        part, counts = self._results.parts[position].part, self._progress.counts
        self._waiting -= 1
        self._results.add(position, number, answer)
        counts.count(answer, part.shard.name, part.start + number // self._reuse.samples)
        if answer.error:
            self._note_errors([answer.error.kind] if counts.errors[answer.error.kind] == 1 else [])

    def _count_stored(self, counts: Counts) -> None:
        new_kinds = [kind for kind in counts.errors if kind not in self._progress.counts.errors]
        self._progress.counts.add(counts)
        if counts.errors:
            self._note_errors(new_kinds)

    def _note_errors(self, new_kinds: list[str]) -> None:
        for kind in new_kinds:
            log.warning("First row with the error %s: %s", kind, self._progress.counts.examples[kind])
        check_failures(self._job, self._share.plan.rows, self._progress.counts)

    async def _wait_for_room(self, queue: RequestQueue) -> None:
        idle_since = time.monotonic()
        while sum(opened.weight for opened in self._results.parts.values()) > BATCHES_HELD:
            await self._results.changed()
            idle_since = idle_since if queue.hungry else time.monotonic()
            self._warn_if_idle(
                idle_since, "the destination is slow" if self._results.unwritten else "the rows are large"
            )

    async def _wait_for_destination(self) -> None:
        since = time.monotonic()
        while self._results.is_behind:
            await self._results.changed()
            self._warn_if_idle(since, "the destination is slow")

    def _warn_if_idle(self, since: float, cause: str) -> None:
        if time.monotonic() - since >= 3 and not self._warned:
            self._warned = True
            log.warning("The engine has room, but no more rows can be held, because %s.", cause)


def _may_be_shared(answer: Answer, key: bytes) -> bool:
    """Say whether a result is just the reply to its row's first requests."""
    return answer.key == stored_key(key) and not answer.error


def _copy_of(answer: Answer) -> Answer:
    """Return an answer for a duplicate, which must not count the tokens of a shared call again."""
    return replace(answer, call_tokens=None) if answer.call_tokens else answer
