"""The wait between two rounds, which a task does itself or leaves to a triggerer."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.engines.batch_apis import connect
from airflow_llm_provider.engines.batch_apis.base import Declined
from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.job import parse_engine
from airflow_llm_provider.runtimes.batch import BatchAPI
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)

_QUIET_SECONDS = 600


@dataclass(frozen=True, kw_only=True)
class Watch:
    """What to wait for. A trigger is stored with these values, none of which is a secret."""

    #: The engine as ``described`` gives it.
    engine: dict[str, Any]
    #: The batches that are ours, and those that may turn out to be.
    ids: Sequence[str] = ()
    doubtful: Sequence[str] = ()
    #: The time at which to go on, even if none has ended.
    until: float | None = None

    def __or__(self, other: "Watch") -> "Watch":
        until = min(filter(None, (self.until, other.until)), default=None)
        ids, doubtful = sorted({*self.ids, *other.ids}), sorted({*self.doubtful, *other.doubtful})
        return Watch(engine=self.engine, ids=ids, doubtful=doubtful, until=until)

    def conn_ids(self) -> list[str]:
        return parse_engine(self.engine).conn_ids()

    async def wait(self, logins: Mapping[str, Login]) -> None:
        """Return when a batch has ended, or there is anything else for a round to see to."""
        engine, said, said_at = parse_engine(self.engine), "", 0.0
        async with connect(engine, logins) as service:
            while True:
                left = (self.until or float("inf")) - time.time()
                await asyncio.sleep(max(0, min(poll_seconds(engine), left)))
                if left <= poll_seconds(engine) or not (self.ids or self.doubtful or self.until):
                    return
                try:
                    found = [await service.status(batch_id) for batch_id in (*self.ids, *self.doubtful)]
                except EngineError as error:
                    if not error.retryable:
                        return  # The round meets the same refusal, and knows what it means.
                    log.warning("%s The batches are still waited for.", error)
                    continue
                if any(status.ending for status in found):
                    return
                done, requests = sum(one.done for one in found), sum(one.requests for one in found)
                now = f"{len(found)} batch(es) at {service.root} have {done:,} of {requests:,} requests done."
                if found and (now != said or time.monotonic() - said_at > _QUIET_SECONDS):
                    said, said_at = now, time.monotonic()
                    log.info("%s", now)

    async def cancel(self, logins: Mapping[str, Login]) -> None:
        """Cancel the batches. The next run in their destination collects what they have finished."""
        async with connect(parse_engine(self.engine), logins) as service:
            for batch_id in self.ids:
                with contextlib.suppress(Declined):  # It has ended meanwhile.
                    await service.cancel(batch_id)
                    log.info("The batch %s is cancelled. Its finished rows are kept for the next run.", batch_id)


Wait = Callable[[Watch, Mapping[str, Login]], Awaitable[None]]


class Waiting(Exception):
    """A round has done what it can, and the service has the rest."""

    def __init__(self, watch: Watch) -> None:
        super().__init__(f"Waiting for {len(watch.ids)} batch(es).")
        self.watch = watch


def described(engine: Engine) -> dict[str, Any]:
    """Return what it takes to reach an engine's service again, as a job file would give it."""
    return {"kind": engine.kind, "model": str(engine.model), "runtime": engine.runtime.to_dict()}


def poll_seconds(engine: Engine) -> float:
    return engine.runtime.poll_seconds if isinstance(engine.runtime, BatchAPI) else BatchAPI.poll_seconds
