"""Ends a task whose user's code is stuck, and names the line.

Code that lets other threads run is noticed by a thread, and the run then fails in good order. Code that holds the GIL,
as a regular expression does, stops that thread too. Python's ``faulthandler`` needs no GIL: it then writes the stacks
to a small process, which explains them and kills the task. The engine's guardian does the rest.
"""

import faulthandler
import logging
import os
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import Self, TypeVar

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.modes import watchdog_process
from airflow_llm_provider.modes.blame import PACKAGE, line_of_thread
from airflow_llm_provider.modes.reads import INSTALLED, noting_reads
from airflow_llm_provider.threads import in_thread, interrupt_runs

log = logging.getLogger(__name__)

T = TypeVar("T")

_TICK, _IDLE_SECONDS = 0.2, 2


class CodeWatch:
    """Covers the user's code from ``begin`` to ``end``, or in a ``with`` block.

    :param what: Names the code at the start of a sentence.
    :param limit: The seconds after which it counts as stuck.
    """

    __slots__ = ("limit", "row", "since", "thread", "what")

    def __init__(self, what: str, limit: float, row: str | None = None) -> None:
        self.what, self.limit, self.row = what, limit, row
        self.thread: int | None = None

    def __enter__(self) -> Self:
        self.thread = threading.get_ident()
        return self.begin()

    def __exit__(self, *_: object) -> None:
        _dog.watches.pop(self, None)

    def begin(self) -> Self:
        """Watch only for code that holds the GIL, unless this is a ``with`` block, which must also end in time."""
        self.since = time.monotonic()
        _dog.watches[self] = None
        _dog.latest = self
        if not _dog.awake:
            _dog.wake()
        return self

    def end(self) -> None:
        _dog.watches.pop(self, None)

    def call(self, function: Callable[[T], T], argument: T) -> T:
        with self:
            return function(argument)


class _Watchdog:
    """Its thread and its process last only while there is something to watch."""

    latest: CodeWatch

    def __init__(self) -> None:
        self.watches: dict[CodeWatch, None] = {}
        self.awake = False
        self._lock = threading.Lock()

    def wake(self) -> None:
        with self._lock, noting_reads(False):
            if not self.awake:
                command = [sys.executable, "-I", "-S", watchdog_process.__file__, str(os.getpid()), PACKAGE, *INSTALLED]
                process = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, env={}, start_new_session=True)
                self.awake = True
                self._arm(process)
                in_thread(self._keep_watch, process)

    def _keep_watch(self, process: subprocess.Popen[bytes]) -> None:
        while not self._falls_asleep():
            time.sleep(_TICK)
            self._arm(process)
            for watch in list(self.watches):
                if watch.thread and time.monotonic() - watch.since > watch.limit:
                    watch.end()
                    log.error("%s", error := _stuck(watch))
                    interrupt_runs(error)
        process.kill()
        process.communicate()

    def _falls_asleep(self) -> bool:
        with self._lock:
            self.awake = False  # From here on, a new watch waits for the lock, and then sees what was decided.
            self.awake = bool(self.watches) or time.monotonic() - self.latest.since < _IDLE_SECONDS
            if not self.awake:
                faulthandler.cancel_dump_traceback_later()
            return not self.awake

    def _arm(self, process: subprocess.Popen[bytes]) -> None:
        """Give a sign of life, and put the dump of the stacks off."""
        assert process.stdin
        limit = min(watch.limit for watch in list(self.watches) or [self.latest])
        seconds = min(max(limit - watchdog_process.GRACE_SECONDS, 1), threading.TIMEOUT_MAX / 2)
        faulthandler.dump_traceback_later(seconds, file=process.stdin)
        process.stdin.write(watchdog_process.ALIVE)


def _stuck(watch: CodeWatch) -> ProviderError:
    row = f", on the row {watch.row}" if watch.row else ""
    return ProviderError(
        f"{watch.what} has not returned for stall_timeout, {watch.limit:g} s{row}{line_of_thread(watch.thread)}. "
        "Finished rows are kept. Mend the function, or raise stall_timeout if it is only slow."
    )


_dog = _Watchdog()
os.register_at_fork(after_in_child=lambda: _Watchdog.__init__(_dog))
