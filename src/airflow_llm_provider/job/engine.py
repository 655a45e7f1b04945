"""Checks an engine and its runtime, which are plain values until the job runs."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping
from typing import Any, TypeVar, cast
from urllib.parse import urlsplit

from pydantic import ConfigDict, TypeAdapter

from airflow_llm_provider.engines import ENGINES, Engine
from airflow_llm_provider.errors import InvalidJob, nearest
from airflow_llm_provider.options import check_keys, explained
from airflow_llm_provider.runtimes import RUNTIMES, Docker, Remote, Runtime, Settings

S = TypeVar("S", bound=Settings)


def parse_engine(value: object) -> Engine:
    """A checked copy of an engine, or of a mapping with a ``kind``. Rendered text such as "2" gets its type."""
    kind, options = _split(value, ENGINES, "engine")
    given = options.pop("runtime", None)
    engine = _build(kind, options, "engine")
    if given is not None:
        engine.runtime = _parse_runtime(given)
    engine.model = os.fspath(engine.model).strip()
    if not engine.model or engine.model.startswith("-"):
        raise InvalidJob(f"The engine's model is {engine.model!r}. Give a name on the Hub or a folder.")
    for name in ("tensor_parallel", "replicas", "startup_timeout"):
        if (number := getattr(engine, name)) != "auto" and number <= 0:
            raise InvalidJob(f"The engine's {name} is {number}, and must be above 0.")
    if engine.tensor_parallel == engine.replicas == "auto":
        raise InvalidJob('Only one of tensor_parallel and replicas can be "auto". Give the other a number.')
    engine.check()
    return engine


def engine_conn_ids(engine: Engine) -> list[str]:
    runtime = engine.runtime
    conn_ids = [
        engine.hf_conn_id,
        engine.model_conn_id,
        runtime.conn_id if isinstance(runtime, Remote) else None,
        runtime.docker_conn_id if isinstance(runtime, Docker) else None,
    ]
    return [conn_id for conn_id in conn_ids if conn_id]


def describe(settings: Settings) -> dict[str, Any]:
    """The options as a job file would give them. Of ``env``, which may hold secrets, only the names."""
    described: dict[str, Any] = {"kind": settings.kind}
    for name, value in vars(settings).items():
        if isinstance(value, Settings):
            value = describe(value)
        described[name] = dict.fromkeys(value, "***") if name == "env" else value
    return described


def check_url(url: str, what: str) -> None:
    """A server's address goes into logs and errors, so it can't hold a secret. Nor does this message repeat it."""
    if "@" in url or "?" in url:
        raise InvalidJob(f"{what} can't hold a password or a query. Put the key in a Connection's password.")
    with contextlib.suppress(ValueError):
        address = urlsplit(url if "//" in url else f"//{url}")
        if address.hostname and address.port != 0:
            return
    raise InvalidJob(f"{what} is no address. Write it like http://gpu-1:8000.")


def _parse_runtime(value: object) -> Runtime:
    runtime = _build(*_split(value, RUNTIMES, "runtime"), "runtime")
    if isinstance(runtime, Remote):
        if not (runtime.url or runtime.conn_id):
            raise InvalidJob("A Remote runtime needs a url or a conn_id.")
        for url in [runtime.url] if isinstance(runtime.url, str) else runtime.url or ():
            check_url(url, "A Remote's url")
    assert isinstance(runtime, Runtime)
    return runtime


def _split(value: object, kinds: Mapping[str, type[S]], what: str) -> tuple[type[S], dict[str, Any]]:
    if isinstance(value, Settings) and value.kind in kinds:
        return cast(type[S], type(value)), dict(vars(value))
    if not isinstance(value, Mapping) or "kind" not in value:
        example = next(iter(kinds.values()))
        raise InvalidJob(
            f"The {what} must be like {example.__name__}(...), or {{kind: {example.kind}, ...}} in a file."
        )
    options = dict(value)
    kind = str(options.pop("kind")).lower()
    if kind not in kinds:
        raise InvalidJob(f"There is no {what} of the kind {kind!r}. {nearest(kind, kinds)}")
    return kinds[kind], options


def _build(kind: type[S], options: dict[str, Any], what: str) -> S:
    check_keys(options, [option.name for option in dataclasses.fields(kind)], what)
    # A dataclass takes its settings from the type that holds it.
    adapter = TypeAdapter(list[kind], config=ConfigDict(coerce_numbers_to_str=True))  # type: ignore[valid-type]
    with explained(what, skip=1):
        built: S = adapter.validate_python([{name: value for name, value in options.items() if value is not None}])[0]
    return built
