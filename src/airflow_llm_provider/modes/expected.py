"""What an answer or a function's result must be. A pydantic model alone decides what is valid, and what that holds."""

import asyncio
from collections.abc import Mapping
from typing import Any

import msgspec
import pyarrow as pa
import pydantic
from msgspec.structs import replace

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.modes.json_schema import as_json_schema
from airflow_llm_provider.modes.options import ModeOptions
from airflow_llm_provider.modes.reads import noting_reads
from airflow_llm_provider.modes.structured import ColumnType, Structure, json_text, unreadable
from airflow_llm_provider.modes.watchdog import CodeWatch
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, RowError

Schema = type[pydantic.BaseModel] | Mapping[str, Any]

_ANY = pydantic.TypeAdapter[Any](Any)
# Under these keys, a model's core schema holds a Python function that validation or writing calls.
_FUNCTIONS = {"function", "default_factory", "post_init", "custom_init", "computed_fields", "missing"}


def expected(schema: Schema, job: ModeOptions, *, stored: bool = False) -> "Expected":
    """:param stored: Whether the value goes into a typed column. ``parsed`` is otherwise for the user's own code."""
    if isinstance(schema, type):
        return _ExpectedModel(schema, job, stored=stored)
    return _ExpectedJson(schema, stored=stored)


class Expected:
    #: What the engine is told.
    json_schema: dict[str, Any]
    column: ColumnType
    #: The field of a row's result that holds the column's value, if that doesn't follow from its text.
    field: str | None = None

    def check(self, reply: Answer) -> Answer:
        """Return the reply with its ``parsed`` value, or with an error beside its text. This may block."""
        if reply.error and (reply.error.kind != "invalid_output" or reply.text is None):
            return reply
        reply = as_replied(reply)
        return reply if reply.tool_calls else self._parse(reply)  # The schema is for the answer that follows the tool.

    async def validate(self, reply: Answer) -> Answer:
        """Do as ``check`` does, without holding the event loop up."""
        return self.check(reply)

    def write(self, value: object) -> Answer:
        """Return a function's result as JSON text, with an error if it doesn't fit."""
        if not (written := self._write(value)).error:
            return written
        problem = f"The function's result doesn't fit output_schema. {written.error.message}"
        return replace(written, error=RowError("invalid_output", problem))

    def value(self, answer: Answer) -> Any:
        """Return what the typed column holds for a row's result."""
        raise NotImplementedError

    def _parse(self, reply: Answer) -> Answer:
        raise NotImplementedError

    def _write(self, value: object) -> Answer:
        raise NotImplementedError


def as_replied(answer: Answer) -> Answer:
    """Take away what a check has added. A stored reply may have that from an earlier job's checks."""
    if answer.error and answer.error.kind == "invalid_output" and answer.text is not None:
        return replace(answer, error=None)
    return answer if answer.parsed is None else replace(answer, parsed=None)


class _ExpectedJson(Expected):
    def __init__(self, schema: Mapping[str, Any], *, stored: bool) -> None:
        self.json_schema, self._stored = as_json_schema(schema), stored
        self._structure = Structure(self.json_schema)
        self.column = self._structure.column

    def value(self, answer: Answer) -> Any:
        return None if answer.tool_calls else self._structure.value(answer)

    def _parse(self, reply: Answer) -> Answer:
        if (answer := self._structure.check(reply)).error or self._stored:
            return answer
        return replace(answer, parsed=msgspec.json.decode(json_text(answer.text or "")))

    def _write(self, value: object) -> Answer:
        try:
            text = _ANY.dump_json(value, by_alias=True).decode()
        except ValueError as error:
            return _invalid(Answer(), _problems(error))
        return self._parse(Answer(text=text))


class _ExpectedModel(Expected):
    """Its validators run once for an answer, so a row's result carries the column's value in ``parsed``."""

    field = "parsed"

    def __init__(self, model: type[Any], job: ModeOptions, *, stored: bool) -> None:
        self.json_schema, self._model, self._job, self._stored = as_json_schema(model), model, job, stored
        self._runs_code = _has_function(model.__pydantic_core_schema__)
        if stored:
            try:
                self.column = ColumnType(model.model_json_schema(mode="serialization"))
            except pydantic.PydanticUserError as error:
                raise InvalidJob(f"What {model.__name__} holds can't be stored: {error.message}") from None

    def check(self, reply: Answer) -> Answer:
        if not self._runs_code:
            return super().check(reply)
        with self._watch():
            return super().check(reply)

    async def validate(self, reply: Answer) -> Answer:
        if not self._runs_code or (reply.error and reply.text is None):
            return super().check(reply)
        watch, check, limit = self._watch(), super().check, self._job.row_timeout
        try:
            return await asyncio.wait_for(off_loop(watch.call, check, reply), limit)
        except TimeoutError:
            problem = f"The schema's validators ran for row_timeout, {limit:g} s."
            return replace(reply, error=RowError("timeout", problem))
        finally:
            watch.end()

    def value(self, answer: Answer) -> Any:
        if answer.error or answer.text is None or answer.parsed is not None:
            return answer.parsed
        return self.check(answer).parsed  # The journals of format 2 and before hold only the text.

    def _watch(self) -> CodeWatch:
        return CodeWatch(f"A validator of {self._model.__name__}", self._job.stall_timeout)

    def _parse(self, reply: Answer) -> Answer:
        text = json_text(reply.text or "")
        try:
            with noting_reads(self._runs_code):
                instance = self._model.model_validate_json(text)
                held = self._held(instance) if self._stored else instance
        except BaseException as error:  # A validator may raise anything, even SystemExit.
            if isinstance(error, pydantic.ValidationError) and (first := error.errors()[0])["type"] == "json_invalid":
                return _invalid(reply, unreadable(reply, first["msg"]))
            return _invalid(reply, f"The answer is not valid: {_problems(error)}")
        return self._with_column(reply, held) if self._stored else replace(reply, parsed=held)

    def _write(self, value: object) -> Answer:
        try:
            instance = self._model.model_validate(value)
            answer, held = Answer(text=_ANY.dump_json(instance, by_alias=True).decode()), self._held(instance)
        except Exception as error:
            return _invalid(Answer(), _problems(error))
        return self._with_column(answer, held)

    def _held(self, instance: object) -> Any:
        return self._model.__pydantic_serializer__.to_python(instance, mode="json", by_alias=True, warnings="error")

    def _with_column(self, answer: Answer, held: Any) -> Answer:
        try:
            return replace(answer, parsed=self.column.fitted(held, whole=True))
        except (pa.ArrowException, OverflowError, RecursionError, ValueError) as error:
            return _invalid(answer, f"What {self._model.__name__} holds doesn't fit its column: {error}")


def _has_function(schema: object) -> bool:
    if isinstance(schema, dict):
        return any((name in _FUNCTIONS and inner) or _has_function(inner) for name, inner in schema.items())
    return isinstance(schema, list | tuple) and any(map(_has_function, schema))


def _invalid(answer: Answer, problem: str) -> Answer:
    return replace(answer, error=RowError("invalid_output", problem.encode(errors="replace").decode()))


def _problems(error: BaseException) -> str:
    if not isinstance(error, pydantic.ValidationError):
        return f"{type(error).__name__}: {error}"[:1000]
    found = error.errors(include_url=False)[:10]
    return "; ".join(f"{'.'.join(map(str, one['loc'])) or 'the whole'}: {one['msg']}" for one in found)[:1000]
