"""Checks the arguments of an inference against each other, and makes their mode."""

from typing import Annotated, Self

import pyarrow as pa
from pydantic import (
    BeforeValidator,
    InstanceOf,
    model_validator,
)

from airflow_llm_provider import storage
from airflow_llm_provider.dispatch.queue import Limits
from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob, nearest
from airflow_llm_provider.job.engine import parse_engine
from airflow_llm_provider.modes import MODES, Mode
from airflow_llm_provider.modes.ask_again import check_ask_again
from airflow_llm_provider.modes.options import Mark, ModeOptions, Names
from airflow_llm_provider.modes.steps import Steps
from airflow_llm_provider.runtimes.batch import BatchAPI

__all__ = ["InferenceOptions", "Mark", "Names"]


class InferenceOptions(ModeOptions):
    """What to ask of which engine, and how hard to try."""

    engine: Annotated[InstanceOf[Engine], Mark.ANSWERS, BeforeValidator(parse_engine)]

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
        if isinstance(self.engine.runtime, BatchAPI):
            self.engine.runtime.check_work(self.mode, has_steps=bool(self.steps))
        if self.ask_again:
            check_ask_again(self.ask_again, self.make_mode())
        if unable := sorted((used & self.marked(Mark.FEATURE)) - self.engine.features):
            raise InvalidJob(f"{self.engine.name} can't do {unable[0]}. Leave that out, or use VLLM.")
        return self
