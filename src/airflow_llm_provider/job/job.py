"""A job's arguments, and the checks that need nothing but them."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import BaseModel, BeforeValidator, Field, InstanceOf, model_validator

from airflow_llm_provider import storage
from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job import sampling
from airflow_llm_provider.job.engine import describe, engine_conn_ids, parse_engine
from airflow_llm_provider.options import Options, check_keys
from airflow_llm_provider.types import Mode

PREVIEW_FOLDER = "_preview"
_MERGED = ("sampling", "prompt_vars")
_FEATURES = {"response_schema", "truncate_column", "image_columns"}
_ONLY_IN_MODES = {
    "system": ["chat"],
    "image_columns": ["chat"],
    "samples": ["chat", "completion"],
    "response_schema": ["chat", "completion"],
    "choices_column": ["loglikelihood"],
}


def _location(value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("should be a path or a URL")
    return storage.normalise(os.fspath(value).strip())


def _sources(value: object) -> list[str]:
    """Another task's XCom is its summary, or a list of them."""
    if isinstance(value, Mapping) and "destination" in value:
        return _sources(value["destination"])
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [source for item in value for source in _sources(item)]
    return [_location(value)]


def _json_schema(value: object) -> object:
    return value.model_json_schema() if isinstance(value, type) and issubclass(value, BaseModel) else value


def _names(value: object) -> object:
    return [value] if isinstance(value, str) else value


class Questions(Options):
    """What to ask of which engine, and how hard to try. ``docs/reference.md`` explains each argument."""

    engine: Annotated[InstanceOf[Engine], BeforeValidator(parse_engine)]
    prompt: str | Callable[[dict[str, Any]], Any] | None = None
    system: str | None = None
    prompt_vars: dict[str, Any] = Field(default_factory=dict)
    mode: Mode = "chat"
    sampling: dict[str, Any] = Field(default_factory=dict)
    samples: int = Field(1, ge=1, le=1024)
    sampling_column: str | None = None
    response_schema: Annotated[dict[str, Any] | None, BeforeValidator(_json_schema)] = None
    choices_column: str | None = None
    truncate_column: str | None = None
    image_columns: Annotated[list[str], BeforeValidator(_names)] = Field(default_factory=list)
    max_concurrency: int | None = Field(None, ge=1)
    max_attempts: int = Field(5, ge=1)
    max_restarts: int = Field(8, ge=0)
    stall_timeout: float = Field(600, gt=0)
    row_timeout: float = Field(1800, gt=0)

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """None stands for an argument's default."""
        check_keys(values, cls.model_fields, "job")
        return super().parse({name: value for name, value in values.items() if value is not None})

    def options(self, for_row: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """What goes with a request: a row's own sampling, over the job's, over the defaults."""
        merged = sampling.merge(sampling.defaults(self.mode), self.sampling, self.mode)
        if for_row:
            merged = sampling.merge(merged, for_row, self.mode)
        self.engine.check_sampling(self.mode, merged)
        if self.response_schema is not None:
            if "response_format" in merged:
                raise InvalidJob("Give either response_schema or sampling's response_format, not both.")
            schema = {"name": "answer", "schema": self.response_schema}
            merged["response_format"] = {"type": "json_schema", "json_schema": schema}
        return merged

    @model_validator(mode="after")
    def _fits_together(self) -> Self:
        self.options()
        used = self.model_dump(exclude_defaults=True, exclude={"engine"}).keys()
        for name, modes in _ONLY_IN_MODES.items():
            if name in used and self.mode not in modes:
                raise InvalidJob(f"{name} would be ignored in {self.mode} mode. It is for: {', '.join(modes)}.")
        if unable := sorted((used & _FEATURES) - self.engine.features):
            raise InvalidJob(f"{type(self.engine).__name__} can't do {unable[0]}. Leave that out, or use VLLM.")
        if self.mode == "loglikelihood" and not self.choices_column:
            raise InvalidJob("loglikelihood mode needs choices_column: the column with each row's texts to score.")
        return self


class Job(Questions):
    """Questions, with where the rows come from and where the answers go."""

    source: Annotated[list[str], BeforeValidator(_sources), Field(min_length=1)]
    destination: Annotated[str, BeforeValidator(_location)]
    source_conn_id: str | None = None
    destination_conn_id: str | None = None
    max_error_rate: float = Field(0.01, ge=0, le=1)
    overwrite: bool | Literal["inputs"] = False
    preview: int | None = Field(None, ge=1)
    if_empty: Literal["fail", "skip", "succeed"] = "fail"
    keep_columns: Annotated[list[str] | None, BeforeValidator(_names)] = None
    column_prefix: str = "llm_"

    @property
    def folder(self) -> str:
        """Where this run's results go."""
        return storage.join(self.destination, PREVIEW_FOLDER) if self.preview else self.destination

    def conn_ids(self) -> list[str]:
        return [*engine_conn_ids(self.engine), *filter(None, (self.source_conn_id, self.destination_conn_id))]

    def describe(self) -> dict[str, Any]:
        """The job as JSON values, for the manifest."""
        described = {**dict(self), "engine": describe(self.engine), "sampling": self.options()}
        if callable(self.prompt):
            described["prompt"] = f"function {getattr(self.prompt, '__name__', type(self.prompt).__name__)}"
        plain: dict[str, Any] = msgspec.to_builtins(described, enc_hook=str, str_keys=True)
        return plain

    @model_validator(mode="after")
    def _results_are_not_input(self) -> Self:
        for source in self.source:
            below = f"{self.destination}/".removeprefix(f"{source}/")
            if below != f"{self.destination}/" and not any(name.startswith(("_", ".")) for name in below.split("/")):
                raise InvalidJob(
                    f"The destination {self.destination} lies inside the source {source}, so the next run would read "
                    "results as input. Choose a folder outside it."
                )
        return self


def parse_jobs(arguments: Mapping[str, Any]) -> list[Job]:
    """The jobs that a task's arguments describe: one, or one for each entry of ``jobs``."""
    check_keys(arguments, [*Job.model_fields, "jobs"], "job")
    shared = {name: value for name, value in arguments.items() if name != "jobs"}
    entries = arguments.get("jobs")
    if entries is None:
        return [Job.parse(shared)]
    if not isinstance(entries, list | tuple) or not entries:
        raise InvalidJob("jobs must be a list of one or more mappings of a job's arguments.")
    jobs = []
    for number, entry in enumerate(entries, 1):
        try:
            check_keys(entry, Job.model_fields, "job")
            if "engine" in entry:
                raise InvalidJob("All jobs share the task's engine. Use another task for another engine.")
            merged = {name: {**(shared.get(name) or {}), **(entry.get(name) or {})} for name in _MERGED}
            jobs.append(Job.parse({**shared, **entry, **merged}))
        except InvalidJob as error:
            raise InvalidJob(f"Job {number} of {len(entries)}: {error}") from None
    destinations = [job.destination for job in jobs]
    if twice := next((folder for folder in destinations if destinations.count(folder) > 1), None):
        raise InvalidJob(f"Two jobs have the destination {twice}. Give each its own.")
    return jobs
