"""An output row's requests go out as tickets, and their answers come back as one checked result."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.pipeline.dispatch.ticket import Cut, Ticket
from airflow_llm_provider.pipeline.prompts.render import Renderer, Row
from airflow_llm_provider.pipeline.prompts.structured import Structure
from airflow_llm_provider.types import Answer, Request

Receiver = Callable[[Answer], None]


def issue(renderer: Renderer, requests: tuple[Request, ...], row: Row, receive: Receiver) -> list[Ticket]:
    receivers = [receive]
    if renderer.structure:
        receivers = [partial(_checked, renderer.structure, receive)]
    elif renderer.choices_column:
        gather = _Choices(renderer.choices(row), receive)
        receivers = [partial(gather.receive, number) for number in range(len(requests))]
    return [
        Ticket(request, [receiver], _cut(renderer, request, row))
        for request, receiver in zip(requests, receivers, strict=True)
    ]


def _cut(renderer: Renderer, request: Request, row: Row) -> Cut | None:
    column = renderer.truncate_column
    if column is None or not isinstance(text := row[column], str):
        return None

    def keep(length: int) -> Request:
        # Leading blanks alone would make the row an empty one.
        shorter = renderer.ask({**row, column: text[: max(length, len(text) - len(text.lstrip()) + 1)]})
        if isinstance(shorter, Answer):
            raise RowFailed("too_long", f"The prompt is too long, and can't be made from a shorter {column}.")
        return Request(request.mode, shorter[0].prompt, request.sampling, request.continuation)

    return Cut(len(text), keep)


def _checked(structure: Structure, receive: Receiver, answer: Answer) -> None:
    receive(answer if answer.error else structure.check(answer))


class _Choices:
    """A row's log-likelihoods, one request for each choice."""

    def __init__(self, choices: list[str], receive: Receiver) -> None:
        self._choices, self._receive = choices, receive
        self._answers: dict[int, Answer] = {}

    def receive(self, number: int, answer: Answer) -> None:
        self._answers[number] = answer
        if len(self._answers) == len(self._choices):
            answers = [self._answers[number] for number in range(len(self._choices))]
            self._receive(next((answer for answer in answers if answer.error), None) or self._combined(answers))

    def _combined(self, answers: list[Answer]) -> Answer:
        scores = [score for answer in answers for score in answer.loglikelihoods or ()]
        return Answer(
            text=self._choices[scores.index(max(scores))],
            loglikelihoods=scores,
            prompt_tokens=answers[0].prompt_tokens,
            completion_tokens=sum(answer.completion_tokens or 0 for answer in answers),
            input_truncated=any(answer.input_truncated for answer in answers),
        )
