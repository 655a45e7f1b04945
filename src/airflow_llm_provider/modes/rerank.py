"""In ``rerank`` mode, the model scores how well the prompt answers the job's ``query``."""

from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.base import Column, Mode, Sampling
from airflow_llm_provider.modes.prompts.conversations import sendable
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.types import Request


class Rerank(Mode):
    name = "rerank"
    arguments = frozenset({"query"})

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not (self.job.query or "").strip():
            raise InvalidJob('rerank mode needs query: what each prompt is scored against, such as "${question}".')

    def own_columns(self) -> dict[str, Column]:
        return {"score": Column(pa.float64())}

    def requests(self, row: Row, prompt: object, sampling: Sampling) -> tuple[Request, ...]:
        if not isinstance(prompt, str):
            raise RowFailed("invalid_input", f"In rerank mode a prompt is one text, and this is {prompt!r:.100}.")
        template = self.prompts.query
        assert template
        if template.is_blank(row) or not (query := template.render(row)).strip():
            raise RowFailed("invalid_input", "The query is empty.")
        return (Request.rerank(sendable(query), prompt, sampling),)
