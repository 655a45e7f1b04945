"""Folders of documents and recordings. Dag files import this module, so the readers load only when a task runs."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, replace
from typing import TYPE_CHECKING, Any, Self

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources.spec import SourceSpec, location

if TYPE_CHECKING:
    from airflow_llm_provider.sources.base import Source, Surroundings


@dataclass
class _Folder(SourceSpec):
    url: Any
    _: KW_ONLY
    parse_timeout: float = 120

    def checked(self) -> Self:
        if not self.parse_timeout > 0:
            raise InvalidJob("parse_timeout must be a number of seconds above 0.")
        return replace(self, url=location(self.url))

    def urls(self) -> list[str]:
        return [self.url]


@dataclass
class Documents(_Folder):
    """A row for each page of a PDF, and for each text, Markdown, HTML, Word or image file: path, page and text.

    :param url: A folder, a glob or one file.
    :param images: Send a picture of each page with the prompt.
    :param parse_timeout: A file fails if its parser takes this many seconds for one page.
    """

    kind = "documents"

    images: bool = False

    def open(self, surroundings: Surroundings) -> Source:
        from airflow_llm_provider.sources.media.kinds import documents
        from airflow_llm_provider.sources.media.source import ParsedFiles

        return ParsedFiles(self.url, documents(self.images), self.parse_timeout, surroundings)


@dataclass
class Recordings(_Folder):
    """A row for each piece of each recording, cut at a quiet moment: path, start, end and audio.

    :param url: A folder, a glob or one file.
    :param seconds: No piece is longer than this.
    :param parse_timeout: A file fails if its decoder takes this many seconds to find the next piece.
    """

    kind = "recordings"

    seconds: float = 30

    def checked(self) -> Self:
        if not 1 <= self.seconds <= 600:
            raise InvalidJob(f"Recordings takes seconds from 1 to 600, and this is {self.seconds:g}.")
        return super().checked()

    def open(self, surroundings: Surroundings) -> Source:
        from airflow_llm_provider.sources.media.kinds import recordings
        from airflow_llm_provider.sources.media.source import ParsedFiles

        return ParsedFiles(self.url, recordings(self.seconds), self.parse_timeout, surroundings)
