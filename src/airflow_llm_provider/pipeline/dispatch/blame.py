"""Finds the row that kills an engine, in few restarts, since each costs minutes."""

from __future__ import annotations

from collections import deque

from airflow_llm_provider.pipeline.dispatch.ticket import Ticket

GROUP = 32


class Suspects:
    """Rows that were in flight when a replica died. They run before any other, a few dozen at a time, and singly
    after a second death. So a deadly row costs three restarts at most, and a chance crash blames nobody."""

    def __init__(self) -> None:
        self._grouped: deque[Ticket] = deque()
        self._singly: deque[Ticket] = deque()
        self._width = 0

    def accuse(self, in_flight: list[Ticket]) -> Ticket | None:
        """The culprit, if the engine died with just one row, and not for the first time."""
        if len(in_flight) == 1 and in_flight[0].deaths:
            return in_flight[0]
        for ticket in in_flight:
            ticket.deaths += 1
            (self._singly if ticket.deaths > 1 else self._grouped).append(ticket)
        return None

    def width(self, in_flight: int) -> int | None:
        """How many may be in flight now, or None once all suspects are through."""
        if not in_flight:
            self._width = 1 if self._singly else GROUP if self._grouped else 0
        if not self._width:
            return None
        return self._width if self._singly or self._grouped else 0

    def next(self) -> Ticket:
        return (self._singly or self._grouped).popleft()
