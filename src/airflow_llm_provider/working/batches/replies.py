"""The replies of a destination's open batches, by the keys of their requests."""

import logging
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from msgspec.structs import replace

from airflow_llm_provider.checkpoint.batches import Batch
from airflow_llm_provider.checkpoint.replaced import note_strays
from airflow_llm_provider.checkpoint.reuse import STRAY
from airflow_llm_provider.engines.batch_apis.base import BatchStatus, Result
from airflow_llm_provider.errors import EngineRefused, RowFailed, SuspectedRefusal
from airflow_llm_provider.scratch import Scratch, disk_room
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, Bill, RowError
from airflow_llm_provider.working.batches.downloaded import Downloaded
from airflow_llm_provider.working.batches.tracker import Tracker

log = logging.getLogger(__name__)

_BYTES_WITHOUT_A_DISK, _KEPT_AT_ONCE = 128 << 20, 32 << 20
# A place is one number, which holds that of a batch among the open ones, and that of a request in it.
_STEP = 1 << 32


@dataclass(eq=False)
class OpenBatch:
    batch: Batch
    #: A flag for each request that a row has made in this round.
    claimed: bytearray
    #: How many of its requests an earlier batch of this try has failed.
    retries: int = 0
    #: The rest is known once it has ended, and has been downloaded.
    is_read: bool = False
    status: BatchStatus | None = None
    answers: Mapping[int, Answer] = field(default_factory=dict)
    errors: dict[int, RowError] = field(default_factory=dict)
    bill: Bill = field(default_factory=Bill)

    @classmethod
    def of(cls, batch: Batch) -> "OpenBatch":
        return cls(batch, bytearray(batch.requests))

    async def read(self, tracker: Tracker, scratch: Scratch) -> None:
        """Download the replies, and note in the record what they mean for later batches."""
        # The last refusal of the whole run, by whether it is certain to be one.
        batch, refusals = self.batch, dict[bool, str]()
        self.answers = answers = Downloaded(batch.requests, scratch)

        def take(number: int, result: Result) -> None:
            if isinstance(billed := result.answer if isinstance(result, RowFailed) else result, Answer):
                self.bill.add(Bill.stated([billed]))
            if isinstance(result, Answer):
                answers.add(number, result)
                self.errors.pop(number, None)
            elif isinstance(result, RowFailed) and _wants_another_name(result.error):
                batch.renames = True
            elif isinstance(result, RowFailed | SuspectedRefusal):
                self.errors[number] = result.error
            if isinstance(result, EngineRefused):
                refusals[not isinstance(result, SuspectedRefusal)] = str(result)

        self.status = status = await tracker.status(batch)
        if status:
            await tracker.download(batch, status, take)
        if self.answers and not self.bill.tokens:  # A budget must hold also where the service states no usage.
            self.bill.prompt_tokens = batch.prompt_tokens * len(self.answers) // batch.requests
        # What may be one row's doing stops the run only if no row has an answer.
        if refusal := refusals.get(True) or (None if self.answers else refusals.get(False)):
            batch.refusal, self.errors = refusal, {}
        elif status and status.error and not self.answers:
            tracker.note_refusal(batch, tracker.service.declined(f"the batch {batch.id}", status.error))
        elif status and status.cancelled:
            batch.withdrawn |= not batch.unwanted
        elif not batch.renames:
            expired = status and status.ending == "expired"
            lost = (
                RowError("timeout", "Its batch expired.") if expired else RowError("unavailable", "It got no result.")
            )
            self.errors = {n: self.errors.get(n, lost) for n in range(batch.requests) if n not in self.answers}
        batch.failed, self.is_read = sorted(self.errors), True
        if status:
            counts = f"{len(self.answers):,} of {batch.requests:,}"
            log.info("The batch %s has ended as %s, with %s requests answered.", batch.id, status.ending, counts)
        else:
            log.warning("The service has deleted the batch %s, so its requests have no answer.", batch.id)

    def keep_unclaimed(self, tracker: Tracker) -> None:
        """Store the answers that no row has taken among the calls, where any run finds them. This blocks."""
        if not (numbers := [number for number in self.answers if not self.claimed[number]]):
            return
        calls, keys = (
            tracker.batches.destination.calls(self.batch.model),
            tracker.batches.keys(self.batch, of_calls=True),
        )
        note_strays(tracker.batches.destination)
        for number in numbers:
            calls.add(keys[number], replace(self.answers[number], origin=STRAY))
            if calls.unsaved_bytes > _KEPT_AT_ONCE:
                calls.save()
        calls.save()


class Replies:
    """Says of any request whether its reply has come, is awaited, or has yet to be asked for."""

    def __init__(self, tracker: Tracker, max_attempts: int) -> None:
        self._tracker, self._max_attempts = tracker, max_attempts
        self.open: list[OpenBatch] = []
        #: How many of this try's batches have failed each request.
        self.failures = Counter[bytes]()
        #: How many of the requests in the open batches no row has made yet.
        self.unclaimed = 0
        #: Where each request is whose reply has come, or is awaited.
        self.places: dict[bytes, int] = {}

    async def load(self) -> None:
        """Download the batches that have ended, as far as there is room. The others are left for the next round."""
        tracker, room = self._tracker, disk_room()
        scratch = Scratch(bool(room))
        for batch in tracker.batches.all:
            is_own = batch.owner == tracker.owner
            if batch.state == "intended" or not (batch.is_open or (is_own and batch.failed)):
                continue
            keys, one = await off_loop(tracker.batches.keys, batch), OpenBatch.of(batch)
            one.retries = sum(key in self.failures for key in keys)
            if batch.state == "ended" and scratch.size < (room // 2 or _BYTES_WITHOUT_A_DISK):
                await one.read(tracker, scratch)
            if is_own and (one.is_read or not batch.is_open):
                self.failures.update(keys[number] for number in batch.failed)
            if batch.is_open:
                # An earlier try's errors cost nothing to get again, and their cause may have been mended.
                final = [n for n, error in one.errors.items() if is_own and self._is_final(keys[n], error)]
                numbers, first = [*one.answers, *final] if one.is_read else range(len(keys)), len(self.open) * _STEP
                self.places.update((keys[number], first + number) for number in numbers)
                self.open.append(one)
        self.unclaimed = len(self.places)

    def claim(self, key: bytes) -> Answer | None:
        """Return the reply to a request that is in an open batch, if it has come."""
        position, number = divmod(self.places[key], _STEP)
        one = self.open[position]
        self.unclaimed -= not one.claimed[number]
        one.claimed[number] = 1
        if not one.is_read:
            return None
        return one.answers[number] if number in one.answers else Answer(error=one.errors[number])

    def _is_final(self, key: bytes, error: RowError) -> bool:
        return not error.transient or self.failures[key] >= self._max_attempts


def _wants_another_name(error: RowError) -> bool:
    """OpenAI's reasoning models refuse ``max_tokens``, and name what they take in its place."""
    return error.kind == "rejected" and "'max_tokens'" in error.message and "max_completion_tokens" in error.message
