"""The verdict and the report write their figures in the same way."""

import unicodedata
from datetime import datetime, time

VERDICTS = {
    "passed": "Passed",
    "regressed": "Regressed",
    "below_minimum": "Below the minimum",
    "inconclusive": "Inconclusive",
}

_LONGEST_LABEL = 120
_OVERRIDES = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def score(value: float | None, is_share: bool) -> str:
    return "unknown" if value is None else f"{value:.1%}" if is_share else _figure(value)


def distance(value: float, is_share: bool) -> str:
    if not is_share:
        return _figure(abs(value))
    return f"{abs(value) * 100:{'.1f' if abs(value) >= 0.001 else '.1g'}} points"


def signed(value: float, is_share: bool) -> str:
    return (f"{value * 100:+.1f}" if is_share else "+" * (value >= 0) + _figure(value)).replace("-", "\u2212")


def rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"


def label(text: str) -> str:
    """Shorten an id or a group's name, and spell out the characters that would turn or break the line around it."""
    short = text if len(text) <= _LONGEST_LABEL else f"{text[: _LONGEST_LABEL - 30]}…{text[-29:]}"
    return "".join(ascii(each)[1:-1] if _turns_or_breaks(each) else each for each in short)


def p_value(value: float) -> str:
    return "p < 0.000001" if value < 1e-6 else f"p = {value:.3g}" if value >= 1e-4 else f"p = {value:.6f}"


def day(moment: str) -> str:
    parsed = datetime.fromisoformat(moment)
    return f"{parsed:%Y-%m-%d}" if parsed.time() == time() else f"{parsed:%Y-%m-%d %H:%M} UTC"


def _turns_or_breaks(character: str) -> bool:
    return unicodedata.category(character) == "Cc" or unicodedata.bidirectional(character) in _OVERRIDES


def _figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value:.4g}"
