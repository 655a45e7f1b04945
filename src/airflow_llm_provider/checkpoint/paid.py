"""Adds up what tries have paid for, in tokens, time and money."""

from collections.abc import Iterable

import msgspec

from airflow_llm_provider.checkpoint.tries import Try
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.types import Bill


class Paid(Bill):
    accelerator_hours: float = 0
    #: It is None if no try had a price.
    cost: float | None = None

    def as_json(self) -> dict[str, float | None]:
        return {name: value and round(value, 9) for name, value in msgspec.structs.asdict(self).items()}


def paid_by(tries: Iterable[Try], price: Price | None = None) -> Paid:
    """Add tries up, each at the price that it ran with. ``price`` is for those that had none."""
    paid = Paid(cost=0 if price else None)
    for one in tries:
        bill, hours = one.stats.billed, one.stats.accelerator_seconds / 3600
        paid.add(bill)
        paid.accelerator_hours += hours
        if own := one.price or price:
            paid.cost = (paid.cost or 0) + cost_of(bill, own, one.through_batch) + hours * own.accelerator_hour
    return paid


def cost_of(bill: Bill, price: Price, through_batch: bool = False) -> float:
    cached = 0 if price.cached_input is None else min(bill.cached_tokens, bill.prompt_tokens)
    of_input = (bill.prompt_tokens - cached) * price.input + cached * (price.cached_input or 0)
    whole = (of_input + bill.completion_tokens * price.output) / 1e6 + bill.audio_seconds / 60 * price.audio_minute
    return whole * (1 - price.batch_discount) if through_batch else whole


def money(amount: float) -> str:
    """Write an amount with two decimals, or with as many more as show two of its digits."""
    decimals = next((places for places in range(2, 8) if not 0 < amount < 10 ** (1 - places)), 8)
    return f"{amount:,.{decimals}f}"
