"""Gathers a round's new requests into batches that fit the service, the account's queue and the run's budget."""

import asyncio
import math
import tempfile
from collections import defaultdict
from collections.abc import Container, Iterable, Sequence
from typing import IO

from airflow_llm_provider.checkpoint.batches import Batch
from airflow_llm_provider.checkpoint.tries import RunStats, Try
from airflow_llm_provider.dispatch.allowance import prompt_bytes
from airflow_llm_provider.errors import RowFailed, StorageError
from airflow_llm_provider.planning import PlannedJob
from airflow_llm_provider.runtimes.batch import BatchAPI
from airflow_llm_provider.types import Bill, Request
from airflow_llm_provider.working.batches.tracker import Tracker, account_of
from airflow_llm_provider.working.batches.waiting import described
from airflow_llm_provider.working.ledger import Ledger

# A round holds the key of each request that is out, so this bounds its memory.
_MOST_REQUESTS_OUT = 1 << 20
# With several batches in the queue, the service has work while one that has ended is replaced.
_BATCHES_IN_THE_QUEUE = 4
# Prompts' tokens are only estimated, so a stated limit is not used up. Four bytes a token is the usual guess.
_SHARE_OF_A_LIMIT, _BYTES_PER_TOKEN = 0.9, 4
_LEAST_SHARE, _REGROWTH = 1 / 16, 1.25


class Commitments:
    """What all of a task's jobs have at the service, or are about to send."""

    def __init__(self, batches: Iterable[Batch]) -> None:
        self.requests = self.queued_tokens = 0
        #: The most that can be billed for the batches whose bill hasn't been counted.
        self.unbilled = Bill()
        #: For each answer cache, the keys that the jobs which fill it have in their batches.
        self.awaited = defaultdict[str, list[Container[bytes]]](list)
        self._counted: set[str] = set()
        for batch in batches:
            if batch.is_open:
                self._count(batch, 1)
                self._counted.add(batch.name)

    def add(self, batch: Batch, prompt_tokens: int, completion_tokens: int) -> None:
        """Count one more request into a batch that is being gathered."""
        self._counted.add(batch.name)
        batch.requests += 1
        batch.prompt_tokens += prompt_tokens
        batch.most_tokens += prompt_tokens + completion_tokens
        self.requests += 1
        self.queued_tokens += prompt_tokens
        self.unbilled.prompt_tokens += prompt_tokens
        self.unbilled.completion_tokens += completion_tokens

    def release(self, batch: Batch) -> None:
        if batch.name in self._counted:
            self._counted.remove(batch.name)
            self._count(batch, -1)

    def _count(self, batch: Batch, sign: int) -> None:
        self.requests += sign * batch.requests
        self.queued_tokens += sign * batch.prompt_tokens
        self.unbilled.prompt_tokens += sign * batch.prompt_tokens
        self.unbilled.completion_tokens += sign * (batch.most_tokens - batch.prompt_tokens)


