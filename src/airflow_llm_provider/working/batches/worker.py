"""The worker of one round. It differs from a live one only in where replies come from, and in putting rows off."""

import hashlib
from collections import Counter

import msgspec

from airflow_llm_provider.checkpoint.classifier import Classifier
from airflow_llm_provider.checkpoint.plan import short_hash
from airflow_llm_provider.checkpoint.reuse import Reuse, stored_keys
from airflow_llm_provider.checkpoint.row_asker import RowAsker
from airflow_llm_provider.checkpoint.tries import Try
from airflow_llm_provider.dispatch.order import Item
from airflow_llm_provider.dispatch.queue import RequestGroup
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.threads import all_of, first_of, off_loop
from airflow_llm_provider.types import KEY_BYTES, Answer, Bill, Request, RowError
from airflow_llm_provider.working.batches.outbox import Outbox
from airflow_llm_provider.working.batches.replies import Replies
from airflow_llm_provider.working.batches.tracker import Tracker
from airflow_llm_provider.working.intake import PART_STEP, Arrival, Work
from airflow_llm_provider.working.results import ResultWriter
from airflow_llm_provider.working.share import OpenPart, WorkerShare
from airflow_llm_provider.working.turns import Turn
from airflow_llm_provider.working.worker import Worker


class PutOff(Exception):
    """A row needs a reply that hasn't come."""


class BatchWorker(Worker):
    def __init__(
        self, share: WorkerShare, classifier: Classifier, turn: Turn, tracker: Tracker, replies: Replies, outbox: Outbox
    ) -> None:
        super().__init__(share, classifier, turn)
        self._results = self.results = PartialWriter(share, classifier)
        self.service, self.replies, self.outbox = tracker.service, replies, outbox
        #: Unlike the plan's digest of the model, this stays the same when the service gives the model a new name.
        self.model = short_hash([self._job.engine.identity(), self._job.engine.revision]).encode()
        self.max_attempts = self._job.max_attempts
        #: The rows that are put off, by the position of their part.
        self.put_off = Counter[int]()
        # The rows of each part that needed no request, and those whose answers were reused.
        self._unasked, self._reused = Counter[int](), Counter[int]()
        self._bill, self._retries = Bill(), 0

    @property
    def record(self) -> Try:
        return self._recorder.record

    def pay(self, bill: Bill, retries: int) -> None:
        """Count a batch's bill, before the run begins. The try's record then holds it from its first save on."""
        self._bill.add(bill)
        self._retries += retries

    async def pause(self) -> None:
        """End the round as a pause, after it has run."""
        self.record.stats.paused = self._turn.ledger.allowance.reached
        await self.results.save_for_pause()
        await self._recorder.save_end()

    async def _answer_all(self) -> None:
        stats = self._progress.stats
        with self._turn.asking(self._job.limits(self._mode), stats, lambda: self._waiting) as queue:
            queue.pay(self._bill)
            queue.retries += self._retries
            self._progress.note(queue)
            await first_of(all_of(self._read(queue), self._send(queue)), queue.failed())
        for position in self.put_off:  # These are counted in the round that finishes their part.
            stats.new_rows -= self._unasked[position]
            stats.reused -= self._reused[position]
        if reused := self._reused.total():
            share, found = 1 - sum(self._reused[position] for position in self.put_off) / reused, stats.from_cache
            stats.from_cache = Bill(*(round(count * share) for count in msgspec.structs.astuple(found)))
        await self.results.all_written()

    def _take_in(self, arrival: Arrival) -> None:
        arrival.needs_engine = False
        self._unasked[arrival.position] += arrival.unasked
        self._reused[arrival.position] += arrival.reused
        super()._take_in(arrival)
        self._let_go(arrival.position)

    async def _answer(self, task: tuple[Item[Work], RequestGroup, bool]) -> None:
        item = task[0]
        try:
            if self.outbox.is_closed and not (item.work[0].direct or self.replies.unclaimed):
                raise PutOff  # Its files would be fetched for nothing.
            await super()._answer(task)
        except PutOff:
            self._waiting -= len(item.rows)
            self.put_off.update(row // PART_STEP for row in item.rows)
        for position in {row // PART_STEP for row in item.rows}:
            self._let_go(position)

    def _let_go(self, position: int) -> None:
        if (opened := self.results.parts.get(position)) and 0 < opened.missing == self.put_off[position]:
            self.results.let_go(position)

    def _asker(self, group: RequestGroup, prepared: Prepared, opened: OpenPart, number: int) -> RowAsker:
        return BatchAsker(group, self._reuse, opened.row_id(number), number % self._reuse.samples, self)


class PartialWriter(ResultWriter):
    """Lets some parts stay incomplete. Those have their answers in the journal for the next round."""

    def __init__(self, share: WorkerShare, classifier: Classifier) -> None:
        super().__init__(share, classifier)
        self._unfinished: set[int] = set()

    def let_go(self, position: int) -> None:
        """Make room for other parts, since no more of this one's rows will be answered in this round."""
        self.parts[position].weight = 0
        self._unfinished.add(position)
        self._changed.set()
        for saved in [one for one in self._unfinished if not self.parts[one].recent]:
            self._unfinished.remove(saved)
            del self.parts[saved]

    async def save(self) -> None:
        await self._save_journal()


class BatchAsker(RowAsker):
    """Takes a row's replies from the batches that have ended."""

    __slots__ = ("_key", "_worker")

    def __init__(self, group: RequestGroup, reuse: Reuse, row_id: str, sample: int, worker: BatchWorker) -> None:
        super().__init__(group, reuse, row_id, sample)
        self._worker, self._key = worker, b""

    async def ask(self, request: Request) -> Answer:
        return await self._send(request)

    def _numbered(self, request: Request) -> tuple[Request, bytes]:
        request, self._key = super()._numbered(request)
        return request, self._key

    async def _send(self, request: Request) -> Answer:
        worker, key = self._worker, self._key_in_batches(request)
        if key in worker.replies.places:
            if reply := worker.replies.claim(key):
                return worker.service.finished(reply, request)
            raise PutOff
        failures = worker.replies.failures[key]
        if not failures and worker.outbox.is_closed:
            raise PutOff
        stored = self._key or self._reuse.key([request], self.sample)
        if failures and (reply := await self._stored_failure(request, stored)):
            return reply
        if failures >= worker.max_attempts:
            return Answer(error=RowError("unavailable", f"The request got no answer in {failures} batches."))
        try:
            await worker.outbox.add(key, stored_keys(request, stored, self._reuse.lasting_id(self.row_id))[0], request)
        except RowFailed as failure:
            return Answer(error=failure.error)
        raise PutOff

    def _key_in_batches(self, request: Request) -> bytes:
        """Rows share the reply to a request without sampling. Any other belongs to one turn of one output row."""
        digest = request.digest(self._worker.model)
        if not request.deterministic:
            turn = self._repeats.total() if self._repeats else 0
            digest = hashlib.sha256(digest + f"{self.sample} {turn} {self.row_id}".encode()).digest()
        return digest[:KEY_BYTES]

    async def _stored_failure(self, request: Request, key: bytes) -> Answer | None:
        """Return the error from which ``ask_again`` went on in an earlier round."""
        wanted = (*self._of_failure(request, key, transient=False), self.row_id)
        return (await off_loop(self._reuse.find, [wanted]))[0] if self._reuse.may_hold(*wanted) else None
