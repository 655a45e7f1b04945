"""In ``loglikelihood`` mode, the model scores each of a row's choices as a continuation of the prompt."""

import asyncio
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Column, Mode, Prepared, Sampling
from airflow_llm_provider.modes.prompts.conversations import sendable
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.prompts.token_ids import holds_token_ids, token_ids
from airflow_llm_provider.sources.columns import find_column
from airflow_llm_provider.types import Answer, Request, is_token_ids


class Loglikelihood(Mode):
    name = "loglikelihood"
    arguments = frozenset({"choices_column"})

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        if not self.job.choices_column:
            raise InvalidJob("loglikelihood mode needs choices_column: the column with each row's texts to score.")

    def own_columns(self) -> dict[str, Column]:
        columns = {"loglikelihoods": Column(pa.list_(pa.float64()))}
        choices = find_column(self.job.choices_column or "", self.schema)
        if choices and holds_token_ids(getattr(self.schema.field(choices).type, "value_type", None)):
            columns["greedy"] = Column(pa.list_(pa.bool_()))
        return columns

    def requests(self, row: Row, prompt: object, sampling: Sampling) -> tuple[Request, ...]:
        """Make one request for each choice, which follows a space unless it or the prompt has one there."""
        column = self.prompts.choices_column or ""
        if not isinstance(prompt, str):
            return self._token_requests(prompt, sendable(row[column]), sampling)
        (request,) = super().requests(row, prompt, sampling)
        choices = [row[column]] if isinstance(row[column], str) else row[column]
        if isinstance(choices, list):
            choices = [str(choice) if isinstance(choice, int | float) else choice for choice in choices]
        if not (isinstance(choices, list) and choices and all(isinstance(text, str) and text for text in choices)):
            raise RowFailed("invalid_input", f"{column} must be a list of texts, none of them empty.")
        choices, spaced = sendable(choices), str(prompt)[-1].isspace()
        return tuple(
            replace(request, continuation=choice if spaced or choice[0].isspace() else f" {choice}", label=choice)
            for choice in choices
        )

    def _token_requests(self, prompt: object, choices: object, sampling: Sampling) -> tuple[Request, ...]:
        engine, column = self.job.engine, self.prompts.choices_column
        context = token_ids(engine, prompt)
        if not (isinstance(choices, list) and choices and all(map(is_token_ids, choices))):
            raise RowFailed("invalid_input", f"The prompt is token ids, so {column} must be a list of lists of them.")
        return tuple(Request(self.name, context, sampling, choice) for choice in choices)

    async def answer(self, prepared: Prepared, engine: Asker) -> Answer:
        answers = await asyncio.gather(
            *(self.ask(request, prepared.row, engine, direct=True) for request in prepared.requests)
        )
        if failed := next((answer for answer in answers if answer.error), None):
            return failed.with_cost_of(*(answer for answer in answers if answer is not failed))
        scores = [score for answer in answers for score in answer.loglikelihoods or ()]
        billed = sum((answer.call_tokens or 0) + (answer.prompt_tokens or 0) for answer in answers)
        return Answer(
            text=prepared.requests[scores.index(max(scores))].label,
            loglikelihoods=scores,
            greedy=[each for answer in answers for each in answer.greedy or ()] or None,
            prompt_tokens=answers[0].prompt_tokens,
            call_tokens=billed - (answers[0].prompt_tokens or 0),  # Each choice is billed for the whole prompt.
            completion_tokens=sum(answer.completion_tokens or 0 for answer in answers),
            input_truncated=any(answer.input_truncated for answer in answers),
            model=answers[0].model,
        )
