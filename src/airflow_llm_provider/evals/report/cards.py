"""A report shows a card for each question that flipped, failed or was wrong."""

import bisect
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import numpy as np

from airflow_llm_provider.evals import formatting
from airflow_llm_provider.evals.answers import as_text
from airflow_llm_provider.evals.report.notable import Notable, notable
from airflow_llm_provider.evals.report.panel import Panel
from airflow_llm_provider.evals.result import groups_of
from airflow_llm_provider.evals.scores import Scores

#: These limits keep the file to a size that a browser opens at once. A suite's benchmarks share them.
MAX_CARDS, MAX_CHARACTERS = 500, 8_000_000
_FEWEST_CARDS, _MOST_INPUTS = 20, 6
#: Where two answers begin alike for longer than this, that part is folded away, but for its last words.
_LONGEST_ALIKE, _LAST_WORDS = 400, 80


@dataclass(frozen=True)
class Deck:
    cards: list[dict[str, Any]]
    #: How many questions there are of each kind, with those that got no card.
    counts: Mapping[str, int]
    #: How many questions are of any kind.
    total: int
    #: No text on a card is longer than this.
    longest: int

    def clipped(self, text: str) -> str:
        """Keep the start and the end of a long text, since the end is where an answer is."""
        if len(text) <= self.longest:
            return text
        half = self.longest // 2
        return f"{text[:half]}\n[… {len(text) - 2 * half:,} characters left out, and not searched …]\n{text[-half:]}"


def deal(panels: Sequence[Panel]) -> Deck:
    """Make the cards of the benchmarks, of which those with the worst verdict come first."""
    found = [(panel, notable(panel.result, panel.summary)) for panel in panels if panel.result]
    counts, chosen = Counter[str](), [dict[int, tuple[str, str]]() for _ in found]
    for _, kinds in found:
        counts.update({kind: len(questions) for kind, questions in kinds.items()})
    guilty = [panel.summary["verdict"] != "passed" for panel, _ in found]
    allowed = {kind: _allowed([len(kinds.get(kind, ())) for _, kinds in found], guilty) for kind in counts}
    for number, (_, kinds) in enumerate(found):
        for kind, questions in kinds.items():
            for question, name in islice(questions.items(), allowed[kind][number]):
                chosen[number].setdefault(question, (kind, name))
    cards = [card for (panel, kinds), own in zip(found, chosen, strict=True) for card in _cards(panel, kinds, own)]
    total = sum(len(set[int]().union(*kinds.values())) for _, kinds in found)
    return Deck(
        cards, counts, total, _fair_share([len(text) for card in cards for text in _texts(card)], MAX_CHARACTERS)
    )


def _allowed(sizes: Sequence[int], guilty: Sequence[bool]) -> list[int]:
    """Share the cards of one kind out. The benchmarks that didn't pass are served first."""
    first, rest = ([size for size, each in zip(sizes, guilty, strict=True) if each == x] for x in (True, False))
    for_first = _fair_share(first, MAX_CARDS)
    for_rest = _fair_share(rest, MAX_CARDS - sum(min(size, for_first) for size in first))
    return [max(for_first if each else for_rest, _FEWEST_CARDS) for each in guilty]


