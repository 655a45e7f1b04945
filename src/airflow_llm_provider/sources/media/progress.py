"""Follows the first pass over a folder, to tell the log how far it is, and the task when to load the model."""

import logging
import threading
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

_SECONDS_BETWEEN_LINES = 30
# Hardly any model loads faster than this, so an engine that starts then has its rows in time.
_SECONDS_TO_LOAD = 30


class Progress:
    def __init__(self, url: str, nearly_done: Callable[[], None]) -> None:
        self._url, self._nearly_done, self._lock = url, nearly_done, threading.Lock()
        self.expect(0)

    def expect(self, size: int) -> None:
        """Begin, with the number of bytes that are to be parsed."""
        self._size, self._done, self._files, self._has_told = size, 0, 0, False
        self._began = self._logged = time.monotonic()

    def add(self, size: int, *, to_ask: bool) -> None:
        with self._lock:
            self._done, self._files, now = self._done + size, self._files + 1, time.monotonic()
            spent, share = now - self._began, min(1, (self._done + 1) / (self._size + 1))
            if now - self._logged >= _SECONDS_BETWEEN_LINES:
                self._logged = now
                log.info("Parsed %s file(s) in %s, which is %d%% of the bytes.", self._files, self._url, 100 * share)
            if to_ask and not self._has_told and spent >= 1 and spent / share - spent <= _SECONDS_TO_LOAD:
                self._has_told = True
                self._nearly_done()