class Outbox:
    def __init__(self, planned: PlannedJob, tracker: Tracker, commitments: Commitments, ledger: Ledger) -> None:
        self._planned, self._tracker, self._commitments, self._ledger = planned, tracker, commitments, ledger
        self._service, runtime = tracker.service, planned.job.engine.runtime
        assert isinstance(runtime, BatchAPI)
        self._room = min(runtime.queued_tokens or math.inf, learnt_room(tracker.batches.all))
        self._renames = any(batch.renames for batch in tracker.batches.all)
        #: Whether this round sends no more, and whether that is for the budget's sake.
        self.is_closed = self.is_over_budget = False
        #: Whether a mapped task's other instances hold the budget that it needs, so that a later round may have room.
        self.awaits_others = False
        #: The keys of the requests that this round sends.
        self.added: set[bytes] = set()
        self._of_earlier_jobs = list(commitments.awaited[planned.job.answer_cache or ""])
        self._lock = asyncio.Lock()
        self._file: IO[bytes] | None = None
        self._batch, self._keys, self._size = self._new_batch(), bytearray(), 0

    async def add(self, key: bytes, call_key: bytes, request: Request) -> None:
        """Have a request sent, if there is room for it in this round. Raise ``RowFailed`` if it can never be."""
        service, commitments = self._service, self._commitments
        async with self._lock:
            if self.is_closed or key in self.added:
                return
            if request.deterministic and any(key in keys for keys in self._of_earlier_jobs):
                return  # A later round finds its answer in the cache.
            prompt, completion = 1 + prompt_bytes(request) // _BYTES_PER_TOKEN, _most_completion_tokens(request)
            if not self._has_room(prompt, completion):
                self.is_closed = True
                return
            if len(line := self._line(request)) > service.most_bytes:
                raise RowFailed("too_long", f"The request has {len(line):,} bytes, which no batch can hold.")
            if self._file and self._is_full(len(line), prompt):
                await self.send()
                if self.is_closed:
                    return
                line = self._line(request)
            self._write(line)
            self._keys += key + call_key
            self.added.add(key)
            commitments.add(self._batch, prompt, completion)

    async def send(self) -> None:
        """Send what has been gathered."""
        if not self._file:
            return
        batch = self._batch
        self._write(b"", last=True)
        batch.queued_before = self._commitments.queued_tokens - batch.prompt_tokens
        await self._tracker.submit(batch, bytes(self._keys), self._file, self._confirm)
        self.is_closed |= batch.state != "running"
        if not batch.is_open:
            self._commitments.release(batch)
        self._batch = self._new_batch()
        self.discard()

    def discard(self) -> None:
        """Let go of what has been gathered and not sent."""
        if self._file:
            self._file.close()
        self._commitments.release(self._batch)
        self._file, self._keys, self._size = None, bytearray(), 0

    async def _confirm(self) -> bool:
        self.awaits_others |= not (has_room := await self._ledger.confirm(self._commitments.unbilled))
        return has_room

    def _has_room(self, prompt: int, completion: int) -> bool:
        commitments, unbilled = self._commitments, self._commitments.unbilled
        wanted = Bill(unbilled.prompt_tokens + prompt, 0, unbilled.completion_tokens + completion)
        self.is_over_budget = not self._ledger.has_room_for(wanted)
        self.awaits_others = self.is_over_budget and self._ledger.awaits_bills
        fits = commitments.queued_tokens + prompt <= self._room and commitments.requests < _MOST_REQUESTS_OUT
        return (fits or not commitments.requests) and not (self.is_over_budget or self._ledger.allowance.reached)

    def _is_full(self, size: int, prompt: int) -> bool:
        batch, service = self._batch, self._service
        is_at_limit = batch.requests == service.most_requests or self._size + size > service.most_bytes
        return is_at_limit or batch.prompt_tokens + prompt > self._room / _BATCHES_IN_THE_QUEUE

    def _line(self, request: Request) -> bytes:
        return self._service.line(f"{self._batch.name}-{self._batch.requests}", request, renames=self._renames)

    def _write(self, line: bytes, *, last: bool = False) -> None:
        opening, between, closing = self._service.framing
        data = closing if last else (between if self._file else opening) + line
        try:
            self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
            self._size += self._file.write(data)
            if last:
                self._file.flush()
        except OSError as error:
            raise StorageError(f"Can't keep a batch in {tempfile.gettempdir()}: {error}. Free some space.") from error

    def _new_batch(self) -> Batch:
        planned, nothing = self._planned, {"worker": 0, "workers": 1, "rows": 0, "done_rows": 0}
        return Batch(
            owner=self._tracker.owner,
            sender=Try.begin(planned.job, planned.run, planned.plan.id, **nothing, stats=RunStats()),
            engine=described(planned.job.engine),
            address=planned.job.engine.runtime.addresses(planned.deployment)[0],
            account=account_of(self._service),
            model=planned.plan.model,
            mode=planned.job.mode,
            requests=0,
            prompt_tokens=0,
            most_tokens=0,
        )


def learnt_room(batches: Sequence[Batch]) -> float:
    """Say how many tokens the account's queue takes, judging by the batches that it has refused and taken.

    A refusal below the stated limit means that others use the queue too, so the room shrinks, and then grows back.
    """
    room = limit = math.inf
    for batch in batches:
        if batch.queue_limit is not None:
            limit, tried = batch.queue_limit * _SHARE_OF_A_LIMIT or limit, batch.queued_before + batch.prompt_tokens
            least = limit * _LEAST_SHARE if limit < math.inf else 1
            room = min(room, limit if tried > limit else max(batch.queued_before, tried / 2, least))
        elif batch.models:
            room = min(limit, room * _REGROWTH)
    return room


def _most_completion_tokens(request: Request) -> int:
    extra = request.sampling.get("extra_body", {})
    return int(extra.get("max_completion_tokens") or extra.get("max_tokens") or request.sampling.get("max_tokens", 0))
