"""With ``steps``, a row is answered by the user's own async function, which makes as many calls as it needs."""

from __future__ import annotations

import functools
from typing import Any

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Column, Mode, Prepared, Sampling, typed_column
from airflow_llm_provider.modes.expected import expected
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.steps.calls import Calls
from airflow_llm_provider.modes.steps.running import RunningRows
from airflow_llm_provider.types import Answer, Request

_DONE_BY_THE_FUNCTION = (
    "prompt",
    "response_schema",
    "sampling_column",
    "truncate_column",
    "image_columns",
    "ask_again",
)


class Steps(Mode):
    """:param of_calls: The mode that the function's calls are made in."""

    name = "steps"
    sorts_rows = False
    works_between_calls = True

    def __init__(self, job: ModeOptions, of_calls: Mode) -> None:
        if job.mode not in ("chat", "completion"):
            raise InvalidJob(f"A steps function's calls are made in chat or completion mode, and this is {job.mode}.")
        if given := [name for name in _DONE_BY_THE_FUNCTION if getattr(job, name)]:
            hint = " For the type of its result, use output_schema." if "response_schema" in given else ""
            raise InvalidJob(f"{given[0]} would be ignored, since the steps function makes each call itself.{hint}")
        self.job, self.schema, self.files, self.sampling = job, of_calls.schema, of_calls.files, of_calls.sampling
        self._of_calls = of_calls
        given_output = job.schema_as_given("output_schema")
        self._output = None if given_output is None else expected(given_output, job, stored=True)

    @functools.cached_property
    def _running(self) -> RunningRows:
        return RunningRows(self.job, Calls(self._of_calls, self._output))

    @property
    def answer_bytes(self) -> int:
        return self._of_calls.answer_bytes

    def check_columns(self) -> None:
        self._of_calls.check_columns()

    def own_columns(self) -> dict[str, Column]:
        columns = {"output": typed_column(self._output)} if self._output else {}
        return columns | {"calls": Column(pa.int32())}

    def request_sampling(self, of_row: Sampling | None = None) -> dict[str, Any]:
        return self._of_calls.request_sampling(of_row)

    def probes(self) -> tuple[Request, ...]:
        """Each call may bring its own sampling, so an engine need not take the job's."""
        return (*self._of_calls.probes(), Request.probe(self.job.mode, {"max_tokens": 16}))

    def rows(self, table: pa.Table) -> list[Row]:
        return self._of_calls.rows(table)

    def prepare(self, row: Row) -> list[Prepared] | list[Answer]:
        try:
            return [Prepared((), self._of_calls.prompts.for_function(row), direct=False)] * self.job.samples
        except RowFailed as failure:
            return [Answer(error=failure.error)] * self.job.samples

    async def answer(self, prepared: Prepared, engine: Asker) -> Answer:
        return await self._running.run(prepared.row or {}, engine)
