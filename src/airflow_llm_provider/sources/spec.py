"""What a user writes as a ``source``. Dag files import this module, so it loads nothing slow until a task runs."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

from airflow_llm_provider.component import Component
from airflow_llm_provider.errors import InvalidJob, nearest

if TYPE_CHECKING:
    from airflow_llm_provider.sources.base import Source, Surroundings

_KINDS: dict[str, type[SourceSpec]] = {}


@dataclass
class SourceSpec(Component):
    """A source that is more than files, such as a table. A subclass with a ``kind`` can be named in a job file."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "kind" in vars(cls):
            _KINDS[cls.kind] = cls

    def checked(self) -> Self:
        """Check what the options' types don't say, and return the source with its locations normalised."""
        return self

    def urls(self) -> list[str]:
        """Name the files and folders that it reads with the job's ``source_conn_id``."""
        return []

    def open(self, surroundings: Surroundings) -> Source:
        """Return its reader, without reading anything yet. Import the reader here, and not at the top of the module."""
        raise NotImplementedError


def parse_source(value: object) -> list[str] | SourceSpec:
    """Check a ``source``. It raises ``InvalidJob``, or a ``ValueError`` that says what the source should be."""
    if found := parse_spec(value) or _urls(value):
        return found
    raise ValueError("should have at least 1 item")


def urls_of(source: list[str] | SourceSpec) -> list[str]:
    return source if isinstance(source, list) else source.urls()


def parse_spec(value: object) -> SourceSpec | None:
    """Return a checked copy of a ``SourceSpec``, or of a mapping with a ``kind``. Anything else gives None."""
    from pydantic import TypeAdapter

    from airflow_llm_provider.options import check_keys, explained

    if isinstance(value, SourceSpec):
        value = {"kind": value.kind, **vars(value)}
    if not (isinstance(value, Mapping) and "kind" in value):
        return None
    options = {name: option for name, option in value.items() if option is not None}
    if (kind := _KINDS.get(name := str(options.pop("kind")).lower())) is None:
        raise InvalidJob(f"There is no source of the kind {name!r}. {nearest(name, _KINDS)}")
    what = f"{kind.__name__} source"
    check_keys(options, [option.name for option in fields(kind)], what)
    with explained(what):
        return TypeAdapter(kind).validate_python(options).checked()


def location(value: object) -> str:
    from airflow_llm_provider.storage import normalise

    if not isinstance(value, str | os.PathLike) or not os.fspath(value).strip():
        raise ValueError("should be a path or a URL")
    return normalise(os.fspath(value).strip())


def _urls(value: object) -> list[str]:
    """List the sources. One may be another task's XCom, which is its summary, or a list or a mapping of summaries."""
    if isinstance(value, Mapping) and "destination" in value:
        return _urls(value["destination"])
    if parse_spec(value):
        raise ValueError("can't be a list that holds a table. Give each table a job of its own")
    if isinstance(value, Mapping) and value and all(isinstance(item, Mapping) for item in value.values()):
        return _urls(value.values())
    if isinstance(value, Iterable) and not isinstance(value, str | Mapping):
        return [source for item in value for source in _urls(item)]
    return [location(value)]
