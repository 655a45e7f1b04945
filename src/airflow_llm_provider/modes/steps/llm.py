"""The ``llm`` that a steps function is given."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.expected import Schema
from airflow_llm_provider.modes.steps.split import split
from airflow_llm_provider.types import Answer, Message


class _Row(Protocol):
    async def call(self, prompt: object, sampling: Mapping[str, Any] | None, schema: Schema | None) -> Answer: ...
    async def once(self, call: functools.partial[Any]) -> Answer: ...
    async def count_tokens(self, text: str) -> int: ...
    async def within_limit(self, what: str) -> None: ...


class LLM:
    """Asks the job's engine on behalf of one row."""

    def __init__(self, row: _Row) -> None:
        self._row = row

    async def __call__(
        self,
        prompt: str | Sequence[Message | Answer],
        *,
        sampling: Mapping[str, Any] | None = None,
        response_schema: Schema | None = None,
    ) -> Answer:
        """Return the model's answer, or raise ``RowFailed`` if the call has failed for good.

        :param sampling: Options over the job's own.
        :param response_schema: A pydantic model or a JSON Schema. The answer's ``parsed`` is then the value.
        """
        answer = await self._row.call(prompt, sampling, response_schema)
        if answer.error:
            raise RowFailed(answer.error.kind, answer.error.message, answer)
        return answer

    async def once(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a plain or async function and save its result, so that it isn't called again when the row runs again.

        The arguments and the result must fit in JSON, and the result is returned as JSON's own types. An exception is
        retried as a request is, and then raises ``RowFailed`` with the kind ``unavailable``.
        """
        answer = await self._row.once(functools.partial(function, *args, **kwargs))
        if answer.error:
            raise RowFailed(answer.error.kind, answer.error.message)
        return json.loads(answer.text or "null")

    async def split(self, text: str, tokens: int, overlap: int = 0) -> list[str]:
        """Cut a text at natural breaks into pieces of at most ``tokens`` tokens, by the model's own count.

        :param overlap: Each piece begins with up to this many tokens from the end of the one before it.
        """
        await self._row.within_limit("splits")
        return await split(text, tokens, overlap, self._row.count_tokens)