def _cards(panel: Panel, kinds: Notable, chosen: Mapping[int, tuple[str, str]]) -> Iterator[dict[str, Any]]:
    assert panel.result
    result, against = panel.result, panel.against
    answers, pairing = result.answers, result.pairing
    asked = [name for name in panel.inputs if name != answers.roles.expected][:_MOST_INPUTS]
    columns = [(name, answers.column(name, "input_columns")) for name in asked]
    columns.append(("expected", answers.optional(answers.roles.expected or "")))
    groups = {column: groups_of(answers, column) for column in result.spec.group_by}
    now, then = ({name: both[side] for name, both in result.compared.items()} for side in (0, 1))
    for question, (kind, name) in chosen.items():
        row, flipped = answers.questions.rows(question)[0], kind in ("worse", "better")
        sides = [("This run", _answer({**result.scores, **now} if flipped else result.scores, question, name, kind))]
        if pairing and against and flipped:
            theirs = pairing.theirs[pairing.ours.searchsorted(question)]
            before = _answer(then, theirs, name, "better" if kind == "worse" else "worse")
            sides.insert(0, (against["name"] or "Baseline", before))
        yield {
            "benchmark": panel.name,
            "id": answers.ids[row],
            "kinds": [kind, *(other for other, questions in kinds.items() if question in questions and other != kind)],
            "groups": [panel.group_key(column, values[question].as_py()) for column, values in groups.items()],
            "fields": [(label, text) for label, cells in columns if (text := as_text(cells[row]))],
            "alike": _alike([answer["text"] for _, answer in sides]),
            "sides": sides,
        }


def _answer(scores: Mapping[str, Scores], question: int, name: str, kind: str) -> dict[str, Any]:
    """Describe one run's answer to a question. Of several samples, take the one that shows the kind best."""
    deciding = scores[name]
    answers, rows = deciding.answers, deciding.answers.questions.rows(question)
    direction = -deciding.scorer.sign if kind == "better" else deciding.scorer.sign
    shows_kind = {"failed": answers.failed_rows, "unread": deciding.unread if kind == "unread" else []}.get(kind, [])
    row = next((each for each in rows if _holds(shows_kind, each)), None)
    if row is None:
        row = min(rows, key=lambda each: np.nan_to_num(deciding.rows[each] * direction, nan=np.inf))
    status, error = answers.statuses[row], answers.errors[row]
    cause = f": {error.get('message') if isinstance(error, dict) else error}" if status in ("failed", "invalid") else ""
    return {
        "text": answers.responses[row],
        "problem": "" if status == "answered" else status.replace("_", " ") + cause,
        "scores": {label: shown for label, each in scores.items() if (shown := _score(each, question))},
        "samples": _samples(deciding, rows) if len(rows) > 1 else "",
    }


def _holds(in_order: Sequence[int], row: int) -> bool:
    return (place := bisect.bisect_left(in_order, row)) < len(in_order) and in_order[place] == row


def _score(scores: Scores, question: int) -> str | None:
    if np.isnan(value := scores.by_question[0][question]):
        return None
    if scores.is_share and value in (0, 1):
        return "right" if value else "wrong"
    return formatting.score(scores.shown(value), scores.is_share)


def _samples(scores: Scores, rows: Sequence[int]) -> str:
    """Return a phrase such as "1 right, 2 wrong, 1 failed"."""

    def outcome(row: int) -> str:
        if np.isnan(score := scores.rows[row]):
            return "failed" if scores.answers.statuses[row] == "failed" else "left out"
        return ("right" if score else "wrong") if scores.is_share and score in (0, 1) else "scored"

    counts = Counter(map(outcome, rows))
    return ", ".join(f"{counts[x]:,} {x}" for x in ("right", "wrong", "scored", "failed", "left out") if counts[x])


def _alike(texts: list[str]) -> str:
    """Return the start that two long answers share."""
    pairs = zip(*texts, strict=False) if len(texts) > 1 else ()
    shared = texts[0][: sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))]
    return shared[: shared.rfind(" ", 0, -_LAST_WORDS) + 1 or -_LAST_WORDS] if len(shared) > _LONGEST_ALIKE else ""


def _texts(card: Mapping[str, Any]) -> list[str]:
    answers = [text for _, side in card["sides"] for text in (side["text"][len(card["alike"]) :], side["problem"])]
    return [card["id"], card["alike"], *(text for _, text in card["fields"]), *answers]


def _fair_share(sizes: Sequence[int], room: int) -> int:
    """Find the size to which the largest must be cut, if all together are to fit."""
    left = room
    for number, size in enumerate(sorted(sizes)):
        if size > (share := left // (len(sizes) - number)):
            return share
        left -= size
    return room
