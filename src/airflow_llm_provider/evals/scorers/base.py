"""What every scorer has: a name, its own limits for the gate, and a way from a table to a number for each row."""

from __future__ import annotations

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ClassVar, TypeVar

from pydantic import Field

from airflow_llm_provider.errors import InvalidInput, InvalidJob
from airflow_llm_provider.evals.answers import Answers, as_text
from airflow_llm_provider.evals.extract import without_thinking
from airflow_llm_provider.options import Options

T = TypeVar("T")

_SPREADSHEET_ERROR = re.compile(r"#(?:N/A|NAME\?|(?:DIV/0|VALUE|REF|NUM|NULL)!)")


class Unusable(ValueError):
    """One row's cell can't be scored against. The message goes on from "row 7 of the file"."""


class Scorer(Options):
    kind: str
    name: str | None = Field(default=None, min_length=1)
    #: The column of right answers, where it isn't the eval's own.
    expected: str | None = None
    #: False shows the score without letting it fail the run.
    gate: bool = True
    tolerance: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    min_score: float | None = Field(default=None, allow_inf_nan=False)
    max_score: float | None = Field(default=None, allow_inf_nan=False)

    needs_expected: ClassVar[bool] = True
    needs_response: ClassVar[bool] = True
    #: Whether the score is e to the power of the rows' mean.
    exponential: ClassVar[bool] = False

    @property
    def label(self) -> str:
        return self.name or self.kind

    @property
    def sign(self) -> int:
        """1 where higher is better, and -1 where lower is."""
        return 1

    def score(self, answers: Answers) -> list[float | None]:
        """A number for each row. None only where the scale has no "wrong" to give a row with no answer."""
        raise NotImplementedError

    def weights(self, answers: Answers) -> list[float]:
        return [1.0] * len(answers)

    def definition(self) -> dict[str, Any]:
        """All that decides a row's score."""
        return self.model_dump(mode="json", exclude=set(Scorer.model_fields) - {"kind", "expected"})

    def can_reuse(self, definition: dict[str, Any]) -> bool:
        """Whether scores that a baseline made under that definition are kept, and not made again."""
        return False

    def columns(self) -> list[str]:
        """The columns that it reads as part of the question."""
        return [self.expected] if self.expected else []

    def expected_cells(self, answers: Answers) -> list[Any]:
        if name := self.expected or answers.columns.expected:
            return answers.column(name, "expected")
        if self.needs_expected:
            raise InvalidJob(f"The scorer {self.label!r} needs `expected`: the column that holds the right answers.")
        return [None] * len(answers)

    def each_row(self, answers: Answers, function: Callable[..., T], *columns: Iterable[Any]) -> list[T]:
        results = []
        for key, *cells in zip(answers.ids, *columns, strict=True):
            try:
                results.append(function(*cells))
            except Unusable as error:
                message = f"The scorer {self.label!r} can't score row {key!r} of {answers.origin}: {error}"
                raise InvalidInput(message) from error.__cause__
        return results


class TextScorer(Scorer):
    """Holds a response against each of the row's right answers, and keeps the best."""

    #: What parts several right answers in one cell.
    separator: str | None = Field(default=None, min_length=1)

    def score(self, answers: Answers) -> list[float | None]:
        def best(response: str, cell: Any) -> float | None:
            # Read first, so that a bad cell is found on the first night, whether or not its row was answered.
            references = [self.reference(each) for each in right_answers(cell, self.separator)]
            text = without_thinking(response)
            return max(float(self.match(text, each)) for each in references) if text.strip() else 0.0

        return self.each_row(answers, best, answers.responses, self.expected_cells(answers))

    def reference(self, expected: Any) -> Any:
        return as_text(expected)

    def match(self, text: str, reference: Any) -> float:
        raise NotImplementedError


def right_answers(cell: Any, separator: str | None = None) -> list[Any]:
    """One right answer or several: a list, a list of strings as CSV holds one, or text with a separator."""
    if isinstance(cell, str) and separator:
        cell = [each.strip() for each in cell.split(separator)]
    elif isinstance(cell, str) and isinstance(listed := literal(cell), list) and all(type(x) is str for x in listed):
        cell = listed
    found = [each for each in (cell if isinstance(cell, list) else [cell]) if as_text(each).strip()]
    if not found:
        raise Unusable("it has no expected answer. Fill it in, or take the row out.")
    if isinstance(found[0], str) and _SPREADSHEET_ERROR.fullmatch(found[0]):
        raise Unusable(f"its expected answer is a spreadsheet's error, {found[0]}. Mend the cell.")
    return found


def literal(text: str) -> Any:
    """The list or mapping that a cell spells, as JSON or as pandas saves one. Otherwise None."""
    if not text.lstrip().startswith(("[", "{")):
        return None
    for parse in (json.loads, ast.literal_eval):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError), warnings.catch_warnings(action="ignore"):
            return parse(text.strip())
    return None
