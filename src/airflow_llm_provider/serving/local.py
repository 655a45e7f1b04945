"""A replica that runs on this worker, under a guardian."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import secrets
import shlex

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.serving import ports
from airflow_llm_provider.serving.devices import Lease
from airflow_llm_provider.serving.engine_log import EngineLog
from airflow_llm_provider.serving.guarded import Guarded, new_folder
from airflow_llm_provider.serving.launcher import Launcher
from airflow_llm_provider.serving.replica import BaseReplica
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Endpoint, Site

log = logging.getLogger(__name__)


class LocalReplica(BaseReplica):
    owned = True

    def __init__(self, name: str, engine: Engine, model: str, base: Endpoint, launcher: Launcher, lease: Lease) -> None:
        super().__init__(name, engine)
        self.endpoint = base
        self._model = model
        self._launcher = launcher
        self._lease = lease
        self._guarded: Guarded | None = None
        self._log = EngineLog(name, ())
        self._held = contextlib.ExitStack()

    async def ready(self) -> None:
        if self._guarded and not (self._guarded.running and self._client):
            await self.stop()
        await super().ready()

    async def exited(self) -> str:
        assert self._guarded
        return await self._guarded.exited()

    def last_words(self) -> str:
        return self._log.last_words()

    def end(self) -> None:
        """Begin to stop, without waiting."""
        if self._guarded:
            self._log.muted = True
            self._guarded.end()

    async def stop(self) -> None:
        self.end()
        await super().stop()  # Some engines don't exit while a connection is open.
        if self._guarded:
            await self._guarded.exited()
            self._guarded = None
        self._held.close()

    async def _start(self) -> Endpoint:
        engine, launcher, lease, folder = self.engine, self._launcher, self._lease, new_folder()
        first_port = self._held.enter_context(ports.reserve(1 + engine.spare_ports))
        port = engine.fixed_port() or first_port
        if not ports.is_free(port):
            raise EngineError(f"{self.name} can only listen on port {port}, which is taken. Stop what holds it.")
        self._site = site = Site(
            model=self._model,
            revision=self.endpoint.revision,
            host=launcher.host,
            port=port,
            spare_port=first_port + 1,
            api_key=secrets.token_hex(24),
            accelerator=lease.accelerator,
            devices=launcher.numbers(lease),
            tensor_parallel=lease.tensor_parallel,
            scratch=str(folder),
        )
        launch = engine.launch(site)
        token = {"HF_TOKEN": self.endpoint.hf_token} if self.endpoint.hf_token else {}
        launch = dataclasses.replace(launch, env={"HF_HUB_DISABLE_TELEMETRY": "1", **token, **launch.env})
        orders = launcher.orders(site, launch, lease)
        log.info("Starting %s: %s", self.name, shlex.join(orders.shown or orders.command))
        self._log = EngineLog(self.name, [site.api_key, orders.env.get("HF_TOKEN")])
        lease.sign(folder.with_suffix(".record"))
        self._guarded = Guarded(orders, folder, [lock.fd for lock in lease.locks], self._log)
        api_key = site.api_key if engine.takes_api_key else None
        self.endpoint = dataclasses.replace(self.endpoint, url=f"http://{ports.HOST}:{port}", api_key=api_key)
        return self.endpoint

    async def _listening(self) -> bool:
        assert self._guarded
        return await off_loop(self._launcher.listens, self._guarded.pid, self._site)
