"""A job: the options of the inference, with where the rows come from and where the answers go."""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

import msgspec
from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    model_validator,
)

from airflow_llm_provider import storage
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job.limits import check_cost_budget, checked_time
from airflow_llm_provider.job.options import InferenceOptions, Mark, Names
from airflow_llm_provider.sources.csv_options import CsvArgument
from airflow_llm_provider.sources.spec import SourceSpec, location, parse_source, urls_of

PREVIEW_FOLDER = "_preview"
# This many rows are read of a preview that is named by its path, since no summary then says how many it has.
_ROWS_OF_A_PREVIEW = 1000


def is_preview(url: str) -> bool:
    """Say whether a URL names a destination's preview, or files in it."""
    return PREVIEW_FOLDER in url.split("/")[-2:]


def _rows_of(source: object) -> int:
    """Count the rows that the summaries in a source tell of."""
    if isinstance(source, Mapping):
        return int(source.get("rows") or 0) if "destination" in source else _rows_of(list(source.values()))
    if isinstance(source, SourceSpec):
        return _rows_of(list(vars(source).values()))
    return sum(map(_rows_of, source)) if isinstance(source, list | tuple) else 0


class Job(InferenceOptions):
    """The options of the inference, with where the rows come from and where the answers go."""

    source: Annotated[list[str] | SourceSpec, Mark.ROWS, PlainValidator(parse_source), PlainSerializer(str)]
    destination: Annotated[str, Mark.NEUTRAL, BeforeValidator(location)]
    source_conn_id: Annotated[str | None, Mark.NEUTRAL] = None
    destination_conn_id: Annotated[str | None, Mark.NEUTRAL] = None
    csv: Annotated[CsvArgument, Mark.ROWS] = Field(default_factory=dict)
    max_error_rate: Annotated[float, Mark.NEUTRAL] = Field(0.01, ge=0, le=1)
    overwrite: Annotated[bool | Literal["inputs"], Mark.NEUTRAL] = False
    preview: Annotated[int | None, Mark.NEUTRAL] = Field(None, ge=1)
    if_empty: Annotated[Literal["fail", "skip", "succeed"], Mark.NEUTRAL] = "fail"
    keep_columns: Annotated[Names | None, Mark.ROWS] = None
    column_prefix: Annotated[str, Mark.ANSWERS] = "llm_"
    answer_cache: Annotated[Annotated[str, BeforeValidator(location)] | None, Mark.NEUTRAL] = None
    answer_cache_days: Annotated[int, Mark.NEUTRAL] = Field(30, ge=1, le=36_500)
    pause_at: Annotated[Annotated[str, PlainValidator(checked_time)] | None, Mark.NEUTRAL] = None
    token_budget: Annotated[int | None, Mark.NEUTRAL] = Field(None, ge=1)
    cost_budget: Annotated[float | None, Mark.NEUTRAL] = Field(None, gt=0, allow_inf_nan=False)
    on_pause: Annotated[Literal["fail", "skip"], Mark.NEUTRAL] = "fail"

    _name: str | None = None
    _rank_of: Callable[[str], int] | None = None

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        """Check the arguments. A job that reads a preview is a preview too, so that no part passes for the whole."""
        job = super().parse(values)
        if not job.preview and any(map(is_preview, job.source_urls)):
            return super().parse({**values, "preview": _rows_of(values["source"]) or _ROWS_OF_A_PREVIEW})
        return job

    @property
    def name(self) -> str | None:
        """The job's key in ``jobs``, if that is a mapping."""
        return self._name

    @property
    def label(self) -> str:
        """What messages call the job."""
        return f"the job {self._name!r}" if self._name else f"the job for {self.folder}"

    def named(self, name: str | None) -> Self:
        self._name = name
        return self

    @property
    def rank_of(self) -> Callable[[str], int] | None:
        """Gives a row's id its rank, if rows have one. Those of the highest rank are sent first."""
        return self._rank_of

    def ranked(self, rank_of: Callable[[str], int]) -> Self:
        self._rank_of = rank_of
        return self

    @property
    def folder(self) -> str:
        """The folder that this run's results go to."""
        return storage.join(self.destination, PREVIEW_FOLDER) if self.preview else self.destination

    @property
    def source_urls(self) -> list[str]:
        """The URLs that the source names. A query, or a table in a catalog, has none."""
        return urls_of(self.source)

    def conn_ids(self) -> list[str]:
        source = [] if isinstance(self.source, list) else self.source.conn_ids()
        return [*self.engine.conn_ids(), *source, *filter(None, (self.source_conn_id, self.destination_conn_id))]

    def describe(self) -> dict[str, Any]:
        """Return the job as JSON values, for the manifest."""
        described = {**dict(self), "engine": self.engine.to_dict(), "sampling": self.make_mode().request_sampling()}
        if isinstance(self.source, SourceSpec):
            described["source"] = self.source.to_dict()
        described["ask_again"] = self.ask_again and self.ask_again.model_dump()
        if function := self.function:
            name = getattr(function, "__name__", type(function).__name__)
            described["steps" if self.steps else "prompt"] = f"function {name}"
        plain: dict[str, Any] = msgspec.to_builtins(described, enc_hook=str, str_keys=True)
        return plain

    @model_validator(mode="after")
    def _has_a_price(self) -> Self:
        if self.cost_budget:
            check_cost_budget(self.engine)
        return self

    @model_validator(mode="after")
    def _results_are_not_input(self) -> Self:
        for source in self.source_urls:
            if _is_read_with(self.destination, source):
                raise InvalidJob(
                    f"The destination {self.destination} lies inside the source {source}, so the next run would read "
                    "results as input. Choose a folder outside it."
                )
        for folder in (*self.source_urls, self.destination):
            if self.answer_cache and _is_read_with(self.answer_cache, folder):
                raise InvalidJob(
                    f"The answer_cache {self.answer_cache} lies inside {folder}, whose readers would stumble on its "
                    "files. Give it a folder of its own."
                )
        return self


def _is_read_with(inner: str, folder: str) -> bool:
    below = f"{inner}/".removeprefix(f"{folder}/")
    return below != f"{inner}/" and not any(name.startswith(("_", ".")) for name in below.split("/"))
