"""A request on its way through the dispatcher, and what its failures earn it."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass

from airflow_llm_provider.errors import Overloaded, RowFailed
from airflow_llm_provider.types import Answer, Request

_MAX_REFUSALS = 30
_MAX_OVERRUNS = 2


@dataclass(frozen=True, slots=True)
class Cut:
    """How to shorten a request: the characters in its ``truncate_column``, and the request with only the first few."""

    length: int
    keep: Callable[[int], Request]


@dataclass(slots=True, eq=False)
class Ticket:
    request: Request
    #: Each gets the answer. There are several where rows made the same request.
    waiting: list[Callable[[Answer], None]]
    cut: Cut | None = None
    #: Whether it must not share a call with others.
    alone: bool = False
    attempts: int = 0
    refusals: int = 0
    overruns: int = 0
    #: How often an engine died or stalled with it in flight.
    deaths: int = 0

    def deliver(self, answer: Answer) -> None:
        for receive in self.waiting:
            receive(answer)

    def retry_delay(self, failure: RowFailed, max_attempts: int) -> float | None:
        """Count a failure. The seconds until the next try, or None if there is to be none."""
        if isinstance(failure, Overloaded):
            self.refusals += 1
            return _back_off(0.05, self.refusals) if self.refusals < _MAX_REFUSALS else None
        self.attempts += 1
        if not failure.error.passing or self.attempts >= max_attempts or self.overruns >= _MAX_OVERRUNS:
            return None
        return _back_off(1.0, self.attempts)


def _back_off(first: float, failures: int) -> float:
    return min(30.0, first * 2.0 ** min(failures - 1, 20)) * random.uniform(0.5, 1)
