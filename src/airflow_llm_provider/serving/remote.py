"""The ``Remote`` runtime: a server that is never started and never stopped."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Mapping
from urllib.parse import urlsplit

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.job.engine import check_url
from airflow_llm_provider.runtimes import Remote
from airflow_llm_provider.serving.replica import BaseReplica
from airflow_llm_provider.types import Endpoint, Login

# A misspelt address shouldn't take the half hour that a model may need to load.
_UNREACHABLE_SECONDS = 20


class RemoteReplica(BaseReplica):
    owned = False

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        super().__init__(endpoint.url, engine)
        self.endpoint = endpoint
        self._patient = "startup_timeout" in engine.chosen()

    async def exited(self) -> str:
        return await asyncio.Future[str]()

    async def _start(self) -> Endpoint:
        self._asked = time.monotonic()
        return self.endpoint

    async def _listening(self) -> bool:
        address = urlsplit(self.name if "//" in self.name else f"//{self.name}")
        port = address.port or (443 if address.scheme in ("https", "grpcs") else 80)
        try:
            async with asyncio.timeout(10):
                _, writer = await asyncio.open_connection(address.hostname, port)
        except OSError as error:
            if self._patient or time.monotonic() - self._asked < _UNREACHABLE_SECONDS:
                return False
            raise EngineError(
                f"{self.name} can't be reached ({str(error) or 'timed out'}). Check the URL, and that the server runs. "
                "To wait for one that is still starting, set startup_timeout."
            ) from error
        writer.close()
        self._patient = True
        return True


def remote_replicas(engine: Engine, runtime: Remote, logins: Mapping[str, Login], base: Endpoint) -> list[BaseReplica]:
    urls = [runtime.url] if isinstance(runtime.url, str) else runtime.url
    if runtime.conn_id:
        login = logins[runtime.conn_id]
        urls = urls or _urls(login)
        base = dataclasses.replace(base, api_key=login.password, headers=login.extra.get("headers") or {})
    return [RemoteReplica(engine, dataclasses.replace(base, url=url)) for url in urls or ()]


def _urls(login: Login) -> list[str]:
    """A Connection's host may be a whole URL, or several with commas, or a bare name beside a schema and a port."""
    if not login.host:
        raise InvalidJob(f"The Connection {login.conn_id!r} has no host. Put the server's URL there.")
    scheme = next((word for word in (login.schema, login.conn_type) if word in ("http", "https")), "http")
    urls = []
    for host in map(str.strip, login.host.split(",")):
        check_url(host, f"The host of the Connection {login.conn_id!r}")
        address = urlsplit(host if "://" in host else f"{scheme}://{host}")
        if login.port and not address.port:
            address = address._replace(netloc=f"{address.netloc}:{login.port}")
        if login.schema not in (None, "", "http", "https") and not address.path:
            address = address._replace(path=login.schema)
        urls.append(address.geturl())
    return urls
