"""Airflow Connections as plain values."""

import contextlib
import sys
from collections.abc import Iterable
from typing import Any

from airflow.sdk import BaseHook

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.hooks.databases import database_login
from airflow_llm_provider.redaction import secret_values, spellings
from airflow_llm_provider.runtimes.addresses import headers_of
from airflow_llm_provider.sources.sql.login import DatabaseId
from airflow_llm_provider.types import Login


def logins(conn_ids: Iterable[str]) -> dict[str, Login]:
    """Look the Connections up. Do it on the main thread: Airflow's look-ups aren't safe from others."""
    conn_ids = list(conn_ids)
    databases = {conn_id for conn_id in conn_ids if isinstance(conn_id, DatabaseId)}
    return {conn_id: _login(str(conn_id), conn_id in databases) for conn_id in set(conn_ids)}


def login_for(conn_id: str | None) -> Login | None:
    return _login(conn_id) if conn_id else None


def _login(conn_id: str, database: bool = False) -> Login:
    try:
        found = connection(conn_id)
    except Exception as error:
        # The class has moved between Airflow's releases. Any other failure may pass, and so stays retryable.
        if type(error).__name__ != "AirflowNotFoundException":
            raise
        # Airflow's own hooks do this too, so many deployments never create these.
        if conn_id in ("aws_default", "kubernetes_default"):
            return Login(conn_id=conn_id, conn_type=conn_id.removesuffix("_default"))
        raise InvalidJob(
            f"There is no Airflow Connection {conn_id!r}. Create it, or set AIRFLOW_CONN_{conn_id.upper()}."
        ) from None
    login = Login(
        conn_id=conn_id,
        conn_type=found.conn_type,
        host=found.host,
        port=found.port,
        schema=found.schema,
        login=found.login,
        password=found.password,
        extra=found.extra_dejson,
    )
    return database_login(login, found) if database else login


def connection(conn_id: str) -> Any:
    if not getattr(sys.modules.get("airflow.sdk.execution_time.task_runner"), "SUPERVISOR_COMMS", None):
        # Outside a task, the SDK doesn't look in the metadata database.
        from airflow.models import Connection

        return Connection.get_connection_from_secrets(conn_id)
    from airflow.sdk.log import mask_secret

    found = BaseHook.get_connection(conn_id)
    login = Login(conn_id=conn_id, extra=found.extra_dejson)
    # Airflow hides only the extras whose names it knows. Headers that can't be read are refused when they are needed.
    with contextlib.suppress(InvalidJob):
        secrets = [*secret_values(headers_of(login, "headers")), *headers_of(login, "secret_headers").values()]
        for secret in spellings(secrets):
            mask_secret(secret)
    return found
