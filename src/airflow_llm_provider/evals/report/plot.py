"""Where each mark of a trend plot goes. The template draws them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from airflow_llm_provider.evals import wording

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 56, 510, 10, 162


@dataclass(frozen=True)
class Mark:
    x: float
    y: float
    low: float
    high: float
    verdict: str
    day: str
    title: str


@dataclass(frozen=True)
class Plot:
    marks: list[Mark]
    #: The height and the label of each grid line.
    ticks: list[tuple[float, str]]

    @property
    def dated(self) -> list[Mark]:
        """As many marks as have room for their date, tonight's among them."""
        return self.marks[:: -math.ceil(len(self.marks) / 5)]


def trend(summaries: Sequence[Mapping[str, Any]], name: str, is_share: bool) -> Plot | None:
    """A score and its interval on each night that has it, or None for fewer than two."""
    nights = [(each, each["scores"][name]) for each in summaries if each["scores"].get(name, {}).get("low") is not None]
    if len(nights) < 2:
        return None
    least: float = min(score["low"] for _, score in nights)
    most: float = max(score["high"] for _, score in nights)
    rough = max(most - least, abs(most) * 1e-3, 1e-3) / 4
    step: float = next(
        each for times in (1, 2, 5, 10) if (each := times * 10 ** math.floor(math.log10(rough))) >= rough
    )
    first = math.floor(least / step)
    last = max(math.ceil(most / step), first + 1)

    def height(value: float) -> float:
        return round(BOTTOM - (value / step - first) / (last - first) * (BOTTOM - TOP), 1)

    marks = []
    for place, (summary, score) in enumerate(nights):
        day, verdict = wording.day(summary["as_of"]), score["verdict"] or "passed"
        title = f"{day}: {wording.score(score['score'], is_share)}, {wording.VERDICTS[verdict].lower()}"
        x = round(LEFT + (place + 0.5) / len(nights) * (RIGHT - LEFT - 20), 1)
        y, low, high = (height(score[key]) for key in ("score", "low", "high"))
        marks.append(Mark(x, y, low, high, verdict, day[:10], title))
    values = [tick * step for tick in range(first, last + 1)]
    return Plot(marks, [(height(value), wording.score(value, is_share).replace(".0%", "%")) for value in values])
