"""Opens connections to databases, and turns their errors into ours, without a row's values or a password."""

import logging
import os
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any

from airflow_llm_provider.errors import InvalidJob, ProviderError, StorageError, needs_extra
from airflow_llm_provider.redaction import Redactor, has_secret_name
from airflow_llm_provider.sources.sql.login import DatabaseLogin
from airflow_llm_provider.types import Login

log = logging.getLogger(__name__)

#: For how long SQLite's or DuckDB's file may be locked by another process.
LOCK_SECONDS = 600
#: DuckDB would take most of the machine's memory, and keep more rows in it for each core.
_DUCKDB_SETTINGS: dict[str, Any] = {"memory_limit": "512MB", "threads": 2}
#: DuckDB takes a name such as ``md:shop`` for a service, and not for a file.
_DUCKDB_SERVICE = re.compile(r"\w+:")


def connect(login: Login, *, read_only: bool = False) -> Any:
    """Return a DB-API connection. PostgreSQL's is one of psycopg 3, whichever driver its hook has chosen."""
    if login.conn_type == "duckdb":
        return _duckdb(login, read_only)
    assert isinstance(login, DatabaseLogin)
    connection = login.connect()
    if login.conn_type == "sqlite":
        connection.execute(f"pragma busy_timeout = {LOCK_SECONDS * 1000}")
    if login.conn_type != "postgres":
        return connection
    with needs_extra("sql", "PostgreSQL"):
        import psycopg
    if not isinstance(connection, psycopg.Connection):
        with closing(connection):
            connection = psycopg.connect(**connection.info.dsn_parameters, password=connection.info.password)
    connection.row_factory, connection.prepare_threshold = psycopg.rows.tuple_row, None
    connection.commit()
    return connection


def _duckdb(login: Login, read_only: bool) -> Any:
    with needs_extra("sql", "DuckDB"):
        import duckdb
    if not login.host or login.host.startswith(":memory:"):
        raise InvalidJob(f"Connection {login.conn_id!r} names no DuckDB file. Give the file's path as its host.")
    path, deadline, waited = os.path.expanduser(login.host), time.monotonic() + LOCK_SECONDS, False
    settings = {**_DUCKDB_SETTINGS, **login.extra}
    if not read_only and not os.path.lexists(path) and not _DUCKDB_SERVICE.match(path):
        # DuckDB makes a file first, and then locks it and writes its header. A second process that came in between
        # would fail, and a kill would leave a file that nobody can open. So the file gets its name once it is whole.
        # The link fails if another process was first, or if the disk has no links. DuckDB then goes on by itself.
        with suppress(OSError), tempfile.TemporaryDirectory(prefix=".new-", dir=os.path.dirname(path) or ".") as folder:
            duckdb.connect(empty := os.path.join(folder, os.path.basename(path)), config=settings).close()
            os.link(empty, path)
    while True:
        try:
            connection = duckdb.connect(path, read_only, settings)
        except duckdb.IOException as error:
            if "lock" not in str(error).replace(path, "") or time.monotonic() > deadline:
                raise
            if not waited:
                log.info("Another process has %s open. Waiting up to %s s for it.", path, LOCK_SECONDS)
            waited = True
            time.sleep(0.2)
        else:
            return connection.execute(
                "set timezone = 'UTC'; set enable_progress_bar = false; set python_enable_replacements = false"
            )


@contextmanager
def explaining(what: str, login: Login | None = None) -> Iterator[None]:
    """Turn a driver's error into ours. It loses its cause, which a traceback would show with the values in it."""
    try:
        yield
    except (ProviderError, MemoryError):
        raise
    except Exception as error:  # Each driver has classes of its own, which share only their names.
        classes = {each.__name__ for each in type(error).__mro__}
        if "Error" not in classes:
            raise
        secrets = [str(value) for name, value in login.extra.items() if has_secret_name(name)] if login else []
        cause = Redactor([login.password if login else None, *secrets], {}).message(cause_of(error))[:1000].rstrip(".")
        lasting = classes & {"ProgrammingError", "DataError", "IntegrityError", "NotSupportedError"}
        if lasting or getattr(error, "sqlite_errorname", "") in ("SQLITE_ERROR", "SQLITE_READONLY"):
            raise InvalidJob(f"{what}: {cause}.") from None
        raise StorageError(f"{what}: {cause}. Check the Connection and the database.") from None


def cause_of(error: Exception) -> str:
    """Say what a database said. If it was about a row, only the kind of error is given, since it quotes the row."""
    diagnosis, classes = getattr(error, "diag", None), {each.__name__ for each in type(error).__mro__}
    said = getattr(diagnosis, "message_primary", None) or " ".join(str(error).split())
    state = getattr(diagnosis, "sqlstate", None) or ""
    if said.startswith("Could not decode to UTF-8 column"):  # Python's sqlite3 goes on to quote the value.
        return said.partition(" with text ")[0]
    # PostgreSQL keeps the row of a broken constraint out of the message itself, and SQLite never quotes one.
    if state.startswith("23") or hasattr(error, "sqlite_errorname"):
        return said
    left_out = "(the database's own words are left out, since they may quote a row)"
    if "Unknown TimeZone" in said:  # DuckDB calls that something which it doesn't support.
        return f"Unknown time zone {left_out}"
    if classes & {"DataError", "IntegrityError", "InvalidInputException"} or state.startswith("P0"):
        return f"{type(error).__name__} {left_out}"
    return said
