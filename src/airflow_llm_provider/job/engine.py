"""Checks an engine and its runtime, which are plain values until the job runs."""

import dataclasses
import os
from collections.abc import Mapping
from importlib.metadata import entry_points
from typing import Any, TypeVar

from pydantic import ConfigDict, TypeAdapter

from airflow_llm_provider.component import Component, Written
from airflow_llm_provider.engines import ENGINES, Engine
from airflow_llm_provider.errors import InvalidJob, nearest
from airflow_llm_provider.options import check_keys, explained
from airflow_llm_provider.runtimes import RUNTIMES, Runtime

C = TypeVar("C", bound=Component)


def parse_engine(value: object) -> Engine:
    """Return a checked copy of an engine, or of a mapping with a ``kind``. Rendered text such as "2" gets its type."""
    engine = _parse(value.options if isinstance(value, Written) else value, Engine, ENGINES).resolve()
    engine.model = os.fspath(engine.model).strip()
    engine.check()
    engine.runtime.check(engine)
    return engine


def _parse(value: object, base: type[C], built_in: Mapping[str, type[C]]) -> C:
    what = base.__name__.lower()
    if isinstance(value, base):
        kind, options = type(value), dict(vars(value))
        if not hasattr(kind, "kind"):
            raise InvalidJob(f'The {what} {kind.__name__} has no kind. Give its class a line such as kind = "mine".')
    elif isinstance(value, Mapping) and "kind" in value:
        options = dict(value)
        kind = _find_kind(str(options.pop("kind")).lower(), base, built_in)
    else:
        example = next(iter(built_in.values()))
        raise InvalidJob(
            f"The {what} must be like {example.__name__}(...), or {{kind: {example.kind}, ...}} in a file."
        )
    check_keys(options, [option.name for option in dataclasses.fields(kind)], what)
    given = {name: value for name, value in options.items() if value is not None}
    if "runtime" in given:
        given["runtime"] = _parse(given["runtime"], Runtime, RUNTIMES)  # type: ignore[type-abstract]
    # A dataclass takes its settings from the type that holds it.
    config = ConfigDict(coerce_numbers_to_str=True, arbitrary_types_allowed=True)
    adapter: TypeAdapter[list[Any]] = TypeAdapter(list[kind], config=config)  # type: ignore[valid-type]
    with explained(what, skip=1):
        built: C = adapter.validate_python([given])[0]
    return built


def _find_kind(kind: str, base: type[C], built_in: Mapping[str, type[C]]) -> type[C]:
    """Find a class by its kind, among ours and then among those that other packages register."""
    if kind in built_in:
        return built_in[kind]
    what = base.__name__.lower()
    registered = {entry.name.lower(): entry for entry in entry_points(group=f"airflow_llm_provider.{what}s")}
    if kind not in registered:
        raise InvalidJob(f"There is no {what} of the kind {kind!r}. {nearest(kind, [*built_in, *registered])}")
    try:
        found = registered[kind].load()
    except (ImportError, AttributeError) as error:
        raise InvalidJob(f"The {what} {kind!r} can't be loaded from {registered[kind].value}: {error}") from error
    if not (isinstance(found, type) and issubclass(found, base) and hasattr(found, "kind")):
        raise InvalidJob(f"{registered[kind].value} must be a subclass of {base.__name__} that has a kind.")
    return found
