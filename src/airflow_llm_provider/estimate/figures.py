"""Scales a sample up to the whole job, and says the result in words."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from airflow_llm_provider.checkpoint.paid import cost_of, money
from airflow_llm_provider.engines.price import Price
from airflow_llm_provider.estimate.backlog import Backlog
from airflow_llm_provider.estimate.sample import Cost
from airflow_llm_provider.reporting.progress import duration
from airflow_llm_provider.types import Bill

# A short run and a long one differ in ways that no sample shows, such as the engine's warm-up and its prefix cache.
_TIME_MARGIN = 0.1


@dataclass(frozen=True)
class Range:
    likely: float = 0
    low: float = 0
    high: float = 0

    @classmethod
    def around(cls, likely: float, margin: float) -> "Range":
        return cls(likely, likely * max(0, 1 - margin), likely * (1 + margin))

    def __add__(self, other: "Range") -> "Range":
        return Range(self.likely + other.likely, self.low + other.low, self.high + other.high)


@dataclass(frozen=True)
class JobEstimate:
    """What one job has left to do. Without a ``cost``, that is nothing."""

    folder: str
    backlog: Backlog
    cost: Cost | None

    @property
    def rows(self) -> float:
        return max(0, self.backlog.to_ask - self.cost.cached) if self.cost else 0

    @property
    def tokens(self) -> Range:
        if not (cost := self.cost):
            return Range()
        likely = self.rows * (cost.prompt_tokens + cost.completion_tokens)
        return Range.around(likely, _margin([sum(row) for row in cost.tokens]))

    @property
    def seconds(self) -> Range:
        """The time of one worker, without the engine's start."""
        if not (cost := self.cost):
            return Range()
        work = [row[1] if cost.completion_tokens else row[0] for row in cost.tokens]
        found = Range.around(self.rows * cost.seconds, _margin(work) + _TIME_MARGIN)
        return found if cost.filled_engine else Range(found.likely, 0, found.high)

    def spending(self, price: Price, through_batch: bool) -> Range:
        """Return what its tokens and its audio cost."""
        if not (cost := self.cost):
            return Range()
        prompt, sample = round(self.rows * cost.prompt_tokens), cost.bill
        cached = round(prompt * sample.cached_tokens / max(1, sample.prompt_tokens))
        audio = self.rows * sample.audio_seconds / len(cost.tokens)
        likely = cost_of(Bill(prompt, cached, round(self.rows * cost.completion_tokens), audio), price, through_batch)
        return Range.around(likely, _margin([row[0] * price.input + row[1] * price.output for row in cost.tokens]))

    def lines(self) -> list[str]:
        backlog, cost = self.backlog, self.cost
        cached = backlog.cached + (cost.cached if cost else 0)
        spared = {
            "done, skipped or without a prompt": backlog.done,
            "with a stored answer": cached,
            "duplicates": backlog.duplicates,
        }
        others = "".join(f", {count:,.0f} {what}" for what, count in spared.items() if count)
        read = f", judging by {backlog.share_read:.1%} of those left" if backlog.share_read < 1 else ""
        lines = [f"Estimate for {self.folder}", f"  Rows: {self.rows:,.0f} of {backlog.rows:,} to ask{others}{read}"]
        if cost:
            each = f"{cost.prompt_tokens:,.0f} prompt and {cost.completion_tokens:,.0f} completion tokens a row"
            failed = f", and {cost.failed:,} of them failed" if cost.failed else ""
            lines.append(f"  Sample: {len(cost.tokens):,} rows, with {each}{failed}")
            lines += [f"  {note}" for note in cost.notes]
        return lines


def describe(
    estimates: Sequence[JobEstimate],
    *,
    within: float,
    budget: int | None,
    own_engine: bool,
    price: Price | None = None,
    cost_budget: float | None = None,
    through_batch: bool = False,
) -> str:
    """Describe a task's jobs, and their total.

    :param within: The seconds that the task may take. With none, it is past its ``pause_at``.
    :param own_engine: Whether each worker would start an engine, and not share a server that is running already.
    """
    lines = [line for estimate in estimates for line in estimate.lines()]
    if not (costs := [estimate.cost for estimate in estimates if estimate.cost and estimate.rows]):
        return "\n".join([*lines, "Nothing is left to ask."])
    tokens, work = sum((one.tokens for one in estimates), Range()), sum((one.seconds for one in estimates), Range())
    startup, filled = max(cost.startup_seconds for cost in costs), all(cost.filled_engine for cost in costs)
    time = work + Range.around(startup, 0)
    spread = f"{duration(time.low)} to {duration(time.high)}" if filled else "or much less"
    lines += [
        *([f"All {len(estimates)} jobs together"] if estimates[1:] else []),
        f"  Tokens: {tokens.likely:,.0f} ({tokens.low:,.0f} to {tokens.high:,.0f})",
        f"  Time on one worker: {duration(time.likely)} ({spread}), with {duration(startup)} of start-up",
    ]
    hours = Range()
    if accelerators := max(cost.accelerators for cost in costs):
        first = max(cost.startup_accelerator_seconds for cost in costs)
        hours = Range(*((first + seconds * accelerators) / 3600 for seconds in astuple(work)))
        spread = f"{hours.low:,.2f} to {hours.high:,.2f}" if filled else "or much less"
        lines.append(f"  Accelerator-hours: {hours.likely:,.2f} ({spread})")
    spent = Range()
    if price:
        spent = Range(*(each * price.accelerator_hour for each in astuple(hours)))
        spent = sum((one.spending(price, through_batch) for one in estimates), spent)
        lines.append(f"  Cost: {money(spent.likely)} ({money(spent.low)} to {money(spent.high)})")
    if not filled:
        lines.append("The sample was too small to fill the engine, so the time is likely to be far too high.")
    if budget and tokens.high > budget:
        lines.append(f"It {'will' if tokens.low > budget else 'may'} pause at its token_budget of {budget:,}.")
    if cost_budget and spent.high > cost_budget:
        lines.append(
            f"It {'will' if spent.low > cost_budget else 'may'} pause at its cost_budget of {money(cost_budget)}."
        )
    if within <= 0:
        lines.append("Its pause_at has passed, so it would pause at once.")
    else:
        parts = max(estimate.backlog.parts for estimate in estimates)
        lines.append(_workers(work.high, within, startup, parts if own_engine else None))
    return "\n".join(lines)


def _workers(seconds: float, within: float, startup: float, parts: int | None) -> str:
    """Each worker starts an engine, and takes whole parts. ``parts`` is None where more workers wouldn't help."""
    if startup + seconds <= within:
        return f"One worker would finish within {duration(within)}."
    if parts is None:
        return f"It may take longer than {duration(within)}. More workers would only share the same server."
    if not (parts_each := int(max(0, within - startup) / (seconds / parts))):
        return f"No number of workers would finish within {duration(within)}, since each starts and makes a whole part."
    return f"To finish within {duration(within)}, use a group with workers={math.ceil(parts / parts_each)}."


def _margin(values: Sequence[float]) -> float:
    """Return the half-width of the mean's 95% interval, as a share of the mean."""
    if len(values) < 2:
        return 1
    mean, freedom = statistics.fmean(values), len(values) - 1
    student = 1.96 + 2.4 / freedom + 8.3 / freedom**3  # Within 4% of Student's t, which a preview's few rows need.
    return student * statistics.stdev(values) / math.sqrt(len(values)) / mean if mean else 0
