"""PostgreSQL, MariaDB and Redis, on loopback."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
from pathlib import Path

from tests.support.jobs import wait_for
from tests.support.real import VENVS

BIN = VENVS / "databases/bin"
SQL_BIN = VENVS / "sql/bin"


@contextlib.contextmanager
def running(command, port, stop=signal.SIGTERM, **options):
    def listening():
        assert server.poll() is None, f"{command[0]} has exited."
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(list(map(str, command)), **options) as server:
        try:
            wait_for(listening, what=command[0])
            yield
        finally:
            server.send_signal(stop)


@contextlib.contextmanager
def postgres(port, programs=BIN, *, durable=False):
    """Yields its address for SQLAlchemy."""
    # It refuses to run as root. In a user namespace it has another id, and can still read the checkout.
    user = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    where = ["-h127.0.0.1", f"-p{port}"]
    with tempfile.TemporaryDirectory() as data:
        initdb = [*user, programs / "initdb", "-D", data, "-Uairflow", "-Atrust", "-EUTF8", "--no-sync"]
        subprocess.run(initdb, check=True, stdout=subprocess.DEVNULL)
        with running(
            [
                *user,
                programs / "postgres",
                "-D",
                data,
                f"-cfsync={durable}",
                "-clog_checkpoints=off",
                "-k",
                data,
                *where,
            ],
            port,
            signal.SIGQUIT,
        ):
            wait_for(lambda: subprocess.call([programs / "pg_isready", *where, "-Uairflow", "-dpostgres"]) == 0)
            yield f"postgresql+psycopg://airflow@127.0.0.1:{port}/postgres"


@contextlib.contextmanager
def mariadb(port):
    """A server without accounts, with the empty database `mysql`."""
    root = VENVS / "sql/mariadb/usr"
    env = os.environ | {"LD_LIBRARY_PATH": ":".join(map(str, root.glob("lib/*-linux-gnu")))}
    with tempfile.TemporaryDirectory() as data:
        Path(data, "mysql").mkdir()
        command = [root / "sbin/mariadbd", "--no-defaults", f"--basedir={root}", f"--datadir={data}", "--user=root"]
        command += [f"--socket={data}/socket", "--bind-address=127.0.0.1", f"--port={port}", "--skip-grant-tables"]
        with running([*command, "--character-set-server=utf8mb4"], port, env=env):
            yield


def growth_while_copying(query):
    """By how many bytes this process's memory grows while the rows of a query on `target` are copied."""
    from airflow_llm_provider.hooks import StorageHook
    from airflow_llm_provider.sources import SQL

    def peak():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) << 10

    StorageHook().read_batches(SQL(conn_id="target", query="select 1 as one"))
    Path("/proc/self/clear_refs").write_text("5")
    before = peak()
    StorageHook().read_batches(SQL(conn_id="target", query=query))
    return peak() - before
