"""The record that each try of each worker keeps in the destination, so that what it did outlives it."""

import contextlib
import functools
import re
import uuid
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from typing import Any, Literal

import msgspec

from airflow_llm_provider.checkpoint.destination import MANIFEST, Destination, Versioned
from airflow_llm_provider.checkpoint.plan import short_hash
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.job import Job
from airflow_llm_provider.threads import in_parallel
from airflow_llm_provider.types import Bill, Limit, RunInfo

FORMAT_VERSION = 1
RUNS = "_runs"

_SHARES = f"{RUNS}/shares.json"
_NAME = re.compile(rf"{RUNS}/(?P<run>[^/]+)/try-(?P<plan>\w{{8}})-\d+-\w{{8}}\.json")


class RunStats(msgspec.Struct):
    """What one try of one worker did."""

    new_rows: int = 0
    #: The rows whose answers came from the answer cache, or from results that were overwritten.
    reused: int = 0
    new_tokens: int = 0
    cached_tokens: int = 0
    #: The prompt and completion tokens of the requests that the engine answered.
    paid_tokens: int = 0
    duplicates: int = 0
    retries: int = 0
    restarts: int = 0
    startup_seconds: float = 0
    run_seconds: float = 0
    accelerator_seconds: float = 0
    #: The most accelerators that were at work at once.
    accelerators: int = 0
    engine_version: str | None = None
    #: Seconds since the engine was ready, with the new rows and tokens so far.
    timeline: list[tuple[float, int, int]] = []
    #: The limit at which it paused, if it did.
    paused: Limit | None = None
    #: What ``paid_tokens`` consists of. Format 2 doesn't have it.
    bill: Bill | None = None
    #: What the answers that were found in the answer cache had cost.
    from_cache: Bill = msgspec.field(default_factory=Bill)

    @property
    def billed(self) -> Bill:
        completion = min(self.new_tokens, self.paid_tokens)
        return self.bill or Bill(self.paid_tokens - completion, self.cached_tokens, completion)


class Try(msgspec.Struct, kw_only=True):
    """One try of one worker at one job. A worker that finds nothing left to do keeps no record."""

    format_version: int = FORMAT_VERSION
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:8])
    run_id: str
    plan_id: str
    #: What Airflow calls the try. A command has none of these.
    dag_id: str | None = None
    dag_run_id: str | None = None
    task_id: str | None = None
    try_number: int | None = None
    map_index: int | None = None
    #: These are the job's, as the try had them.
    model: str | None = None
    price: Price | None = None
    through_batch: bool = False
    answer_cache: str | None = None
    #: The worker's number, from 0, and the number of workers.
    worker: int
    workers: int
    started_at: datetime
    saved_at: datetime
    #: A try that was killed outright stays ``running``.
    state: Literal["running", "finished", "paused", "failed", "stopped"] = "running"
    #: The output rows of the worker's share, and how many of them have their result, from this try or an earlier one.
    rows: int
    done_rows: int
    stats: RunStats

    @classmethod
    def begin(cls, job: Job, run: RunInfo, plan_id: str, **fields: Any) -> "Try":
        now = datetime.now(UTC)
        return cls(
            run_id=run.id,
            plan_id=plan_id,
            dag_id=run.dag_id,
            dag_run_id=run.dag_run_id,
            task_id=run.task_id,
            try_number=run.try_number,
            map_index=run.map_index,
            model=str(job.engine.model),
            price=Price.of(job.engine.price),
            through_batch=job.engine.runtime.kind == "batch" and not job.preview,
            answer_cache=job.answer_cache,
            started_at=now,
            saved_at=now,
            **fields,
        )

    @property
    def name(self) -> str:
        return f"{RUNS}/{self.run_id}/try-{self.plan_id[:8]}-{self.worker}-{self.id}.json"


def is_try(name: str) -> bool:
    return bool(_NAME.fullmatch(name))


