"""In ``completion`` mode, the model continues a text, or a list of token ids."""

import asyncio
import functools
from typing import Any, ClassVar

import pyarrow as pa
from msgspec.structs import replace

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.modes.ask_again import pursue
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.base import Column, Mode, Prepared, Sampling
from airflow_llm_provider.modes.expected import Expected
from airflow_llm_provider.modes.prompts.batch_file import is_batch_file
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.modes.prompts.token_ids import token_ids
from airflow_llm_provider.modes.reads import noting_reads
from airflow_llm_provider.modes.structured import Structure
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, Request, RowError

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
    def structure(self) -> Structure | None:
        return None if self.job.response_schema is None else Structure(self.job.response_schema)

    @property
    def answer_bytes(self) -> int:
        sampling = self.sampling
        for_a_token = 4 + (150 * (1 + sampling.get("top_logprobs", 0)) if sampling.get("logprobs") else 0)
        return int(sampling["max_tokens"] * for_a_token)

    def own_columns(self) -> dict[str, Column]:
        columns = {}
        if structure := self.structure:
            columns["parsed"] = Column(structure.arrow_type, build=lambda answers: list(map(structure.value, answers)))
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
        reply = prepared.reply or await self.ask(prepared.requests[0], prepared.row, engine, direct=prepared.direct)
        if not (again := self.job.ask_again):
            return self.check(reply)
        answer = await self.validate(reply)
        return await pursue(again, self, prepared, reply, answer, engine) if again.applies_to(answer) else answer

    def result_of(self, reply: Answer) -> Answer | None:
        answer, again = self._validate(reply), self.job.ask_again
        return None if again and again.applies_to(answer) else answer

    def check(self, reply: Answer) -> Answer:
        if not self.structure or (reply.error and (reply.error.kind != "invalid_output" or reply.text is None)):
            return reply
        # A stored reply may have the error that an earlier job's checks gave it.
        return self.structure.check(replace(reply, error=None) if reply.error else reply)

    async def validate(self, reply: Answer) -> Answer:
        """Check a reply, with a pydantic model's own validators too. Those may be slow, so they get a thread."""
        if not self._validators:
            return self.check(reply)
        try:
            return await asyncio.wait_for(off_loop(self._validate, reply), limit := self.job.row_timeout)
        except TimeoutError:
            return replace(
                reply, error=RowError("timeout", f"The schema's validators ran for row_timeout, {limit:g} s.")
            )

    def _validate(self, reply: Answer) -> Answer:
        if not self._validators:
            return self.check(reply)
        with noting_reads():
            return self._validators.check(self.check(reply))

    @functools.cached_property
    def _validators(self) -> Expected | None:
        schema = self.job.schema_as_given("response_schema")
        return Expected(schema) if self.job.ask_again and isinstance(schema, type) else None
