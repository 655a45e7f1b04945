"""Answers for prompts in memory, with a job's window, retries and restarts."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from functools import partial
from typing import Any

import pyarrow as pa

from airflow_llm_provider.job import Questions
from airflow_llm_provider.pipeline.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.pipeline.dispatch.issue import issue
from airflow_llm_provider.pipeline.dispatch.order import arrange
from airflow_llm_provider.pipeline.prompts.render import Renderer
from airflow_llm_provider.threads import first_of
from airflow_llm_provider.types import Answer, Pool


async def generate(pool: Pool, questions: Questions, prompts: Sequence[Any]) -> list[Answer]:
    renderer = Renderer(questions, pa.schema({"prompt": pa.string()}))
    answers: dict[int, Answer] = {}
    complete = asyncio.Event()

    def receive(number: int, answer: Answer) -> None:
        answers[number] = answer
        if len(answers) == len(prompts):
            complete.set()

    tickets = []
    for number, prompt in enumerate(prompts):
        if isinstance(ask := renderer.ask(row := {"prompt": prompt}), Answer):
            receive(number, ask)
        else:
            tickets += issue(renderer, ask, row, partial(receive, number))
    if tickets:
        dispatcher = Dispatcher(pool, questions)
        dispatcher.submit(arrange(tickets))
        await first_of(complete.wait(), dispatcher.run())
    return [answers[number] for number in range(len(prompts))]
