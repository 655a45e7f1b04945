"""These scorers judge a choice, by what the model wrote or by log-likelihood, and measure perplexity."""

import math
import re
from collections.abc import Hashable, Sequence
from string import ascii_uppercase
from typing import Any, ClassVar, Literal

from pydantic import Field

from airflow_llm_provider.evals import extract
from airflow_llm_provider.evals.answers import Answers, as_text, quoted
from airflow_llm_provider.evals.extract_choice import choice
from airflow_llm_provider.evals.scorers.base import BadExpected, BadRow, Scorer, literal, right_answers


class _ChoiceScorer(Scorer):
    """A row is right if the model picked a choice that ``expected`` names, by label, text or number."""

    choices_column: str | None = None
    #: This says whether a whole number in ``expected`` is an index from 0 or from 1, or the text of a choice.
    expected_as: Literal["index", "index_from_1", "text"] | None = None

    def input_columns(self) -> list[str]:
        return [*super().input_columns(), *filter(None, [self.choices_column])]

    def choices(self, answers: Answers) -> list[list[str]]:
        def listed(cell: Any) -> list[str]:
            if not isinstance(found := literal(cell) if isinstance(cell, str) else cell, list):
                raise BadRow(f"its {self.choices_column!r} isn't a list of choices.")
            return list(map(as_text, found))

        if self.choices_column is None:
            return [[]] * len(answers)
        return self.each_row(answers, listed, answers.column(self.choices_column, "choices_column"))

    def right_indices(self, answers: Answers, labels: Sequence[str], choices: list[list[str]]) -> list[set[int] | None]:
        """Return the places of each row's right choices, or None for a row that stays unscored."""
        cells = self.expected_cells(answers)
        # Numbers that start from 1 give themselves away by running past the choices, but only if those are known.
        has_zero = any(as_text(each).strip() == "0" for cell in cells for each in _usable_answers(cell))

        def indices(cell: Any, texts: list[str]) -> set[int]:
            found = (self._indices(each, labels, texts, has_zero=has_zero) for each in right_answers(cell))
            return {index for each in found for index in each}

        return self.each_score(answers, indices, cells, choices)

    def _indices(self, expected: Any, labels: Sequence[str], texts: list[str], *, has_zero: bool) -> list[int]:
        wanted, count = extract.bare(as_text(expected)), len(texts) or len(labels)
        by_label = [index for index, label in enumerate(labels[:count]) if label.casefold() == wanted.strip("()")]
        exact = [index for index, text in enumerate(texts) if text == expected]
        by_text = exact or [index for index, text in enumerate(texts) if extract.bare(text) == wanted]
        if self.expected_as == "text":
            found = by_text
        elif by_label or not re.fullmatch(r"\d{1,9}", wanted):
            found = by_label or by_text
        else:
            found = [index for index in [int(wanted) - (self.expected_as == "index_from_1")] if 0 <= index < count]
            if self.expected_as is None and (by_text not in ([], found) or not found or not (has_zero or texts)):
                raise BadRow(
                    f"its expected answer, {wanted}, may be a position counted from 0 or from 1, or a choice's text. "
                    "Set the scorer's `expected_as` to index, index_from_1 or text."
                )
        if not found:
            raise BadExpected(
                f"its expected answer, {as_text(expected)[:80]!r}, is none of {quoted(texts or labels, 10)}. "
                "Check the scorer's `labels`, `choices_column` and `expected_as`."
            )
        return found