def read_try(destination: Destination, name: str) -> Try | None:
    data = destination.read(name) or b""
    with contextlib.suppress(msgspec.DecodeError):  # A damaged record must not keep the job from running.
        destination.check_version(name, msgspec.json.decode(data, type=Versioned), FORMAT_VERSION)
        return msgspec.json.decode(data, type=Try)
    return None


class _FirstManifest(msgspec.Struct):
    """All that format 1 says of a run. Later manifests count the ``reused`` rows too."""

    destination: str
    model: str
    finished_at: datetime
    rows: int
    new_rows: int
    duplicates: int
    prompt_tokens: int
    cached_tokens: int
    new_tokens: int
    accelerator_hours: float
    reused: int | None = None


def try_of_manifest(destination: Destination) -> Iterator[Try]:
    """Yield a record for the run that finished a destination of format 1, which kept none itself."""
    try:
        run = msgspec.json.decode(destination.read(MANIFEST) or b"", type=_FirstManifest)
    except msgspec.DecodeError:
        return
    if run.reused is not None or not run.new_rows:
        return
    # Its prompt tokens are those of all rows, whether they were asked, duplicates or finished before.
    prompt_tokens = round(run.prompt_tokens * max(0, run.new_rows - run.duplicates) / run.rows)
    stats = RunStats(new_rows=run.new_rows, new_tokens=run.new_tokens, cached_tokens=run.cached_tokens)
    stats.paid_tokens, stats.accelerator_seconds = prompt_tokens + run.new_tokens, run.accelerator_hours * 3600
    name, time = short_hash(run.destination)[:8], run.finished_at
    share: dict[str, Any] = {"worker": 0, "workers": 1, "rows": run.rows, "done_rows": run.rows, "state": "finished"}
    run_id = f"{time:%Y%m%dT%H%M%SZ}-{name}"
    yield Try(
        id=name, run_id=run_id, plan_id=name, model=run.model, started_at=time, saved_at=time, stats=stats, **share
    )


def read_tries(destination: Destination, run_id: str | None = None) -> list[Try]:
    """Return the tries of one run, or of all runs, in the order in which they began."""
    return TryReader(destination).read(run_id)


class TryReader:
    """Reads a destination's tries again and again, and fetches only the records that have changed."""

    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._known: dict[str, tuple[str, Try | None]] = {}

    def read(self, run_id: str | None = None, plan_id: str | None = None) -> list[Try]:
        """Return the tries that belong to this run or to this plan. Given neither, return all."""
        stamps = {
            name: entry.stamp
            for name, entry in self._destination.files(RUNS).items()
            if (match := _NAME.fullmatch(name))
            if not (run_id or plan_id) or match["run"] == run_id or match["plan"] == (plan_id or "")[:8]
        }
        changed = [name for name, stamp in stamps.items() if self._known.get(name, ("",))[0] != stamp]
        for name, record in zip(
            changed, in_parallel(functools.partial(read_try, self._destination), changed), strict=True
        ):
            self._known[name] = stamps[name], record
        return sorted(filter(None, (self._known[name][1] for name in stamps)), key=lambda one: one.started_at)


def latest_by_worker(tries: Iterable[Try], plan_id: str) -> list[Try]:
    """Return each worker's last try under this plan, given tries in the order in which they began."""
    return list({one.worker: one for one in tries if one.plan_id == plan_id}.values())


class _Shares(msgspec.Struct, kw_only=True):
    format_version: int = FORMAT_VERSION
    plan_id: str
    rows_left: list[int]


def write_shares(destination: Destination, plan_id: str, rows_left: list[int]) -> None:
    """Note how many rows each of a group's workers has left, for as long as it has no record of its own."""
    destination.write(_SHARES, msgspec.json.encode(_Shares(plan_id=plan_id, rows_left=rows_left)))


def read_shares(destination: Destination, plan_id: str) -> list[int]:
    shares = destination.read_json(_SHARES, _Shares, FORMAT_VERSION)
    return shares.rows_left if shares and shares.plan_id == plan_id else []
