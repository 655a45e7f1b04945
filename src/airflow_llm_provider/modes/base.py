"""The base class of every mode. A row passes through ``prepare`` while the model loads, and then through ``answer``."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, ClassVar

import msgspec
import pyarrow as pa
from msgspec.structs import replace

from airflow_llm_provider.errors import InvalidJob, RowFailed
from airflow_llm_provider.modes.asker import Asker, Check
from airflow_llm_provider.modes.expected import Expected
from airflow_llm_provider.modes.files import NamedFiles
from airflow_llm_provider.modes.json_schema import within_64_bits
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.prompts.batch_file import is_batch_file
from airflow_llm_provider.modes.prompts.conversations import sendable
from airflow_llm_provider.modes.prompts.images import addresses
from airflow_llm_provider.modes.prompts.reader import PromptReader, Row
from airflow_llm_provider.modes.sampling import OTHER_NAMES, merge_sampling
from airflow_llm_provider.modes.truncation import shorten
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Answer, Request, RowError

Sampling = Mapping[str, Any]
SKIPPED = Answer(finish_reason="skipped")
# Rows with the same sampling of their own share one checked copy of it, unless it is longer than this.
_SHARED_SAMPLING_BYTES = 4096


class Prepared(msgspec.Struct, frozen=True, gc=False):
    """One output row that is ready to be sent."""

    requests: tuple[Request, ...]
    #: The input row, if it may be needed again.
    row: Row | None = None
    #: A stored reply to its first request, where that isn't yet the row's result.
    reply: Answer | None = None
    #: Whether its requests are sent just as they are, so that their answers can be looked up early. Those of a steps
    #: function aren't known yet, and one that names a file is sent with the file's content.
    direct: bool = True


@dataclass(frozen=True)
class Column:
    """A result column, whose values come from the field of ``Answer`` with the same name unless it says otherwise."""

    type: pa.DataType
    field: str | None = None
    #: Makes the column's values from the answers, where they aren't just a field.
    build: Callable[[list[Answer]], Any] | None = None

    def array(self, name: str, answers: list[Answer]) -> pa.Array:
        if self.build:
            values = self.build(answers)
            return values if isinstance(values, pa.Array) else pa.array(values, self.type)
        return pa.array(msgspec.to_builtins(list(map(attrgetter(self.field or name), answers))), self.type)


def typed_column(wanted: Expected) -> Column:
    return Column(wanted.column.arrow_type, wanted.field, lambda answers: list(map(wanted.value, answers)))


class Mode:
    """Making a mode checks the job's options. Using ``prompts`` checks them against the source's columns too."""

    name: ClassVar[str]
    #: Those of a job's arguments that it takes, and other modes don't.
    arguments: ClassVar[frozenset[str]] = frozenset()
    #: The sampling options that mean something in it, and their defaults.
    sampling_options: ClassVar[frozenset[str]] = frozenset({"adapter", "extra_body"})
    default_sampling: ClassVar[Sampling] = {}
    #: How many rows share one call to the engine.
    batch: ClassVar[int] = 1
    #: Whether the order in which rows are sent matters.
    sorts_rows: ClassVar[bool] = True
    #: Whether a row that has begun may spend time away from the engine.
    works_between_calls: ClassVar[bool] = False
    #: The id of the row that the user's prompt function is working on.
    rendering: str | None = None
    #: Set this before the first row if the answers go to the user's own code, and not into a destination. ``parsed``
    #: is then the JSON's value, or the pydantic model's instance.
    for_caller = False

    def __init__(self, job: ModeOptions, schema: pa.Schema, files: Storage | None) -> None:
        self.job, self.schema, self.files = job, schema, files
        self.sampling = self._merge(self.default_sampling, job.sampling)
        self._shared_sampling = functools.lru_cache(4096)(self._sampling_for)

    @classmethod
    def takes_sampling(cls, name: str) -> bool:
        return OTHER_NAMES.get(name, name) in cls.sampling_options

    @functools.cached_property
    def prompts(self) -> PromptReader:
        return PromptReader(self.job, self.schema)

    def check_columns(self) -> None:
        """Refuse a job that names columns which the source lacks."""
        _ = self.prompts

    @functools.cached_property
    def check(self) -> Check | None:
        """Gives a reply an error if it isn't what the job asks for."""
        return None

    @property
    def answer_bytes(self) -> int:
        """About the most that one answer takes in memory."""
        return 4

    def columns(self) -> dict[str, Column]:
        """Return the result columns, without their prefix. They follow from the job, and never from the answers."""
        return {
            "response": Column(pa.string(), field="text"),
            "finish_reason": Column(pa.string()),
            "prompt_tokens": Column(pa.int64()),
            "completion_tokens": Column(pa.int64()),
            "error": Column(pa.struct({"kind": pa.string(), "message": pa.string()})),
            **self.own_columns(),
            **({"input_truncated": Column(pa.bool_())} if self.job.truncate_column else {}),
        }

    def own_columns(self) -> dict[str, Column]:
        return {}

    def request_sampling(self, of_row: Sampling | None = None) -> dict[str, Any]:
        """Return the sampling that goes with a request: a row's own, over the job's, over the defaults."""
        return self._merge(self.sampling, of_row) if of_row else self.sampling

    def sampling_with(self, own: Sampling | None) -> dict[str, Any]:
        """Do as ``request_sampling`` does, but check the same options only once."""
        try:
            encoded = b"null" if own is None or own == {} else msgspec.json.encode(own)
        except (TypeError, ValueError, RecursionError):
            encoded = msgspec.json.encode(sendable(own))
        return (self._shared_sampling if len(encoded) < _SHARED_SAMPLING_BYTES else self._sampling_for)(encoded)

    def probes(self) -> tuple[Request, ...]:
        """Return requests with the job's options. Where rows bring their own, an engine need not take the job's."""
        sampling = self.request_sampling()
        probes = [Request.probe(self.name, sampling)]
        if sampling.get("response_format", {}).get("type") == "json_object":  # OpenAI wants the word in the prompt.
            probes.append(Request.probe(self.name, sampling, "Say hello in JSON."))
        if self.job.sampling_column or is_batch_file(self.job, self.schema):
            probes.append(Request.probe(self.name, {"max_tokens": 16} if "max_tokens" in sampling else {}))
        return tuple(probes)

    def rows(self, table: pa.Table) -> list[Row]:
        """Return the table's rows, with the columns that ``prepare`` reads."""
        return self.prompts.rows(table)

    def prepare(self, row: Row) -> list[Prepared] | list[Answer]:
        """Return the requests for each of a row's samples, or their results if there is nothing to ask."""
        samples = self.job.samples
        try:
            prompt, own = self.prompts.read(row, self.rendering)
            if prompt is None:
                return [SKIPPED] * samples
            requests = self.requests(row, prompt, self.sampling_with(own))
        except RowFailed as failure:
            return [Answer(error=failure.error)] * samples
        except InvalidJob as error:
            return [Answer(error=RowError("invalid_input", str(error)))] * samples
        kept = row if self.job.truncate_column else None
        direct = (type(prompt) is str and not self.job.image_columns) or not addresses(requests[0].prompt)
        return [Prepared(_for_sample(requests, number), kept, None, direct) for number in range(samples)]

    def requests(self, row: Row, prompt: object, sampling: Sampling) -> tuple[Request, ...]:
        """Make the requests that a row begins with."""
        if not isinstance(prompt, str):
            raise RowFailed("invalid_input", f"In {self.name} mode a prompt is one text, and this is {prompt!r:.100}.")
        return (Request(self.name, prompt, sampling),)

    async def answer(self, prepared: Prepared, engine: Asker) -> Answer:
        """Ask the engine, as often as the row needs, and return the row's result."""
        return await self.ask(prepared.requests[0], prepared.row, engine, direct=prepared.direct)

    def result_of(self, reply: Answer) -> Answer | None:
        """Return the result that a stored reply to a row's first requests gives, or None if the row must ask more."""
        return reply

    async def ask(self, request: Request, row: Row | None, engine: Asker, *, direct: bool) -> Answer:
        """Send one request. If it is too long, and the job has a ``truncate_column``, send a shorter one.

        :param direct: Whether it is one of the requests that the row was prepared with, and names no file.
        """
        try:
            if not direct:
                reply = await self.follow_up(request, engine, self.check)
            elif self.check:
                reply = await self.check(await engine.ask(request))
            else:
                reply = await engine.ask(request)
            if not (row and reply.error and reply.error.kind == "too_long"):
                return reply
            if direct:
                engine.keep(request, reply, paid=True)
            for_row = functools.partial(self._for_row, request)
            shorter = await shorten(row, self.prompts.truncate_column or "", for_row, engine)
            return replace(await engine.follow_up(shorter, self.check), input_truncated=True) if shorter else reply
        except RowFailed as failure:
            return Answer(error=failure.error)

    async def follow_up(self, request: Request, engine: Asker, check: Check | None) -> Answer:
        """Send a request with the content of the files that it names, or raise ``RowFailed`` if one can't be had."""
        if not addresses(request.prompt):
            return await engine.follow_up(request, check)
        async with self._files.holding(request) as whole:
            return await engine.follow_up(whole, check)

    def file_stamps(self, rows: list[Prepared | Answer]) -> list[str]:
        """Return a stamp of each file that the rows' requests name, in order. This blocks."""
        indirect = [row for row in rows if isinstance(row, Prepared) and not row.direct]
        named = [address for row in indirect for request in row.requests for address in addresses(request.prompt)]
        return self._files.stamps(named) if named else []

    def reads(self) -> dict[str, str] | None:
        """Return a hash of each file that the user's code has opened so far, outside ``llm.once``.

        It is None once the code has touched what has no stamp, such as a socket, a process or a database.
        """
        return self.job.reads()

    @functools.cached_property
    def _files(self) -> NamedFiles:
        return NamedFiles(self.job, self.files or Storage())

    async def _for_row(self, request: Request, row: Row) -> Request:
        """Return the request with the prompt of a row whose ``truncate_column`` has been shortened."""
        if isinstance(prepared := self.prepare(row)[0], Answer):
            column = self.prompts.truncate_column
            raise RowFailed("too_long", f"The prompt is too long, and can't be made from a shorter {column}.")
        return await self._files.put_into(replace(request, prompt=prepared.requests[0].prompt))

    def _sampling_for(self, own: bytes) -> dict[str, Any]:
        try:
            return self.request_sampling(msgspec.json.decode(own, type=dict | None))
        except (msgspec.DecodeError, RecursionError) as error:
            raise InvalidJob(f"Sampling must be a mapping of options to JSON values ({error}).") from None

    def _merge(self, base: Sampling, given: Sampling) -> dict[str, Any]:
        merged: dict[str, Any] = within_64_bits(merge_sampling(base, given))
        if ignored := sorted(merged.keys() - self.sampling_options):
            raise InvalidJob(f"Sampling's {', '.join(ignored)} would be ignored in {self.name} mode. Leave that out.")
        self.job.engine.check_sampling(self.name, merged)
        return merged


def _for_sample(requests: tuple[Request, ...], number: int) -> tuple[Request, ...]:
    """Add the sample's number to the seed, since with one seed all of a row's samples would be the same."""
    if not number or "seed" not in (sampling := requests[0].sampling):
        return requests
    return tuple(replace(request, sampling={**sampling, "seed": sampling["seed"] + number}) for request in requests)
