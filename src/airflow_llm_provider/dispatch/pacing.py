"""Keeps requests under a service's limits of requests and tokens per minute."""

import logging
import math
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_llm_provider.dispatch.allowance import prompt_bytes
from airflow_llm_provider.errors import Overloaded, RowFailed
from airflow_llm_provider.types import Answer, Request

log = logging.getLogger(__name__)

# A request reaches the server a little after it is counted here.
_MINUTE = 60.5
# The rest is a margin for estimates that turn out too low.
_SHARE_USED = 0.985
# How much lost time may be made up for in a burst. Some services enforce a limit over each second.
_SLACK_SECONDS = 0.25
_PROBE_TOKENS = 32
# So many refusals within a minute show that the server counts in another way.
_REFUSALS = 3


@dataclass(slots=True)
class _Spent:
    at: float
    amount: float
    #: What it would come to with all of ``max_tokens``.
    most: float


class _Meter:
    """Spreads spending evenly over time, and never lets one minute's sum pass the limit."""

    def __init__(self, per_minute: float, share: float = 1) -> None:
        self.limit, self._share = per_minute, share
        self._per_second = per_minute * _SHARE_USED / 60
        self._free_at = -math.inf
        self._minute: deque[_Spent] = deque()
        self._sum = 0.0

    def wait(self, amount: float, now: float) -> float:
        while self._minute and self._minute[0].at <= now - _MINUTE:
            self._sum -= self._minute.popleft().amount
        # No wait makes room for what is more than the whole limit, so the server decides on that.
        fits = not self._minute or self._sum + amount <= self.limit * self._share or amount >= self.limit > 1
        return max(0, self._free_at - now, 0 if fits else self._minute[0].at + _MINUTE - now)

    def spend(self, amount: float, now: float, most: float = 0) -> _Spent:
        self._free_at = max(self._free_at, now - _SLACK_SECONDS) + amount / self._per_second
        self._minute.append(spent := _Spent(now, amount, max(amount, most)))
        self._sum += amount
        return spent

    def correct(self, spent: _Spent, amount: float) -> None:
        """Replace an estimate with what was really spent."""
        self._free_at += (amount - spent.amount) / self._per_second
        if self._minute and spent.at >= self._minute[0].at:
            self._sum += amount - spent.amount
        spent.amount = amount

    def count_the_most(self) -> None:
        """Count the last minute again, with all of each request's ``max_tokens``."""
        for spent in self._minute:
            spent.amount = spent.most
        self._sum = sum(spent.amount for spent in self._minute)


@dataclass(slots=True)
class Charge:
    """What one call is counted as, until its answer says what it used."""

    prompt_bytes: int
    max_tokens: int
    tokens: float
    spent: _Spent | None = None


class Pacer:
    """Says when a call may be sent. It counts the tokens that the answers report, and estimates them until then.

    OpenAI and Azure count a request's whole ``max_tokens`` instead. After several refusals that speak of tokens,
    so does this: for five minutes at first, and for four times as long whenever it happens again.
    """

    def __init__(self, requests_per_minute: float | None, tokens_per_minute: float | None) -> None:
        self._requests = _Meter(requests_per_minute or math.inf)
        self._tokens = _Meter(tokens_per_minute or math.inf, _SHARE_USED)
        self._counts_tokens = bool(tokens_per_minute)
        self._tokens_per_byte = 0.25
        self._answer_tokens: float | None = None
        self._answers = 0
        self._refusals: deque[float] = deque([-math.inf] * _REFUSALS, _REFUSALS)
        self._reserving_until, self._reserving_for = -math.inf, 300.0

    def __str__(self) -> str:
        meters = {"requests": self._requests, "tokens": self._tokens}
        limits = [f"{round(meter.limit, 1):,.10g} {name}" for name, meter in meters.items() if meter.limit < math.inf]
        return f"{' and '.join(limits)} per minute"

    def estimate(self, requests: Sequence[Request], now: float) -> Charge:
        if not self._counts_tokens:
            return Charge(0, 0, 0)
        size, most = sum(map(prompt_bytes, requests)), requests[0].sampling.get("max_tokens", 0)
        answer = most if self._answer_tokens is None or now < self._reserving_until else min(most, self._answer_tokens)
        return Charge(size, most, min(size * self._tokens_per_byte + answer, self._tokens.limit))

    def wait(self, charge: Charge, now: float) -> float:
        """Return 0 if the call may be sent now, or else the seconds after which to ask again."""
        return max(self._requests.wait(1, now), self._tokens.wait(charge.tokens, now))

    def sent(self, charge: Charge, now: float) -> None:
        self._requests.spend(1, now)
        charge.spent = self._tokens.spend(
            charge.tokens, now, charge.prompt_bytes * self._tokens_per_byte + charge.max_tokens
        )

    def probed(self, now: float) -> None:
        """Count a probe, which doesn't wait for its turn."""
        self.sent(Charge(0, 0, _PROBE_TOKENS), now)

    def answered(self, charge: Charge, answers: Sequence[Answer], now: float) -> None:
        prompt = sum((one.call_tokens or 0) + (one.prompt_tokens or 0) for one in answers)
        if not (charge.spent and charge.prompt_bytes and prompt):
            return
        made = answers[0].completion_tokens or 0
        self._answers += 1
        weight = max(0.05, 1 / self._answers)
        self._tokens_per_byte += weight * (prompt / charge.prompt_bytes - self._tokens_per_byte)
        self._answer_tokens = (1 - weight) * (self._answer_tokens or 0) + weight * made
        counted = prompt + (charge.max_tokens if now < self._reserving_until else made)
        self._tokens.correct(charge.spent, min(counted, self._tokens.limit))

    def failed(self, charge: Charge, failure: RowFailed, now: float) -> None:
        if charge.spent and not (failure.error.transient or failure.answer):
            charge.spent.most = 0  # The server has turned it away.
            self._tokens.correct(charge.spent, 0)
        if not (isinstance(failure, Overloaded) and charge.max_tokens and "token" in str(failure).lower()):
            return
        self._refusals.append(now)
        if now - self._refusals[0] < _MINUTE and now >= self._reserving_until:
            log.warning(
                "The server counts more tokens than the answers report, or another program shares its limit. For "
                "%.0f s each request counts with its whole max_tokens, so a lower one is faster. It says: %s",
                self._reserving_for,
                failure,
            )
            self._reserving_until = now + self._reserving_for
            self._reserving_for *= 4
            self._tokens.count_the_most()
