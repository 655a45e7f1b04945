"""Turns what a steps function passes to ``llm`` into requests. All of a job's rows share one ``Calls``."""

import functools
import json
from collections.abc import Mapping
from typing import Any

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Mode
from airflow_llm_provider.modes.expected import Expected, Schema, expected
from airflow_llm_provider.modes.prompts.conversations import sendable
from airflow_llm_provider.modes.prompts.images import addresses
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.reads import note_unstampable
from airflow_llm_provider.types import Answer, Request


class Calls:
    """:param output: What the function's result must be."""

    def __init__(self, mode: Mode, output: Expected | None) -> None:
        self._mode, self.output = mode, output
        # Checking a schema is slow, and most rows use the same few.
        self._expected = functools.lru_cache(64)(self._make_expected)

    def request(
        self, row: Row, sample: int, prompt: object, sampling: Mapping[str, Any] | None, schema: Schema | None
    ) -> tuple[Request, Expected | None]:
        """Return a call's request, which shares nothing with ``prompt``, and what its answer must be."""
        if isinstance(prompt, str) and not prompt.strip():
            raise RowFailed("invalid_input", "The prompt is empty.")
        merged, wanted = self._mode.sampling_with(sampling), None
        if sample and "seed" in merged:
            merged = {**merged, "seed": merged["seed"] + sample}
        if schema is not None:
            if "response_schema" not in (engine := self._mode.job.engine).features:
                raise InvalidJob(f"{engine.name} can't do response_schema. Leave that out, or use VLLM.")
            wanted = self._expected(schema if isinstance(schema, type) else _as_text(schema))
            described = {"name": "answer", "schema": wanted.json_schema}
            merged = {**merged, "response_format": {"type": "json_schema", "json_schema": described}}
        if isinstance(prompt, list | tuple):
            prompt = [turn.message if isinstance(turn, Answer) else turn for turn in prompt]
        (request,) = self._mode.requests(row, sendable(prompt), merged)
        return request, wanted

    async def send(self, request: Request, asker: Asker, wanted: Expected | None) -> Answer:
        if addresses(request.prompt):  # Only a replay can tell which files a function's calls name.
            note_unstampable()
        try:
            return await self._mode.follow_up(request, asker, wanted.validate if wanted else None)
        except RowFailed as failure:
            return Answer(error=failure.error)

    def _make_expected(self, schema: Any) -> Expected:
        return expected(schema if isinstance(schema, type) else json.loads(schema), self._mode.job)


def _as_text(schema: object) -> str:
    try:
        return json.dumps({**schema})  # type: ignore[dict-item]
    except (TypeError, ValueError) as error:
        raise InvalidJob(f"response_schema must be a pydantic model or a JSON Schema ({error}).") from None
