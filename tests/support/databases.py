"""PostgreSQL and Redis, on loopback."""

import contextlib
import os
import socket
import subprocess
import tempfile

from tests.support.jobs import wait_for
from tests.support.real import VENVS

BIN = VENVS / "databases/bin"


@contextlib.contextmanager
def running(command, port, **options):
    def listening():
        assert server.poll() is None, f"{command[0]} has exited."
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(list(map(str, command)), **options) as server:
        try:
            wait_for(listening, what=command[0])
            yield
        finally:
            server.terminate()


@contextlib.contextmanager
def postgres(port):
    """Yields its address for SQLAlchemy."""
    # It refuses to run as root. In a user namespace it has another id, and can still read the checkout.
    user = ["unshare", "--map-user=65534", "--map-group=65534"] if os.geteuid() == 0 else []
    where = ["-h127.0.0.1", f"-p{port}"]
    with tempfile.TemporaryDirectory() as data:
        subprocess.run([*user, BIN / "initdb", "-D", data, "-Uairflow", "-Atrust", "-EUTF8", "--no-sync"], check=True)
        with running([*user, BIN / "postgres", "-D", data, "-F", "-k", data, *where], port):
            wait_for(lambda: subprocess.call([BIN / "pg_isready", *where, "-Uairflow", "-dpostgres"]) == 0)
            yield f"postgresql+psycopg://airflow@127.0.0.1:{port}/postgres"
