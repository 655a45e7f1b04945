"""The arguments that say what to ask of which engine, and the checks that need nothing but them."""

import enum
import inspect
import os
import pkgutil
import sys
from collections.abc import Awaitable, Callable, Mapping
from typing import Annotated, Any, Self

import pyarrow as pa
from pydantic import (
    BaseModel,
    BeforeValidator,
    Field,
    InstanceOf,
    PrivateAttr,
    model_validator,
)

from airflow_llm_provider import storage
from airflow_llm_provider.dispatch.queue import Limits
from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob, nearest
from airflow_llm_provider.job.engine import parse_engine
from airflow_llm_provider.modes import MODES, Mode
from airflow_llm_provider.modes.ask_again import AskAgain
from airflow_llm_provider.modes.steps import Steps
from airflow_llm_provider.options import Options, check_keys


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
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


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


_Steps = Annotated[Callable[..., Awaitable[Any]], BeforeValidator(_steps)]
_JsonSchema = Annotated[dict[str, Any] | None, BeforeValidator(_json_schema)]
Names = Annotated[list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class InferenceOptions(Options):
    """What to ask of which engine, and how hard to try. ``docs/reference.md`` explains each argument."""

    noun = "job"

    engine: Annotated[InstanceOf[Engine], Mark.ANSWERS, BeforeValidator(parse_engine)]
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
    max_concurrency: Annotated[int | None, Mark.NEUTRAL, Mark.GENERATE] = Field(None, ge=1)
    max_attempts: Annotated[int, Mark.NEUTRAL, Mark.GENERATE] = Field(5, ge=1)
    max_restarts: Annotated[int, Mark.NEUTRAL, Mark.GENERATE] = Field(8, ge=0)
    stall_timeout: Annotated[float, Mark.NEUTRAL, Mark.GENERATE] = Field(600, gt=0)
    row_timeout: Annotated[float, Mark.NEUTRAL, Mark.GENERATE] = Field(1800, gt=0)

    _models: dict[str, type] = PrivateAttr(default_factory=dict)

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

    @classmethod
    def marked(cls, mark: Mark) -> set[str]:
        """Name the arguments that have this mark."""
        return {name for name, field in cls.model_fields.items() if mark in field.metadata}

    def make_mode(self, schema: pa.Schema | None = None, files: storage.Storage | None = None) -> Mode:
        """Make the job's mode, for a source with these columns, whose images are in ``files``."""
        if not self.steps:
            return MODES[self.mode](self, schema or pa.schema([]), files)
        # The function takes the place of the prompt, for the mode that its calls are made in.
        return Steps(self, self.model_copy(update={"prompt": self.steps, "steps": None}).make_mode(schema, files))

    def limits(self, mode: Mode) -> Limits:
        names = {"max_concurrency", "max_attempts", "max_restarts", "stall_timeout", "row_timeout"}
        return Limits(
            **self.model_dump(include=names),
            batch=mode.batch,
            backlog=mode.backlog,
            elastic=mode.works_between_calls,
            probes=mode.probes(),
        )

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        if self.mode not in MODES:
            raise InvalidJob(f"There is no mode {self.mode!r}. {nearest(self.mode, MODES)}")
        used = self.model_dump(exclude_defaults=True, exclude={"engine"}).keys()
        self.make_mode().request_sampling()
        for name in used:
            if (modes := [mode.name for mode in MODES.values() if name in mode.arguments]) and self.mode not in modes:
                raise InvalidJob(f"{name} would be ignored in {self.mode} mode. It is for: {', '.join(modes)}.")
        if not self.steps and (alone := sorted(used & {"output_schema", "max_calls"})):
            hint = " To give the model's answers a shape, use response_schema." if "output_schema" in alone else ""
            raise InvalidJob(f"{alone[-1]} would be ignored without a steps function.{hint}")
        if self.ask_again:
            self.ask_again.check(self.make_mode())
        if unable := sorted((used & self.marked(Mark.FEATURE)) - self.engine.features):
            raise InvalidJob(f"{self.engine.name} can't do {unable[0]}. Leave that out, or use VLLM.")
        return self
