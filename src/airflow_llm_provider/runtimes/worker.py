"""The worker as the machine of its own task's engines."""

import contextlib
from collections.abc import AsyncIterator, Sequence
from typing import Any

from airflow_llm_provider.models.cache import cached
from airflow_llm_provider.models.stored import StoredModel
from airflow_llm_provider.models.weights import is_hub_name, is_stored
from airflow_llm_provider.runtimes.base import WORKER, Deployment
from airflow_llm_provider.runtimes.engine_log import EngineLog
from airflow_llm_provider.runtimes.host import Host, Machine
from airflow_llm_provider.runtimes.launched import LaunchedReplica, replica_names
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.local.launcher import Launcher
from airflow_llm_provider.runtimes.replica import Replica
from airflow_llm_provider.storage import normalise
from airflow_llm_provider.threads import off_loop


@contextlib.asynccontextmanager
async def worker_replicas(deployment: Deployment, installation: Installation) -> AsyncIterator[Sequence[Replica]]:
    async with contextlib.AsyncExitStack() as held:
        worker = _Worker(deployment, installation, held)
        await worker.prepare([worker])
        names = replica_names(deployment.engine.kind, len(worker.shares))
        yield [_WorkerReplica(name, worker, share) for share, name in enumerate(names)]


class _Worker(Host):
    name = WORKER

    def __init__(self, deployment: Deployment, installation: Installation, held: contextlib.AsyncExitStack) -> None:
        super().__init__(deployment, installation, deployment.engine.replicas)
        self.logs: dict[str, EngineLog] = {}
        self._held = held
        self._launcher = Launcher(installation, WORKER, held, lambda scratch, line: self.logs[scratch].add(line))

    async def fetch_model(self, machine: Machine) -> str:
        deployment, model = self.deployment, self.deployment.model
        if is_stored(model):
            stored = StoredModel(model, deployment.store_login)
            model = str(await self._held.enter_async_context(cached(stored, deployment.weights)))
        elif not is_hub_name(model):
            model = normalise(model)
        await off_loop(deployment.check_tokenizer, model)
        self.tokenizer = model
        return model

    async def call(self, function: str, /, **arguments: Any) -> Any:
        return await getattr(self._launcher, function)(**arguments)

    def stop(self, scratch: str) -> None:
        self._launcher.stop(scratch)

    async def forward(self, port: int, until: contextlib.ExitStack) -> int:
        return port


class _WorkerReplica(LaunchedReplica):
    _host: _Worker

    async def machines(self) -> Sequence[Machine]:
        return [self._host]