class Choice(_ChoiceScorer):
    """The model's pick is the option that the response settles on, such as ``**(B)**``."""

    labels: list[str] = Field(default=list(ascii_uppercase[:10]), min_length=2)

    def score(self, answers: Answers) -> list[float | None]:
        choices = self.choices(answers)
        rows = zip(answers.responses, choices, self.right_indices(answers, self.labels, choices), strict=True)
        return [float(self._pick(text, texts) in right) if right else None for text, texts, right in rows]

    def votes(self, answers: Answers) -> list[Hashable]:
        return list(map(self._pick, answers.responses, self.choices(answers)))

    def _pick(self, text: str, choices: list[str]) -> int | None:
        text = extract.without_thinking(text)
        claim = extract.bare(extract.marked(text) or text)
        labels = self.labels[: len(choices) or None]
        spelt_out = [index for index, each in enumerate(choices) if claim and extract.bare(each) == claim]
        if spelt_out and claim not in map(str.casefold, labels):
            return spelt_out[0]
        if (label := choice(text, labels)) is None:
            return None
        index = labels.index(label)
        return None if _may_be_an_initial(label, extract.marked(text) or text, choices[index : index + 1]) else index


class MultipleChoice(_ChoiceScorer):
    """The model's pick is the choice with the highest log-likelihood."""

    choices_column: str | None = "choices"

    needs_response: ClassVar[bool] = False
    per_character: ClassVar[bool] = False

    def score(self, answers: Answers) -> list[float | None]:
        def right(scores: list[float] | None, texts: list[str], indices: set[int] | None) -> float | None:
            if indices is None:
                return None
            if scores is None:
                return 0.0
            if len(scores) != len(texts):
                raise BadRow(f"it has {len(scores)} log-likelihoods for {len(texts)} choices.")
            if self.per_character:
                scores = [score / len(text) if text else -math.inf for score, text in zip(scores, texts, strict=True)]
            # A tie between a right choice and a wrong one earns nothing.
            best = {text for score, text in zip(scores, texts, strict=True) if score == max(scores)}
            return float(best <= {texts[index] for index in indices})

        choices = self.choices(answers)
        indices = self.right_indices(answers, ascii_uppercase, choices)
        return self.each_row(answers, right, _loglikelihoods(self, answers), choices, indices)


class MultipleChoiceNorm(MultipleChoice):
    """Each log-likelihood is divided by the choice's length, so that a long choice is at no disadvantage."""

    per_character: ClassVar[bool] = True


class Perplexity(Scorer):
    """Perplexity is e to the power of the mean loss for each token, over all the rows' tokens."""

    needs_response: ClassVar[bool] = False
    needs_expected: ClassVar[bool] = False
    exponential: ClassVar[bool] = True

    @property
    def sign(self) -> int:
        return -1

    def score(self, answers: Answers) -> list[float | None]:
        def loss(scores: list[float] | None, tokens: float) -> float | None:
            if scores is None:
                return None
            if len(scores) != 1 or not tokens:
                raise BadRow(f"perplexity needs one choice and its tokens, not {len(scores)} with {tokens:g} tokens.")
            return -scores[0] / tokens

        return self.each_row(answers, loss, _loglikelihoods(self, answers), self.weights(answers))

    def weights(self, answers: Answers) -> list[float]:
        return [float(each or 0) for each in answers.column(f"{answers.prefix}completion_tokens", "perplexity")]


def _may_be_an_initial(label: str, claim: str, own_text: list[str]) -> bool:
    """The letter in "E. coli" or "A. Lincoln" is sure to be a label only if that option's own text follows it."""
    letter, _, rest = claim.strip(" *\n").partition("\n")[0].partition(". ")
    if letter != label or len(label) > 1 or not rest[:1].isalpha():
        return False
    if own_text:
        return extract.bare(own_text[0]) not in extract.bare(rest) and (rest[0].islower() or len(rest.split()) == 1)
    return rest[0].islower()


def _usable_answers(cell: Any) -> list[Any]:
    try:
        return right_answers(cell)
    except BadExpected:
        return []


def _loglikelihoods(scorer: Scorer, answers: Answers) -> list[list[float] | None]:
    def usable(cell: Any) -> list[float] | None:
        scores = literal(cell) if isinstance(cell, str) else cell
        return scores if scores and all(each is not None and math.isfinite(each) for each in scores) else None

    column = answers.column(f"{answers.prefix}loglikelihoods", f'{scorer.kind} (for a job with mode="loglikelihood")')
    return list(map(usable, column))
