"""A database's ``DbApiHook`` as a plain function."""

import threading
from dataclasses import fields
from typing import Any

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.sources.sql.login import DatabaseLogin
from airflow_llm_provider.types import Login

# A hook may look up a second Connection as it logs in, as for IAM, and Airflow takes one look-up at a time.
_CONNECTING = threading.Lock()


def database_login(login: Login, connection: Any) -> Login:
    """Add the means to connect. Nothing is opened yet, since a retry that has its copy needs no database."""
    if login.conn_type == "duckdb":  # Airflow has no hook for it, and its host is only a path.
        return login
    hook = hook_of(connection)

    def connect() -> Any:
        with _CONNECTING:
            return hook.get_conn()

    return DatabaseLogin(**{field.name: getattr(login, field.name) for field in fields(login)}, connect=connect)


def hook_of(connection: Any) -> Any:
    from airflow.providers.common.sql.hooks.sql import DbApiHook

    about = f"Connection {connection.conn_id!r} has the type {connection.conn_type!r}"
    try:
        hook = connection.get_hook()
    except Exception as error:  # Airflow raises its base class for a type that it doesn't know.
        raise InvalidJob(
            f"{about}, whose hook can't be made ({error}). Install airflow-llm-provider[sql] for PostgreSQL and "
            "SQLite, or Airflow's provider for any other database."
        ) from None
    if not issubclass(type(hook), DbApiHook):
        raise InvalidJob(f"{about}, whose {type(hook).__name__} is no DbApiHook. Name a Connection to a database.")
    look_up = hook.get_connection
    # The hook is used on another thread, where it shouldn't ask Airflow for its Connection again.
    hook.get_connection = lambda conn_id: connection if conn_id == connection.conn_id else look_up(conn_id)
    return hook
