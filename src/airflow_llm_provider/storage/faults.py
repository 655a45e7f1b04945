"""A call to a store is retried after a transient fault. Any other fault becomes one of our errors."""

from __future__ import annotations

import enum
import logging
import re
import threading
import time
from collections.abc import Callable
from typing import TypeVar

import tenacity

from airflow_llm_provider.errors import NotFound, StorageError
from airflow_llm_provider.storage.urls import Location

log = logging.getLogger(__name__)
T = TypeVar("T")

#: An endpoint that has never answered is more likely misspelt than down, so it is retried only for this long.
_FIRST_CONTACT_SECONDS = 5
_QUERY = re.compile(r"\?\S*=\S*")


class Fault(enum.Enum):
    """A member's name says why a call failed, and its value says what the user can do about it."""

    MISSING = "Check the path."
    NO_BUCKET = "Check the name of the bucket or container, and the Connection's account and endpoint."
    DENIED = "Check the credentials, and that they may list, read, write and delete there."
    FULL = "The disk or quota is full. Free some space and run it again: what was saved is kept."
    CHANGED = "The file changed while it was in use. Run it again once nothing writes to it."
    BUSY = "The store is throttling or failing. Run it again later: what was saved is kept."
    UNREACHABLE = "Check the endpoint and the network."
    OTHER = "Check the path and the Connection."

    @classmethod
    def of_status(cls, status: int | None) -> Fault:
        known = {401: cls.DENIED, 403: cls.DENIED, 404: cls.MISSING, 412: cls.CHANGED, 416: cls.CHANGED, 507: cls.FULL}
        return cls.BUSY if status in (408, 429, 500, 502, 503, 504) else known.get(status or 0, cls.OTHER)


class Retrier:
    """Makes the calls to one store, and retries them for up to ``patience`` seconds or until ``given_up`` is set.

    The patience is for a bucket's outage as a whole, so a call that comes late in one has only what is left.
    """

    def __init__(self, classify: Callable[[BaseException], Fault | None], patience: float, given_up: threading.Event):
        self._classify = classify
        self._patience = patience
        self._given_up = given_up
        self._answered = False
        #: Since when each bucket has failed all calls, and since when all writes, though it may answer reads.
        self._down_since: dict[str, float] = {}
        self._unwritable_since: dict[str, float] = {}

    def __call__(self, verb: str, location: Location, action: Callable[[Location], T]) -> T:
        def warn(state: tenacity.RetryCallState) -> None:
            # Only tries 1, 2, 4, 8 and so on are logged, since sixteen threads in a long outage would fill the log.
            if state.attempt_number.bit_count() == 1 and state.outcome and (error := state.outcome.exception()):
                log.warning("Can't %s %s, and will try again: %s", verb, location.url, self._explain(error)[1])

        def should_stop(state: tenacity.RetryCallState) -> bool:
            began = self._down_since.setdefault(location.bucket, state.start_time)
            if verb == "write":
                began = min(began, self._unwritable_since.setdefault(location.bucket, began))
            limit = self._patience if self._answered else min(self._patience, _FIRST_CONTACT_SECONDS)
            return self._given_up.is_set() or time.monotonic() - min(began, state.start_time) >= limit

        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception(self._is_transient),
            wait=tenacity.wait_random_exponential(0.2, max=min(10, self._patience / 4)),
            stop=should_stop,
            sleep=self._sleep,
            before_sleep=warn,
            reraise=True,
        )
        try:
            result = retrying(action, location)
        except Exception as error:
            if not self._is_transient(error):
                self._note_answer(verb, location)
            raise self.translate(verb, location, error) from None
        self._answered = True
        self._note_answer(verb, location)
        return result

    def translate(self, verb: str, location: Location, error: Exception) -> Exception:
        """Return our error for one of the store's. Don't chain the two, since an SDK's may quote a signed URL."""
        fault, cause = self._explain(error)
        if fault is None:
            return error
        if fault is Fault.MISSING and verb in ("list", "write") and location.bucket:
            fault = Fault.NO_BUCKET
        kind = NotFound if fault is Fault.MISSING else StorageError
        return kind(f"Can't {verb} {location.url}: {cause}. {fault.value}")

    def _explain(self, error: BaseException) -> tuple[Fault | None, str]:
        if fault := self._classify(error):
            text = _QUERY.sub("", str(error)).strip().partition("\n")[0]
            return fault, text[:500].rstrip(".") or type(error).__name__
        # smart-open wraps the SDK's error in a ValueError or an OSError.
        return self._explain(error.__cause__) if error.__cause__ else (None, "")

    def _is_transient(self, error: BaseException) -> bool:
        fault = self._explain(error)[0] if isinstance(error, Exception) else None
        self._answered |= fault not in (None, Fault.UNREACHABLE)
        return fault in (Fault.BUSY, Fault.UNREACHABLE)

    def _note_answer(self, verb: str, location: Location) -> None:
        self._down_since.pop(location.bucket, None)
        if verb == "write":
            self._unwritable_since.pop(location.bucket, None)

    def _sleep(self, seconds: float) -> None:
        self._given_up.wait(seconds if self._answered else min(seconds, 1))
