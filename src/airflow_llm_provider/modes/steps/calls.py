"""Turns what a steps function passes to ``llm`` into requests. All of a job's rows share one ``Calls``."""

import functools
from collections.abc import Mapping
from typing import Any

import msgspec

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Mode
from airflow_llm_provider.modes.expected import Expected, Schema
from airflow_llm_provider.modes.prompts.conversations import sendable
from airflow_llm_provider.modes.prompts.images import addresses
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.reads import note_unstampable
from airflow_llm_provider.types import Answer, Request


class Calls:
    def __init__(self, mode: Mode) -> None:
        self._mode = mode
        # Checking a schema is slow, and most rows use the same few.
        self._expected = functools.lru_cache(64)(_expected)

    def request(
        self, row: Row, sample: int, prompt: object, sampling: Mapping[str, Any] | None, schema: Schema | None
    ) -> tuple[Request, Expected | None]:
        """Return a call's request, which shares nothing with ``prompt``, and what its answer must be."""
        if isinstance(prompt, str) and not prompt.strip():
            raise RowFailed("invalid_input", "The prompt is empty.")
        merged, expected = self._mode.sampling_with(sampling), None
        if sample and "seed" in merged:
            merged = {**merged, "seed": merged["seed"] + sample}
        if schema is not None:
            if "response_schema" not in (engine := self._mode.job.engine).features:
                raise InvalidJob(f"{engine.name} can't do response_schema. Leave that out, or use VLLM.")
            expected = self._expected(schema if isinstance(schema, type) else msgspec.json.encode(schema))
            described = {"name": "answer", "schema": expected.json_schema}
            merged = {**merged, "response_format": {"type": "json_schema", "json_schema": described}}
        (request,) = self._mode.requests(row, sendable(prompt), merged)
        return request, expected

    async def send(self, request: Request, asker: Asker, expected: Expected | None) -> Answer:
        if addresses(request.prompt):  # Only a replay can tell which files a function's calls name.
            note_unstampable()
        try:
            return await self._mode.follow_up(request, asker, expected.structure.check if expected else None)
        except RowFailed as failure:
            return Answer(error=failure.error)


def _expected(schema: Any) -> Expected:
    return Expected(schema if isinstance(schema, type) else msgspec.json.decode(schema))
