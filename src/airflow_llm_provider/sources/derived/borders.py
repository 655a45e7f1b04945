"""Chooses where a text is cut. The choice follows the text itself, so an edit moves only the borders near it.

Every place at which a cut is possible has a rank: its kind, and then a hash of the words that follow it. A stretch
that is too long is cut at its highest rank. Filling each chunk up in turn would let one edit move all later borders.
"""

import itertools
import re
import zlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

_PARAGRAPH, _SENTENCE = r"\n[ \t\r]*\n\s*", r"[.!?][\"')\]\u201d]?\s+|[\u3002\uff01\uff1f]\s*"
_LINE, _WORD = r"\n\s*", r"\s+"
#: The kinds of place at which a text is cut, from the best to the last resort, which is within a word.
_ENDS = [re.compile(pattern, re.DOTALL) for pattern in (_PARAGRAPH, _SENTENCE, _LINE, _WORD, ".{48}", ".{4}", ".")]
# A cut this near to the end of a stretch, as a share of the limit, would leave a scrap.
_SCRAP = 0.15
# A text with more characters than this for each token of the limit is taken to be too long, without counting.
_CHARACTERS = 16


class _Unit(NamedTuple):
    start: int
    tokens: int
    rank: int


def borders(text: str, count: Callable[[str], int], tokens: int, overlap: int = 0) -> list[tuple[int, int]]:
    """Return where each chunk starts and ends. Only white space can be in none.

    :param count: Counts a text's tokens.
    """
    if len(text) <= _CHARACTERS * tokens and count(text) <= tokens:
        return [(0, len(text))]
    limit = tokens - overlap
    units = list(_units(text, 0, len(text), count, limit, 0, 0))
    starts = [*(unit.start for unit in units), len(text)]
    before = [0, *itertools.accumulate(unit.tokens for unit in units)]
    found, stretches = list[tuple[int, int]](), [(0, len(units))]
    while stretches:
        first, last = stretches.pop()
        start, end = starts[first], starts[last]
        # Texts can have more tokens together than apart.
        if last - first == 1 or (before[last] - before[first] <= limit and count(text[start:end]) <= limit):
            if not text[start:end].isspace():
                found.append((_reach_back(text, start, end, count, tokens, overlap), end))
            continue
        room = ((min(before[at] - before[first], before[last] - before[at]), at) for at in range(first + 1, last))
        cut = max((side >= _SCRAP * limit, units[at].rank, side, at) for side, at in room)[-1]
        stretches += [(cut, last), (first, cut)]
    return found


def _units(
    text: str, start: int, end: int, count: Callable[[str], int], limit: int, level: int, starts_at: int
) -> Iterator[_Unit]:
    """Divide a stretch into the largest units that fit. ``starts_at`` is the level of the place where it starts."""
    ends = [match.end() for match in _ENDS[level].finditer(text, start, end) if match.end() < end]
    for first, last in itertools.pairwise([start, *ends, end]):
        own_level = starts_at if first == start else level
        size = count(text[first:last]) if last - first <= _CHARACTERS * limit else limit + 1
        if size <= limit or level == len(_ENDS) - 1:
            following = text[first : min(end if level else last, first + 48)]
            yield _Unit(first, size, (-own_level << 32) + zlib.crc32(following.encode()))
        else:
            yield from _units(text, first, last, count, limit, level + 1, own_level)


def _reach_back(text: str, start: int, end: int, count: Callable[[str], int], tokens: int, overlap: int) -> int:
    """Return where a chunk starts once it repeats the words before it, or the characters if there are no words."""
    if not (overlap and start):
        return start
    earliest = max(0, start - _CHARACTERS * overlap)
    words = [match.end() for match in re.compile(_WORD).finditer(text, earliest, start) if match.end() < start]
    for places in (words, range(earliest, start)):
        low, high = 0, len(places)
        while low < high:
            middle = (low + high) // 2
            low, high = (low, middle) if count(text[places[middle] : start]) <= overlap else (middle + 1, high)
        if (place := next((place for place in places[low:] if count(text[place:end]) <= tokens), None)) is not None:
            return place
    return start
