"""A benchmark's definition says what its scores mean. Two nights are compared only if theirs are the same.

A function is known by the prompts that it makes. To tell an edited function from changed rows, tonight's function is
given the baseline's rows, and must make the prompts that the baseline's own function made of them.
"""

import asyncio
import hashlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa

from airflow_llm_provider.checkpoint.plan import short_hash
from airflow_llm_provider.job import Job
from airflow_llm_provider.modes.asker import Asker, Check
from airflow_llm_provider.modes.base import Prepared
from airflow_llm_provider.sources.columns import folded
from airflow_llm_provider.threads import Stop, run_until_stopped
from airflow_llm_provider.types import Answer, Request

#: The entry for the prompts of a function. Definitions from before release 0.2 lack it, and hash source text instead.
PROMPTS = "the function's prompts"
#: These arguments of a job say what is asked. Its sampling is part of the system that is tested, and the prompt's
#: variables often hold the date.
_DEFINING = {"mode", "samples", "response_schema", "output_schema", "choices_column", "image_columns"}
_ROWS_AT_ONCE = 256


def definition(job: Job, answers: pa.Table) -> dict[str, str]:
    """Return a hash for each setting, so that a message can name those that changed."""
    texts = {"prompt": None if job.function else job.prompt, "system": job.system, "query": job.query or None}
    settings = job.model_dump(include=_DEFINING, exclude_defaults=True) | texts
    hashes = {name: short_hash(value) for name, value in settings.items() if value is not None}
    return hashes | {PROMPTS: prompts_hash(job, answers) if job.function else ""}


def settings_with_code(job: Job) -> set[str]:
    """Name the entries that a definition from before release 0.2 made from the source text of this job's code."""
    return {"steps" if job.steps else "prompt", "validators"} if job.function else {"validators"}


def prompts_hash(job: Job, answers: pa.Table) -> str:
    """Hash what the job's function asks for the rows that these answers belong to."""
    carried = [name for name in answers.column_names if not name.startswith((job.column_prefix, "eval_", "score_"))]
    batches = answers.select(carried).to_batches(_ROWS_AT_ONCE)
    rows = (list(map(_CarriedRow, batch.to_pylist())) for batch in batches)
    if job.steps:
        return run_until_stopped(_hash_of_steps(job, rows), Stop())
    return _hash_of(_prompt(job.prompt, row) for batch in rows for row in batch)


class _CarriedRow(dict[str, Any]):
    """A column that the results don't carry has a placeholder, so that the words around it still show."""

    def __missing__(self, name: str) -> Any:
        return next((value for column, value in self.items() if folded(column) == folded(name)), f"${{{name}}}")


class _StandIn(Asker):
    """Notes a row's calls, and gives each the same answer. It calls nothing that is given to ``llm.once``."""

    def __init__(self) -> None:
        super().__init__(None)
        self.asked: list[str] = []

    async def follow_up(self, request: Request, check: Check | None = None) -> Answer:
        self.asked.append(short_hash(request.prompt))
        reply = Answer(text="1", finish_reason="stop")
        return await check(reply) if check else reply

    async def count_tokens(self, request: Request) -> Answer:
        return Answer(prompt_tokens=len(str(request.prompt).split()))

    async def once(self, request: Request, run: Callable[[], Awaitable[Answer]]) -> Answer:
        return Answer(text='"1"')


async def _hash_of_steps(job: Job, rows: Iterator[list[_CarriedRow]]) -> str:
    mode, hashes = job.model_copy(update={"system": None}).make_mode(), list[str]()

    async def asked(row: _CarriedRow) -> list[str]:
        await mode.answer(Prepared((), row, direct=False), model := _StandIn())
        return sorted(model.asked)

    for batch in rows:
        hashes += map(short_hash, await asyncio.gather(*map(asked, batch)))
    return _hash_of(hashes)


def _prompt(function: Any, row: _CarriedRow) -> object:
    try:
        return function(row)
    except Exception:
        return None


def _hash_of(values: Iterable[object]) -> str:
    total = hashlib.sha256()
    for value in values:
        total.update(short_hash(value).encode())
    return total.hexdigest()[:24]
