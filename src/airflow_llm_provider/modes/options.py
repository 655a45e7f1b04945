"""The arguments that say what to ask of which engine. A mode reads them, and a job adds its source and destination."""

import enum
import inspect
import os
import pkgutil
import re
import sys
import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, InstanceOf, PrivateAttr

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.modes.json_schema import as_json_schema
from airflow_llm_provider.modes.reads import reads_since
from airflow_llm_provider.options import Options, check_keys
from airflow_llm_provider.types import Answer


class Mark(enum.Enum):
    """What an argument's declaration says about it. Every argument has exactly one of the first three."""

    #: It changes answers, so its value is part of the fingerprint that a destination is held to.
    ANSWERS = enum.auto()
    #: It changes the rows or their prompts, which a rerun compares themselves.
    ROWS = enum.auto()
    #: It changes no answer.
    NEUTRAL = enum.auto()
    #: Only an engine that lists it among its ``features`` can do it.
    FEATURE = enum.auto()
    #: In an entry of ``jobs``, it is merged key by key with the task's own.
    MERGED = enum.auto()
    #: The hook's ``generate`` takes it.
    GENERATE = enum.auto()


def _json_schema(value: object) -> object:
    return as_json_schema(value) if isinstance(value, type | Mapping) else value


def _steps(value: object) -> object:
    """Find the function that a job file names as ``module:function``. The current folder is searched too."""
    if isinstance(value, str):
        if os.getcwd() not in sys.path:
            sys.path.append(os.getcwd())
        try:
            value = pkgutil.resolve_name(value)
        except Exception as error:  # Importing a module may raise anything.
            raise InvalidJob(f'steps is {value!r}, which can\'t be imported as "module:function": {error!r}.') from None
    if not (inspect.iscoroutinefunction(value) or inspect.iscoroutinefunction(getattr(type(value), "__call__", None))):  # noqa: B004
        raise InvalidJob("steps must be an async function. Write `async def steps(row, llm):`, and `await llm(...)`.")
    try:
        inspect.signature(value).bind({}, None)  # type: ignore[arg-type]
    except TypeError as error:
        raise InvalidJob(f"The steps function must take two arguments, row and llm ({error}).") from None
    return value


def _prefix(value: object) -> object:
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str) and not re.match(r"/|file:/|[a-z][a-z0-9]*://", value):
        raise InvalidJob(f"allowed_addresses holds {value!r}. Give a URL with its scheme, or an absolute path.")
    return value


_Steps = Annotated[Callable[..., Awaitable[Any]], BeforeValidator(_steps)]
_JsonSchema = Annotated[dict[str, Any] | None, BeforeValidator(_json_schema)]
_ONE_OR_MANY = BeforeValidator(lambda value: [value] if isinstance(value, str | os.PathLike) else value)
Names = Annotated[list[str], _ONE_OR_MANY]
_Prefixes = Annotated[list[Annotated[str, BeforeValidator(_prefix)]], _ONE_OR_MANY]


# Finish reasons, and those kinds of error that another request could mend.
_Reason = Literal[
    "length", "content_filter", "tool_calls", "stop", "invalid_output", "rejected", "too_long", "timeout", "unavailable"
]


class AskAgain(Options):
    noun = "ask_again"

    when: Annotated[list[_Reason], _ONE_OR_MANY] = Field(["length", "invalid_output"], min_length=1)
    #: Options over the row's own.
    sampling: dict[str, Any] = Field(default_factory=dict)
    times: int = Field(1, ge=1, le=20)

    def applies_to(self, answer: Answer) -> bool:
        return answer.finish_reason in self.when or bool(answer.error and answer.error.kind in self.when)


class ModeOptions(Options):
    """``docs/reference.md`` explains each argument."""

    noun = "job"

    engine: Annotated[InstanceOf[Engine], Mark.ANSWERS]
    prompt: Annotated[str | Callable[[dict[str, Any]], Any] | None, Mark.ROWS] = None
    system: Annotated[str | None, Mark.ROWS, Mark.GENERATE] = None
    query: Annotated[str | None, Mark.ROWS, Mark.GENERATE] = None
    prompt_vars: Annotated[dict[str, Any], Mark.ROWS, Mark.MERGED] = Field(default_factory=dict)
    mode: Annotated[str, Mark.ANSWERS, Mark.GENERATE] = "chat"
    sampling: Annotated[dict[str, Any], Mark.ANSWERS, Mark.MERGED, Mark.GENERATE] = Field(default_factory=dict)
    samples: Annotated[int, Mark.ANSWERS] = Field(1, ge=1, le=1024)
    sampling_column: Annotated[str | None, Mark.ANSWERS] = None
    response_schema: Annotated[_JsonSchema, Mark.ANSWERS, Mark.FEATURE, Mark.GENERATE] = None
    choices_column: Annotated[str | None, Mark.ANSWERS] = None
    truncate_column: Annotated[str | None, Mark.ANSWERS, Mark.FEATURE] = None
    image_columns: Annotated[Names, Mark.ANSWERS, Mark.FEATURE] = Field(default_factory=list)
    steps: Annotated[_Steps | None, Mark.ROWS] = None
    output_schema: Annotated[_JsonSchema, Mark.ANSWERS] = None
    max_calls: Annotated[int, Mark.ANSWERS] = Field(100, ge=1)
    ask_again: Annotated[Annotated[AskAgain, BeforeValidator(AskAgain.parse)] | None, Mark.ANSWERS] = None
    allowed_addresses: Annotated[_Prefixes, Mark.NEUTRAL, Mark.GENERATE] = Field(default_factory=list)
    max_concurrency: Annotated[int | None, Mark.NEUTRAL, Mark.GENERATE] = Field(None, ge=1)
    max_attempts: Annotated[int, Mark.NEUTRAL, Mark.GENERATE] = Field(5, ge=1)
    max_restarts: Annotated[int, Mark.NEUTRAL, Mark.GENERATE] = Field(8, ge=0)
    stall_timeout: Annotated[float, Mark.NEUTRAL, Mark.GENERATE] = Field(600, gt=0)
    row_timeout: Annotated[float, Mark.NEUTRAL, Mark.GENERATE] = Field(1800, gt=0)

    _models: dict[str, type] = PrivateAttr(default_factory=dict)
    _made_at: float = PrivateAttr(default_factory=lambda: time.monotonic())

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check the arguments. None stands for an argument's default."""
        check_keys(values, cls.model_fields, "job")
        options = super().parse({name: value for name, value in values.items() if value is not None})
        options._models = {name: value for name, value in values.items() if isinstance(value, type)}
        return options

    @property
    def function(self) -> Callable[..., Any] | None:
        """The user's function that is given each row, if there is one."""
        return self.steps or (self.prompt if callable(self.prompt) else None)

    def schema_as_given(self, argument: str) -> Any:
        """Return the pydantic model that was given for an argument, or else its JSON Schema."""
        return self._models.get(argument) or getattr(self, argument)

    @property
    def user_code(self) -> list[object]:
        """The steps function and the pydantic models, which decide results in ways that no first request shows."""
        return [code for code in (self.steps, *self._models.values()) if code is not None]

    @property
    def source_urls(self) -> list[str]:
        """The URLs that the rows come from, where that is known."""
        return []

    def reads(self) -> dict[str, str] | None:
        return reads_since(self._made_at) if self.user_code else {}
