"""A part between being read and being written."""

from __future__ import annotations

from collections.abc import Iterable

from airflow_llm_provider.pipeline.reading import Rendered
from airflow_llm_provider.pipeline.results.journal import Page
from airflow_llm_provider.pipeline.results.plan import Plan, Seal
from airflow_llm_provider.pipeline.sizes import share_of_block
from airflow_llm_provider.types import Answer


class OpenPart:
    def __init__(self, plan: Plan, read: Rendered, earlier: Iterable[Page], answer_bytes: int) -> None:
        self.part, self.table = read.part, read.table
        self.seal = Seal(read.part.origin, read.key, plan.settings)
        self.weight = share_of_block(len(read.asks), read.size, answer_bytes)
        self.answers: list[Answer | None] = [ask if isinstance(ask, Answer) else None for ask in read.asks]
        #: Results that needed no request, and that no earlier run had saved.
        self.unasked = {row for row, answer in enumerate(self.answers) if answer}
        for page in earlier:
            if page.seal.key == read.key:
                self._reuse(page)
        self.missing = self.answers.count(None)

    def _reuse(self, page: Page) -> None:
        for row, answer in page.answers.items():
            self.unasked.discard(row)
            present = self.answers[row]
            if answer.error is None:
                self.answers[row] = present if present and not present.error else answer
            elif not present and not answer.error.passing and page.seal.settings == self.seal.settings:
                self.answers[row] = answer
