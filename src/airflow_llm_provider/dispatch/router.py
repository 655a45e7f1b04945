"""Decides which waiting request goes to which replica, and when."""

import asyncio
import logging
import math
import time
from collections.abc import Callable

from airflow_llm_provider.dispatch.pacing import Pacer
from airflow_llm_provider.dispatch.queue import QueuedRequest, RequestQueue
from airflow_llm_provider.dispatch.room import MOST_BYTES
from airflow_llm_provider.dispatch.sender import Sender
from airflow_llm_provider.dispatch.window import socket_room

log = logging.getLogger(__name__)

# Calls begun in one turn of the event loop. Thousands at once would all connect before the first was sent.
_BURST = 64


class Router:
    """:param fill_soon: Has ``fill`` called in the event loop's next turn."""

    def __init__(self, pacer: Pacer | None, fill_soon: Callable[[], None]) -> None:
        self.senders: list[Sender] = []
        self.pacer, self._fill_soon = pacer, fill_soon
        self._paced: asyncio.TimerHandle | None = None
        self._sockets, self._sockets_ran_out = socket_room(), False
        self._answers_are_large = False

    def fill(self, queues: list[RequestQueue]) -> None:
        """Fill every free place. A request goes to whichever replica has room, so a faster one takes more."""
        up = [sender for sender in self.senders if sender.up]
        in_flight = sum(len(sender.calls) for sender in up)
        in_flight += sum(self._send_suspects(sender, in_flight) for sender in up)
        clear = [sender for sender in up if sender.suspects.width(len(sender.calls)) is None]
        in_flight += sum(self._send_returning(sender, sender in clear, in_flight) for sender in self.senders)
        burst_ends = in_flight + _BURST
        rank = _highest_rank(queues, in_flight) if len(queues) > 1 else 0
        for queue in queues:
            limit, room = queue.limits.max_concurrency, queue.room
            if up and not queue.ready_at:
                queue.ready_at, queue.engine = time.monotonic(), up[0].replica.info
            places = sum(sender.window.size(limit) for sender in up) if room.reserved < room.most else queue.in_flight
            queue.set_capacity(min(places, limit or 1 << 30, self._sockets))
            while queue.waiting and in_flight < (limit or math.inf):
                if not (free := [sender for sender in clear if sender.has_room(limit)]):
                    break
                if rank and queue.rank < rank:
                    break
                if room.reserved >= room.most:
                    self._tell_of_large_answers(queue)
                    break
                if in_flight == burst_ends:
                    self._fill_soon()
                    return
                if in_flight >= self._sockets:
                    self._warn_of_sockets()
                    return
                if not (call := queue.take_call()):
                    continue
                home = self._home_of(call, clear, limit) if len(clear) > 1 else None
                if home and home not in free:
                    home.returning.append(call[0])
                    continue
                sender = home or (free[0] if len(free) == 1 else min(free, key=lambda sender: len(sender.calls)))
                call[0].group.replica = sender
                if not self._send(sender, call):
                    queue.waiting.extendleft(reversed(call))
                    return
                in_flight += 1
        if rank and all(queue.rank < rank for queue in queues):  # The next rank has its turn.
            self._fill_soon()

    def _home_of(self, call: list[QueuedRequest], clear: list[Sender], limit: int | None) -> Sender | None:
        """Return the replica that has answered this row before, unless it is in trouble or far behind."""
        first = call[0]
        if len(call) > 1 or first.failures or not first.group.begun:
            return None
        home = next((sender for sender in clear if sender is first.group.replica), None)
        return home if home and not home.paused and len(home.returning) < home.window.size(limit) else None

    def _send_returning(self, sender: Sender, is_clear: bool, in_flight: int) -> int:
        """Send the requests that wait for this replica, or give them to the others if it has got into trouble."""
        sent = 0
        while sender.returning:
            queue = sender.returning[0].group.queue
            limit = queue.limits.max_concurrency
            if not is_clear or sender.paused or queue.allowance.reached:
                queue.put(sender.returning.popleft(), first=True)
            elif not sender.has_room(limit) or in_flight + sent >= min(limit or math.inf, self._sockets):
                break
            elif (queued := sender.returning.popleft()).is_wanted():
                if not self._send(sender, [queued]):
                    sender.returning.appendleft(queued)
                    break
                sent += 1
        return sent

    def _send(self, sender: Sender, call: list[QueuedRequest]) -> bool:
        """Send a call, unless a limit per minute holds it back. Then fill again when its time has come."""
        if not self.pacer:
            sender.send(call)
            return True
        now = time.monotonic()
        charge = self.pacer.estimate([queued.request for queued in call], now)
        if wait := self.pacer.wait(charge, now):
            if self._paced:
                self._paced.cancel()
            self._paced = asyncio.get_running_loop().call_later(wait + 0.001, self._fill_soon)
            return False
        self.pacer.sent(charge, now)
        sender.send(call, charge)
        return True

    def _tell_of_large_answers(self, queue: RequestQueue) -> None:
        if not self._answers_are_large:
            self._answers_are_large = True
            log.info(
                "Only %d requests are kept in flight, since their answers may take %d MiB. For more, lower max_tokens "
                "or top_logprobs.",
                queue.in_flight,
                MOST_BYTES >> 20,
            )

    def _warn_of_sockets(self) -> None:
        if not self._sockets_ran_out:
            self._sockets_ran_out = True
            log.warning(
                "At most %d requests are kept in flight, since each holds a socket, and the process may open no more "
                "files. For more, raise the worker's hard limit on open files (ulimit -Hn).",
                self._sockets,
            )

    def _send_suspects(self, sender: Sender, in_flight: int) -> int:
        sent = 0
        while len(sender.calls) < (sender.suspects.width(len(sender.calls)) or 0):
            limit = sender.suspects.waiting[0].group.queue.limits.max_concurrency
            if not sender.has_room(limit) or in_flight + sent >= (limit or math.inf):
                break
            if (suspect := sender.suspects.waiting.popleft()).is_wanted():
                sender.send([suspect])
                sent += 1
        return sent


def _highest_rank(queues: list[RequestQueue], in_flight: int) -> int:
    """A queue that its own limits hold back doesn't count, since the others would wait for nothing."""
    able = (queue for queue in queues if in_flight < (queue.limits.max_concurrency or math.inf))
    return max((queue.rank for queue in able if queue.room.reserved < queue.room.most), default=0)
