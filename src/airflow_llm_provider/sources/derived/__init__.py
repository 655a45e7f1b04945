"""Sources that reshape another's rows. Dag files import this module, so the readers load only when a task runs."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources.media import Documents
from airflow_llm_provider.sources.spec import SourceSpec, parse_source, urls_of

if TYPE_CHECKING:
    from airflow_llm_provider.sources.base import Source, Surroundings


@dataclass
class _Derived(SourceSpec):
    source: Any

    def checked(self) -> Self:
        return replace(self, source=parse_source(self.source))

    def urls(self) -> list[str]:
        return urls_of(self.source)


@dataclass
class Chunks(_Derived):
    """Each row of a source becomes several, with a piece of its text and that piece's number in ``chunk``.

    :param source: Whatever a job's ``source`` can be.
    :param tokens: No piece has more than this many of the engine's tokens, without those that it adds itself.
    :param overlap: Up to this many of those repeat the end of the piece before.
    :param column: The column to cut.
    """

    kind = "chunks"

    tokens: int
    overlap: int = 0
    column: str = "text"

    def checked(self) -> Self:
        if self.tokens < 16:
            raise InvalidJob(f"Chunks needs tokens of 16 or more, and this is {self.tokens}.")
        if not 0 <= self.overlap <= self.tokens // 2:
            raise InvalidJob(f"Chunks takes an overlap from 0 to half of tokens, and this is {self.overlap}.")
        return super().checked()

    def open(self, surroundings: Surroundings) -> Source:
        from airflow_llm_provider.sources.derived.chunks import ChunkedSource
        from airflow_llm_provider.sources.derived.mending import Mending
        from airflow_llm_provider.sources.opening import open_source

        columns = {*surroundings.columns, self.column} - {"chunk"}
        inner = open_source(self.source, replace(surroundings, columns=columns))
        return ChunkedSource(
            Mending(inner) if isinstance(self.source, list) else inner,
            self.column,
            (self.tokens, self.overlap),
            surroundings,
            has_pages=isinstance(self.source, Documents),
        )


@dataclass
class Joined(_Derived):
    """A row for each value of ``by`` in a job's results, with its pieces in order in ``text``.

    :param source: A job's destination or its task's output, or whatever else a job's ``source`` can be.
    :param by: The column whose value the pieces share.
    :param column: The column that holds the pieces.
    :param separator: What stands between two pieces.
    """

    kind = "joined"

    by: str
    column: str = "llm_response"
    separator: str = "\n\n"

    def checked(self) -> Self:
        if self.by.strip().casefold() == "text":
            raise InvalidJob("Joined puts the pieces into the column text, so by must be another.")
        return super().checked()

    def open(self, surroundings: Surroundings) -> Source:
        from airflow_llm_provider.sources.derived.joined import JoinedSource
        from airflow_llm_provider.sources.opening import open_source

        inner = open_source(self.source, replace(surroundings, columns={self.by, self.column}, first_rows=None))
        return JoinedSource(inner, self.by, self.column, self.separator)
