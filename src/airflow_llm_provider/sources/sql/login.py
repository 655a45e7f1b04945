"""How a database's Connection gets below ``hooks/``, where nothing may import Airflow."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from airflow_llm_provider.types import Login


class DatabaseId(str):
    """A Connection's id, which asks for a ``DatabaseLogin``. Only these pay for finding and importing a hook."""


@dataclass(frozen=True, kw_only=True)
class DatabaseLogin(Login):
    #: Opens a DB-API connection as the Connection's own hook does, so that its ways of logging in all work.
    connect: Callable[[], Any] = field(repr=False, compare=False)
