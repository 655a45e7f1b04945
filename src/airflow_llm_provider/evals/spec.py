"""An ``Eval`` holds an eval's validated arguments."""

from collections import Counter
from collections.abc import Mapping
from datetime import UTC, date, datetime
from os import PathLike, fspath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PlainValidator, field_validator, model_validator

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.evals.scorers import Scorer, parse_scorer
from airflow_llm_provider.options import Options
from airflow_llm_provider.sources.csv_options import CsvArgument


def _listed(value: Any) -> Any:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _address(value: Any) -> Any:
    """Accept a path, or take the destination in the summary that a batch job or an eval returned."""
    value = value.get("destination", value) if isinstance(value, Mapping) else value
    return fspath(value) if isinstance(value, PathLike) else value


Address = Annotated[str, Field(min_length=1), BeforeValidator(_address)]


class NamedBaseline(Options):
    noun = "baseline"

    destination: Address
    #: False shows the comparison without letting it fail the run.
    gate: bool = True


def _named_baseline(value: Any) -> NamedBaseline:
    """Accept an address, a mapping of ``destination`` and ``gate``, or the summary that an eval returned."""
    if isinstance(value, NamedBaseline):
        return value
    is_options = isinstance(value, Mapping) and "format_version" not in value
    return NamedBaseline.parse(value if is_options else {"destination": value})


class Places(Options):
    """These say where an eval or a suite is written, and which earlier runs it is compared with."""

    destination: Address
    destination_conn_id: str | None = None
    baseline: Address | None = None
    baselines: dict[str, Annotated[NamedBaseline, PlainValidator(_named_baseline)]] = Field(default_factory=dict)
    history: Address | None = None
    as_of: datetime | None = None

    @field_validator("as_of", mode="before")
    @classmethod
    def _in_utc(cls, value: Any) -> Any:
        """Accept only ISO dates, since pydantic would read 20260301 as seconds since 1970."""
        if value is None:
            return None
        try:
            moment = datetime.fromisoformat(value.isoformat() if isinstance(value, date) else str(value).strip())
        except ValueError:
            raise ValueError(f"{value!r} isn't a date such as 2026-03-01, or 2026-03-01T02:00:00Z") from None
        return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)


class GateOptions(Options):
    alpha: float = Field(default=0.01, ge=1e-9, le=0.5)
    tolerance: float = Field(default=0, ge=0, allow_inf_nan=False)
    min_score: float | None = Field(default=None, allow_inf_nan=False)
    min_paired: float = Field(default=0.8, gt=0, le=1)
    max_failed: float = Field(default=0.05, ge=0, le=1)
    on_regression: Literal["fail", "warn", "accept"] = "fail"


class Eval(Places, GateOptions):
    """An eval says what to score, what to compare it with, and when to fail. See ``docs/reference/evals.md``."""

    results: Annotated[list[Address], Field(min_length=1), BeforeValidator(_listed)]
    results_conn_id: str | None = None
    csv: CsvArgument = Field(default_factory=dict)

    scorer: Annotated[
        list[Annotated[Scorer, PlainValidator(parse_scorer)]], Field(min_length=1), BeforeValidator(_listed)
    ]
    expected: str | None = None
    id_column: str = "llm_row_id"
    response_column: str = "llm_response"
    sample_column: str | None = None
    input_columns: Annotated[list[str], BeforeValidator(_listed)] | None = None
    group_by: Annotated[list[str], BeforeValidator(_listed)] = Field(default_factory=list)
    cluster_by: str | None = None

    @model_validator(mode="after")
    def _names_differ(self) -> Self:
        [(name, count)] = Counter(each.label for each in self.scorer).most_common(1)
        if count > 1:
            raise InvalidJob(f"{count} scorers are called {name!r}. Give each a `name` of its own.")
        return self

    def columns_named(self) -> set[str]:
        roles = (self.expected, self.id_column, self.response_column, self.sample_column, self.cluster_by)
        return {name for name in (*roles, *self.group_by, *(self.input_columns or ())) if name}

    def conn_ids(self) -> list[str]:
        return sorted({each for each in (self.results_conn_id, self.destination_conn_id) if each})
