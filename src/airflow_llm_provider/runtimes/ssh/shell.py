"""A shell on another host. A Connection is read as Airflow's SSH provider reads it."""

import asyncio
import contextlib
import functools
import logging
import os
from collections.abc import AsyncIterator
from typing import Any

from airflow_llm_provider.errors import EngineError, InvalidJob, needs_extra
from airflow_llm_provider.runtimes.far.shell import SCRIPT_SECONDS, Outcome, Shell
from airflow_llm_provider.runtimes.far.site import Forbidden, Unreachable
from airflow_llm_provider.runtimes.far.tls import Reader, Writer
from airflow_llm_provider.types import Login

with needs_extra("ssh", "An ssh_conn_id"):
    import asyncssh

log = logging.getLogger(__name__)
# It logs each channel at INFO, which would bury a task's log.
logging.getLogger("asyncssh").setLevel(logging.WARNING)


class SshShell(Shell):
    """It has one connection at a time, and makes another whenever that is broken."""

    def __init__(self, login: Login) -> None:
        self._login, self._who = login, f"The Connection {login.conn_id!r}"
        if login.conn_type not in ("ssh", "sftp", "generic", "", None):
            raise InvalidJob(f"{self._who} has the type {login.conn_type!r}, and needs the type 'ssh'.")
        if not login.host:
            raise InvalidJob(f"{self._who} has no host. Put the machine's name or address there.")
        self.host = login.host if login.port in (None, 22) else f"{login.host}:{login.port}"
        self.way = f"through SSH to {self.host}"
        self._connection: asyncssh.SSHClientConnection | None = None
        # An sshd allows ten sessions on a connection.
        self._connecting, self._sessions = asyncio.Lock(), asyncio.Semaphore(4)

    async def run(self, script: str) -> Outcome:
        try:
            async with self._sessions, asyncio.timeout(SCRIPT_SECONDS):
                done = await (await self._connect()).run("sh -s", input=script, errors="replace")
        except (OSError, asyncssh.Error) as error:
            raise Unreachable(f"The connection to {self.host} broke: {str(error) or 'it timed out'}.") from None
        if done.returncode is None:
            raise Unreachable(f"The connection to {self.host} broke.")
        return Outcome(done.returncode, str(done.stdout), str(done.stderr))

    @contextlib.asynccontextmanager
    async def route(self, host: str, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
        try:
            connection = await self._connect()
            reader, writer = await asyncio.wait_for(connection.open_connection(host, port, window=1 << 24), 10)
            try:
                yield reader, writer
            finally:
                writer.channel.abort()
        except asyncssh.Error as error:
            if isinstance(error, asyncssh.ChannelOpenError) and error.code == asyncssh.OPEN_ADMINISTRATIVELY_PROHIBITED:
                raise Forbidden(
                    "its sshd forwards no ports for this login, and needs AllowTcpForwarding local"
                ) from None
            raise ConnectionError(str(error)) from None

    async def close(self) -> None:
        if self._connection:
            self._connection.close()
            await self._connection.wait_closed()

    async def _connect(self) -> asyncssh.SSHClientConnection:
        async with self._connecting:
            if self._connection is None or self._connection.is_closed():
                self._connection = await self._log_in()
            return self._connection

    async def _log_in(self) -> asyncssh.SSHClientConnection:
        try:
            return await asyncssh.connect(str(self._login.host), **self._options)
        except (asyncssh.HostKeyNotVerifiable, asyncssh.KeyExchangeFailed) as error:
            raise EngineError(
                f"{self.host} has not proved that it is the right host ({error}). Put its public key, from "
                f"/etc/ssh/ssh_host_ed25519_key.pub there, in the extra host_key of the Connection "
                f"{self._login.conn_id!r}, or in this worker's ~/.ssh/known_hosts."
            ) from None
        except asyncssh.PermissionDenied:
            raise EngineError(
                f"{self.host} refuses the login of the Connection {self._login.conn_id!r}. Check its user, and its "
                "password or its extra private_key or key_file."
            ) from None
        except (OSError, asyncssh.Error) as error:
            raise Unreachable(f"{self.host} can't be reached by SSH: {str(error) or 'it timed out'}.") from None

    @functools.cached_property
    def _options(self) -> dict[str, Any]:
        """What the Connection leaves open is taken from ``~/.ssh/config``, which may also name a jump host."""
        login, extra = self._login, self._login.extra
        given = {"port": login.port, "username": login.login, "password": (login.password or "").strip()}
        given["passphrase"] = passphrase = extra.get("private_key_passphrase")
        options: dict[str, Any] = {name: value for name, value in given.items() if value}
        options |= {"connect_timeout": float(extra.get("conn_timeout") or 10), "agent_forwarding": False}
        # A broken connection must be noticed well within orphan_timeout.
        options |= {"keepalive_interval": 2, "keepalive_count_max": 4, "compression_algs": ["none"]}
        if extra.get("private_key") and extra.get("key_file"):
            raise InvalidJob(f"{self._who} sets both private_key and key_file. Keep one.")
        try:
            if text := extra.get("private_key"):
                # A key pasted into Airflow's form often has its line breaks escaped twice.
                options["client_keys"] = [asyncssh.import_private_key(text.replace("\\n", "\n"), passphrase)]
            elif path := extra.get("key_file"):
                options["client_keys"] = asyncssh.load_keypairs(os.path.expanduser(path), passphrase)
            elif str(extra.get("look_for_keys")).lower() == "false":
                options["client_keys"] = None
        except (OSError, ValueError) as error:
            raise InvalidJob(f"{self._who} has a private key that can't be read: {error}.") from None
        return options | self._trust()

    def _trust(self) -> dict[str, Any]:
        extra = self._login.extra
        unchecked = str(extra.get("no_host_key_check", extra.get("ignore_hostkey_verification"))).lower() == "true"
        if key := str(extra.get("host_key") or "").strip():
            if unchecked:
                raise InvalidJob(f"{self._who} sets both host_key and no_host_key_check. Keep host_key.")
            try:
                return {"known_hosts": ([asyncssh.import_public_key(key if " " in key else f"ssh-rsa {key}")], [], [])}
            except ValueError:
                raise InvalidJob(f"{self._who} has a host_key that isn't like 'ssh-ed25519 AAAA...'.") from None
        if unchecked:
            log.warning("%s turns off the check of the host's key, so another host could pose as it.", self._who)
            return {"known_hosts": None}
        return {}
