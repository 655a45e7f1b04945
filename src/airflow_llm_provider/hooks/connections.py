"""Airflow Connections as plain values."""

from __future__ import annotations

from collections.abc import Iterable

from airflow.sdk import BaseHook

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.types import Login


def logins(conn_ids: Iterable[str]) -> dict[str, Login]:
    """Look the Connections up. Do it on the main thread: Airflow's look-ups aren't safe from others."""
    return {conn_id: _login(conn_id) for conn_id in set(conn_ids)}


def _login(conn_id: str) -> Login:
    try:
        found = BaseHook.get_connection(conn_id)
    except Exception as error:
        # The class has moved between Airflow's releases. Any other failure may pass, and so stays retryable.
        if type(error).__name__ != "AirflowNotFoundException":
            raise
        raise InvalidJob(
            f"There is no Airflow Connection {conn_id!r}. Create it, or set AIRFLOW_CONN_{conn_id.upper()}."
        ) from None
    return Login(
        conn_id=conn_id,
        conn_type=found.conn_type,
        host=found.host,
        port=found.port,
        schema=found.schema,
        login=found.login,
        password=found.password,
        extra=found.extra_dejson,
    )
