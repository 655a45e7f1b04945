"""Calls to one store: passing faults are waited out, and the others become our errors."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Callable
from typing import TypeVar

import tenacity

from airflow_llm_provider.errors import NotFound, StorageError
from airflow_llm_provider.storage.base import Fault, Store
from airflow_llm_provider.storage.urls import Place

log = logging.getLogger(__name__)
T = TypeVar("T")

#: Seconds of tries for an endpoint that has never answered, which is more likely misspelt than down.
_FIRST_CONTACT = 5
_QUERY = re.compile(r"\?\S*=\S*")


class Caller:
    def __init__(self, store: Store, patience: float, given_up: threading.Event) -> None:
        self.store = store
        self._patience = patience
        self._given_up = given_up
        self._answered = False

    def __call__(self, verb: str, place: Place, action: Callable[[], T]) -> T:
        def warn(state: tenacity.RetryCallState) -> None:
            # Tries 1, 2, 4, 8 and so on: sixteen threads in a long outage would otherwise fill the log.
            if state.attempt_number.bit_count() == 1 and state.outcome and (error := state.outcome.exception()):
                log.warning("Can't %s %s, and will try again: %s", verb, place.url, self._explain(error)[1])

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._passing),
            wait=tenacity.wait_random_exponential(0.2, max=min(10, self._patience / 4)),
            stop=self._tired,
            sleep=self._sleep,
            before_sleep=warn,
            reraise=True,
        )
        try:
            result = retrying(action)
        except Exception as error:
            raise self.failure(verb, place, error) from None
        self._answered = True
        return result

    def failure(self, verb: str, place: Place, error: Exception) -> Exception:
        """Our error for one of the store's. It isn't chained: an SDK's own may quote a signed URL."""
        fault, cause = self._explain(error)
        if fault is None:
            return error
        if fault is Fault.MISSING and verb in ("list", "write") and place.scheme != "file":
            fault = Fault.NO_BUCKET
        kind = NotFound if fault is Fault.MISSING else StorageError
        return kind(f"Can't {verb} {place.url}: {cause}. {fault.value}")

    def _explain(self, error: BaseException) -> tuple[Fault | None, str]:
        # smart-open wraps the SDK's error in a ValueError or an OSError.
        cause: BaseException | None = error
        while cause is not None:
            if fault := self.store.judge(cause):
                text = _QUERY.sub("", str(cause)).strip().partition("\n")[0]
                return fault, text[:500].rstrip(".") or type(cause).__name__
            cause = cause.__cause__
        return None, ""

    def _passing(self, error: BaseException) -> bool:
        fault = self._explain(error)[0] if isinstance(error, Exception) else None
        self._answered |= fault not in (None, Fault.UNREACHABLE)
        return fault in (Fault.BUSY, Fault.UNREACHABLE)

    def _tired(self, state: tenacity.RetryCallState) -> bool:
        limit = self._patience if self._answered else min(self._patience, _FIRST_CONTACT)
        return self._given_up.is_set() or (state.seconds_since_start or 0) >= limit

    def _sleep(self, seconds: float) -> None:
        self._given_up.wait(seconds if self._answered else min(seconds, 1))
