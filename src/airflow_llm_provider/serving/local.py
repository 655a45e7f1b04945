"""A replica that runs on this worker, under a guardian."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import secrets
import shlex

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import EngineError
from airflow_llm_provider.runtimes import Process
from airflow_llm_provider.serving import ports, process
from airflow_llm_provider.serving.devices import Lease
from airflow_llm_provider.serving.engine_log import EngineLog
from airflow_llm_provider.serving.guarded import Guarded, new_folder
from airflow_llm_provider.serving.replica import BaseReplica
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Endpoint, Site

log = logging.getLogger(__name__)


class LocalReplica(BaseReplica):
    owned = True

    def __init__(self, name: str, engine: Engine, model: str, base: Endpoint, lease: Lease) -> None:
        super().__init__(name, engine)
        self.endpoint = base
        self._model = model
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
            self._guarded.end()

    async def stop(self) -> None:
        self.end()
        await super().stop()  # Some engines don't exit while a connection is open.
        if self._guarded:
            await self._guarded.exited()
            self._guarded = None
        self._held.close()

    async def _start(self) -> Endpoint:
        engine, runtime, folder = self.engine, self.engine.runtime, new_folder()
        first_port = self._held.enter_context(ports.reserve(1 + engine.spare_ports))
        self._port = engine.fixed_port() or first_port
        if not ports.is_free(self._port):
            raise EngineError(f"{self.name} can only listen on port {self._port}, which is taken. Stop what holds it.")
        site = Site(
            model=self._model,
            revision=self.endpoint.revision,
            host=ports.HOST,
            port=self._port,
            spare_port=first_port + 1,
            api_key=secrets.token_hex(24),
            accelerator=self._lease.accelerator,
            devices=self._lease.devices,
            tensor_parallel=self._lease.tensor_parallel,
            scratch=str(folder),
        )
        launch = engine.launch(site)
        token = {"HF_TOKEN": self.endpoint.hf_token} if self.endpoint.hf_token else {}
        launch = dataclasses.replace(launch, env={"HF_HUB_DISABLE_TELEMETRY": "1", **token, **launch.env})
        assert isinstance(runtime, Process)
        orders = process.orders(engine, runtime, launch)
        log.info("Starting %s: %s", self.name, shlex.join(orders.command))
        self._log = EngineLog(self.name, [site.api_key, orders.env.get("HF_TOKEN")])
        self._guarded = Guarded(orders, folder, self._lease.locks, self._log)
        api_key = site.api_key if engine.takes_api_key else None
        self.endpoint = dataclasses.replace(self.endpoint, url=f"http://{ports.HOST}:{self._port}", api_key=api_key)
        return self.endpoint

    async def _listening(self) -> bool:
        assert self._guarded
        return await off_loop(ports.listens, self._guarded.pid, self._port)
