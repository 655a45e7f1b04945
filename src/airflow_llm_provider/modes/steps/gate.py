"""Bounds the memory of a job's steps functions, which make as many prompts as they like whenever they run."""

import asyncio
import heapq
import itertools
from collections import deque
from collections.abc import Callable

_MOST_BYTES = 32 << 20


class Gate:
    """Lets a function begin, or go on with an answer, only while few bytes of calls are waiting for theirs.

    The oldest row goes first, so rows end and free what they hold. Calls are never held back, so the gate always opens.

    :param loop: The steps thread's loop.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop, self._order = loop, itertools.count()
        self._arrived: deque[tuple[int, int, Callable[[], None]]] = deque()
        self._waiting: list[tuple[int, int, Callable[[], None]]] = []
        #: The bytes of the calls that have begun, counted on the steps thread, and have ended, on the event loop.
        self.begun = self._ended = 0
        #: How often a function has been let through.
        self.passed = 0
        self._due = False

    @property
    def is_shut(self) -> bool:
        return self.begun - self._ended > _MOST_BYTES

    def add(self, row: int, go_on: Callable[[], None]) -> None:
        """Have the steps thread call ``go_on`` when it is the turn of the row with this number."""
        self._arrived.append((row, next(self._order), go_on))
        self._wake()

    def release(self, size: int) -> None:
        self._ended += size
        self._wake()

    def _wake(self) -> None:
        if not self._due:
            self._due = True
            self._loop.call_soon_threadsafe(self._let_one_through)

    def _let_one_through(self) -> None:
        """One function goes on in each turn of the loop, so that its calls are counted before many others have run."""
        self._due = False
        while self._arrived:
            heapq.heappush(self._waiting, self._arrived.popleft())
        if self._waiting and not self.is_shut:
            go_on = heapq.heappop(self._waiting)[2]
            if self._waiting and not self._due:
                self._due = True
                self._loop.call_soon(self._let_one_through)
            self.passed += 1
            go_on()
