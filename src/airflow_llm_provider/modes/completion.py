"""In ``completion`` mode, the model continues a text, or a list of token ids."""

import functools
from typing import Any, ClassVar

import pyarrow as pa

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.modes.ask_again import pursue
from airflow_llm_provider.modes.asker import Asker, Check
from airflow_llm_provider.modes.base import Column, Mode, Prepared, Sampling, typed_column
from airflow_llm_provider.modes.expected import Expected, expected
from airflow_llm_provider.modes.prompts.batch_file import is_batch_file
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.prompts.token_ids import token_ids
from airflow_llm_provider.types import Answer, Request

_TOKEN = {"token": pa.string(), "logprob": pa.float64()}
_LOGPROBS = pa.list_(pa.struct({**_TOKEN, "top": pa.list_(pa.struct(_TOKEN))}))


class Completion(Mode):
    name = "completion"
    arguments = frozenset({"samples", "response_schema", "ask_again"})
    sampling_options = Mode.sampling_options.union(
        {"temperature", "max_tokens", "top_p", "top_k", "min_p", "seed", "stop", "logit_bias", "response_format"},
        {"frequency_penalty", "presence_penalty", "repetition_penalty", "logprobs", "top_logprobs"},
    )
    default_sampling: ClassVar[Sampling] = {"temperature": 0, "max_tokens": 1024}

    @functools.cached_property
    def _expected(self) -> Expected | None:
        schema = self.job.schema_as_given("response_schema")
        return None if schema is None else expected(schema, self.job, stored=not self.for_caller)

    @functools.cached_property
    def check(self) -> Check | None:
        return self._expected.validate if self._expected else None

    @property
    def answer_bytes(self) -> int:
        sampling = self.sampling
        for_a_token = 4 + (150 * (1 + sampling.get("top_logprobs", 0)) if sampling.get("logprobs") else 0)
        return int(sampling["max_tokens"] * for_a_token)

    def own_columns(self) -> dict[str, Column]:
        columns = {"parsed": typed_column(self._expected)} if self._expected else {}
        if self.sampling.get("logprobs") or self.job.sampling_column or is_batch_file(self.job, self.schema):
            columns["logprobs"] = Column(_LOGPROBS)
        return columns

    def request_sampling(self, of_row: Sampling | None = None) -> dict[str, Any]:
        sampling = super().request_sampling(of_row)
        if self.job.response_schema is None:
            return sampling
        if "response_format" in sampling:
            raise InvalidJob("Give either response_schema or sampling's response_format, not both.")
        schema = {"name": "answer", "schema": self.job.response_schema}
        return sampling | {"response_format": {"type": "json_schema", "json_schema": schema}}

    def requests(self, row: Row, prompt: object, sampling: Sampling) -> tuple[Request, ...]:
        if isinstance(prompt, str):
            return super().requests(row, prompt, sampling)
        return (Request(self.name, token_ids(self.job.engine, prompt), sampling),)

    async def answer(self, prepared: Prepared, engine: Asker) -> Answer:
        if prepared.reply:
            answer = await self.check(prepared.reply) if self.check else prepared.reply
        else:
            answer = await self.ask(prepared.requests[0], prepared.row, engine, direct=prepared.direct)
        again = self.job.ask_again
        return await pursue(again, self, prepared, answer, engine) if again and again.applies_to(answer) else answer

    def result_of(self, reply: Answer) -> Answer | None:
        answer, again = self._expected.check(reply) if self._expected else reply, self.job.ask_again
        return None if again and again.applies_to(answer) else answer
