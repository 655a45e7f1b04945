"""The arguments of a publish."""

from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, PlainValidator, model_validator

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.job.job import is_preview
from airflow_llm_provider.options import Options
from airflow_llm_provider.sources import SQL, Delta, Iceberg
from airflow_llm_provider.sources.spec import parse_source, parse_spec


def _results(value: object) -> list[str]:
    if not isinstance(found := parse_source(value), list):
        raise ValueError("should be a job's destination, or its task's output")
    return list(dict.fromkeys(found))


def _table(value: object) -> SQL | Delta | Iceberg:
    match table := parse_spec(value):
        case SQL(query=None) | Delta(version=None, partitions=None):
            return table
        case Iceberg(snapshot=None, partitions=None, catalog_conn_id=str()):
            return table
    raise ValueError(
        "should be SQL(conn_id=..., table=...), Delta(url) or Iceberg(table, catalog_conn_id=...), with no other option"
    )


def _names(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _mapping(value: Any) -> Any:
    return {name: name for name in _names(value)} if isinstance(value, str | list | tuple) else value


def _switch(value: Any) -> Any:
    """A template gives True and False as text."""
    return (
        {"True": True, "False": False, "true": True, "false": False}.get(value, value)
        if isinstance(value, str)
        else value
    )


class Publication(Options):
    """Which results go into which table, and by which rules."""

    noun = "publish"

    results: Annotated[list[str], PlainValidator(_results)]
    to: Annotated[SQL | Delta | Iceberg, PlainValidator(_table)]
    key: Annotated[list[str], BeforeValidator(_names)] = Field(min_length=1)
    results_conn_id: str | None = None
    to_conn_id: str | None = None
    columns: Annotated[dict[str, str] | None, BeforeValidator(_mapping)] = None
    version_column: str | None = None
    delete_missing: Annotated[bool | str, BeforeValidator(_switch)] = False
    max_delete_share: float = Field(0.5, ge=0, le=1)

    @property
    def preview(self) -> bool:
        return any(map(is_preview, self.results))

    @property
    def scope(self) -> str | None:
        """The column whose values say where missing rows are deleted, if that isn't everywhere."""
        return self.delete_missing if isinstance(self.delete_missing, str) and self.delete_missing else None

    def conn_ids(self) -> list[str]:
        return [*self.to.conn_ids(), *filter(None, (self.results_conn_id, self.to_conn_id))]

    @model_validator(mode="after")
    def _fit_together(self) -> Self:
        if self.to_conn_id and isinstance(self.to, SQL):
            raise InvalidJob("to_conn_id is the store of a Delta or Iceberg table. SQL has its own conn_id.")
        if self.version_column in self.key:
            raise InvalidJob("version_column can't be part of the key, since it tells apart the versions of one row.")
        return self
