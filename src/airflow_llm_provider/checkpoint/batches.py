"""What a destination knows of the batches that a service has been given. It holds no prompt, answer or secret."""

import re
import time
import uuid
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from airflow_llm_provider.checkpoint.destination import Destination
from airflow_llm_provider.checkpoint.tries import RunStats, Try
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import KEY_BYTES, Bill

FORMAT_VERSION = 1
BATCHES = "_batches"

_NAME = re.compile(rf"{BATCHES}/[0-9a-f]{{32}}\.json")


class Batch(msgspec.Struct, kw_only=True):
    """One batch. This is stored before anything is sent, and again before each step that can't be undone."""

    format_version: int = FORMAT_VERSION
    #: Each request's ``custom_id`` is this and the request's number.
    name: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex)
    made_at: float = msgspec.field(default_factory=time.time)
    #: ``intended``: it can't exist yet. ``asked``: it may. ``running`` and ``ended``: it does. ``collected``: its
    #: answers are in the destination. ``deleted``: the service holds nothing of it any more.
    state: Literal["intended", "asked", "running", "ended", "collected", "deleted"] = "intended"
    #: The try that made it, or that has last found it running.
    owner: str
    #: An empty record of the try that made it. Its bill goes into that if no round collects it.
    sender: Try
    #: The engine and its runtime as a job file gives them, the service's address, and a short checksum of the login.
    engine: dict[str, Any]
    address: str
    account: str
    #: The digest of the model, under which ``_calls/`` holds its answers.
    model: str
    mode: str
    requests: int
    #: The estimated tokens of its prompts, the most that it can be billed for, and those that were queued before it.
    prompt_tokens: int
    most_tokens: int
    queued_before: int = 0

    #: The service's names for it and for the file that we uploaded.
    id: str | None = None
    file_id: str | None = None
    #: When the account's newest batch was made before this one, by the service's clock.
    since: float = 0
    #: When it was first looked for in vain, and other batches that have turned out not to be it.
    missed_at: float | None = None
    others: list[str] = []

    #: Whether a run has cancelled it for a reason of its own, and whether a person has.
    unwanted: bool = False
    withdrawn: bool = False
    #: The round in which it turned out that the job no longer makes most of its requests.
    outdated_in: str | None = None
    #: The names under which its replies were answered.
    models: list[str] = []
    #: The record of the try that counts its tokens.
    billed_to: str | None = None
    #: The numbers of the requests that got no answer.
    failed: list[int] = []
    #: Why no further batch would fare better.
    refusal: str | None = None
    #: If the account's queue had no room for it: the limit that the service stated, or 0.
    queue_limit: int | None = None
    #: Whether the model has refused ``max_tokens``, and wants ``max_completion_tokens``.
    renames: bool = False

    @property
    def file(self) -> str:
        return f"{BATCHES}/{self.name}.json"

    @property
    def at_most(self) -> Try:
        """A record with the highest bill that it can get."""
        bill = Bill(self.prompt_tokens, 0, self.most_tokens - self.prompt_tokens)
        return msgspec.structs.replace(self.sender, stats=RunStats(paid_tokens=bill.tokens, bill=bill))

    @property
    def is_open(self) -> bool:
        """Whether the service may hold answers that the destination lacks."""
        return self.state not in ("collected", "deleted")

    @property
    def is_out(self) -> bool:
        """Whether the service may still be at work on it."""
        return self.state in ("asked", "running")


class Batches:
    """A destination's batches, in the order in which they were made. All of this blocks."""

    def __init__(self, destination: Destination) -> None:
        self.destination = destination
        names = filter(_NAME.fullmatch, destination.files(BATCHES))
        found = in_parallel(lambda name: destination.read_json(name, Batch, FORMAT_VERSION), names)
        self.all = sorted(filter(None, found), key=lambda batch: batch.made_at)

    def add(self, batch: Batch, keys: bytes) -> None:
        """Store a new batch. ``keys`` has two for each request: its own, and that of its answer in ``_calls/``."""
        self.save(batch)
        self.destination.write(_keys_file(batch), keys)
        self.all.append(batch)

    def save(self, batch: Batch) -> None:
        self.destination.write(batch.file, msgspec.json.encode(batch))

    def keys(self, batch: Batch, *, of_calls: bool = False) -> list[bytes]:
        data, first = self.destination.read(_keys_file(batch)) or b"", KEY_BYTES * of_calls
        return [data[start : start + KEY_BYTES] for start in range(first, len(data), 2 * KEY_BYTES)]

    def is_billed(self, batch: Batch) -> bool:
        """Say whether a try's record counts the batch's tokens."""
        return any(self.destination.read(name) for name in (batch.billed_to, batch.sender.name) if name)

    def bill_sender(self, batch: Batch, bill: Bill) -> None:
        """Count a batch's tokens in a record of its own, so that two who collect it at once count them once."""
        if bill.tokens and not self.is_billed(batch):
            stats = RunStats(paid_tokens=bill.tokens, bill=bill)
            record = msgspec.structs.replace(batch.sender, state="stopped", saved_at=datetime.now(UTC), stats=stats)
            self.destination.write(record.name, msgspec.json.encode(record))

    def remove(self, batch: Batch) -> None:
        for name in (_keys_file(batch), batch.file):
            self.destination.delete([name])
        self.all.remove(batch)

    def served_names(self) -> frozenset[str]:
        """Return the names that the service gave its model in the replies that wait, or else in its last ones."""
        named = [batch for batch in self.all if batch.models]
        return frozenset(name for batch in [one for one in named if one.is_open] or named[-1:] for name in batch.models)


def _keys_file(batch: Batch) -> str:
    return f"{BATCHES}/{batch.name}.keys"
