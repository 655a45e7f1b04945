"""The ``Remote`` runtime, which uses a server that is running already."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import math
import re
import time
from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass, replace
from typing import ClassVar
from urllib.parse import unquote

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes import addresses, entra
from airflow_llm_provider.runtimes.base import Deployment, Runtime, Servable
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Endpoint, Login

# A misspelt address shouldn't take the half hour that a model may need to load.
_UNREACHABLE_SECONDS = 20


@dataclass(kw_only=True)
class Remote(Runtime):
    """Use a server that is running already. It is never started and never stopped.

    :param url: Its address, or those of several replicas.
    :param conn_id: A Connection with the address as its host and the API key as its password.
    :param proxy: ``"env"`` for ``HTTPS_PROXY`` and the like, or the id of a Connection to an HTTP proxy.
    :param requests_per_minute: A limit to stay under. A group shares it among its workers.
    :param tokens_per_minute: The same for tokens of prompt and answer together.
    """

    kind: ClassVar[str] = "remote"

    url: str | list[str] | None = None
    conn_id: str | None = None
    proxy: str | None = None
    requests_per_minute: float | None = None
    tokens_per_minute: float | None = None

    @contextlib.asynccontextmanager
    async def replicas(self, deployment: Deployment) -> AsyncIterator[Sequence[Replica]]:
        await off_loop(deployment.check_tokenizer)
        urls, endpoint = self._given_urls(), deployment.endpoint()
        if self.conn_id:
            login = deployment.logins[self.conn_id]
            urls = urls or addresses.urls_of(login)
            secret = addresses.headers_of(login, "secret_headers")
            headers = addresses.headers_of(login, "headers") | secret
            addresses.warn_of_shown_secrets(login)
            endpoint = replace(
                endpoint, api_key=addresses.api_key_of(login), headers=headers, secrets=[*secret.values()]
            )
        endpoints = [self._through_proxy(replace(endpoint, url=url), deployment) for url in urls]
        if self.conn_id and login.extra.get("tenant_id"):
            endpoints = [_with_tokens(endpoint, login, deployment.engine.kind) for endpoint in endpoints]
        yield [RemoteReplica(deployment.engine, endpoint) for endpoint in endpoints]

    def conn_ids(self) -> list[str]:
        return [*super().conn_ids(), *([self.proxy] if self.proxy and self.proxy != "env" else [])]

    def rate_limits(self) -> tuple[float | None, float | None]:
        return self.requests_per_minute, self.tokens_per_minute

    def check(self, engine: Servable) -> None:
        if not (self.url or self.conn_id):
            raise InvalidJob("A Remote runtime needs a url or a conn_id.")
        for url in self._given_urls():
            addresses.check_url(url, "A Remote's url")
        if self.proxy and re.search("[:/@]", self.proxy):
            raise InvalidJob('A Remote\'s proxy is "env" or the id of a Connection. Put the address in the Connection.')
        for name in ("requests_per_minute", "tokens_per_minute"):
            if (limit := getattr(self, name)) is not None and not 0 < limit < math.inf:
                raise InvalidJob(f"A Remote's {name} is {limit:g}, and must be above 0. For no limit, leave it out.")
        engine.check_existing()

    def describe(self, deployment: Deployment) -> str:
        return f"{deployment.engine.kind}, running already at {self.url or f'the Connection {self.conn_id}'}"

    def addresses(self, deployment: Deployment) -> Sequence[str]:
        return self._given_urls() or addresses.urls_of(deployment.logins[self.conn_id or ""])

    def identify(self, deployment: Deployment) -> str | None:
        """The server's weights can't be seen, so only the user's ``revision`` tells them apart."""
        return deployment.engine.revision

    def _given_urls(self) -> list[str]:
        return [self.url] if isinstance(self.url, str) else self.url or []

    def _through_proxy(self, endpoint: Endpoint, deployment: Deployment) -> Endpoint:
        if not self.proxy:
            return endpoint
        if self.proxy == "env":
            proxy = addresses.proxy_from_environment(endpoint.url)
        else:
            proxy = addresses.proxy_of(deployment.logins[self.proxy])
        password = addresses.split_url(proxy or "").password or ""
        return replace(endpoint, proxy=proxy, secrets=[*endpoint.secrets, password, unquote(password)])


def _with_tokens(endpoint: Endpoint, login: Login, kind: str) -> Endpoint:
    """The password is a client's secret, which the server must never see."""
    renew = functools.partial(entra.new_token, login, kind, endpoint.proxy)
    return replace(endpoint, api_key=None, renew_key=renew, secrets=[*endpoint.secrets, login.password or ""])


class RemoteReplica(Replica):
    owned = False

    def __init__(self, engine: Servable, endpoint: Endpoint) -> None:
        super().__init__(endpoint.url, engine)
        self.endpoint = endpoint
        self._patient = "startup_timeout" in engine.chosen()

    async def start(self) -> Endpoint:
        self._asked = time.monotonic()
        return self.endpoint

    async def listening(self) -> bool:
        if not (trouble := await self._unreachable()):
            self._patient = True
            return True
        if self._patient or time.monotonic() - self._asked < _UNREACHABLE_SECONDS:
            return False
        raise EngineError(
            f"{self.name} can't be reached ({trouble}). Check the URL, and that the server runs. "
            "To wait for one that is still starting, set startup_timeout."
        )

    async def _unreachable(self) -> str | None:
        """Say why nothing listens at the server's address, or at its proxy's."""
        proxy = self.endpoint.proxy
        address = addresses.split_url(proxy or self.name)
        port = address.port or (443 if address.scheme in ("https", "grpcs") else 80)
        try:
            async with asyncio.timeout(10):
                _, writer = await asyncio.open_connection(address.hostname, port)
        except OSError as error:
            return f"{f'the proxy {address.hostname}:{port}: ' if proxy else ''}{str(error) or 'timed out'}"
        writer.close()
        if proxy and not await self.client.healthy():
            return f"the proxy {address.hostname}:{port} gets no healthy reply from it"
        return None
