"""Gets a model in object storage to the far side. The worker fetches at most its tokenizer, for the client."""

import contextlib
import dataclasses
from typing import Any

from airflow_llm_provider.models.cache import cached
from airflow_llm_provider.models.stored import StoredModel
from airflow_llm_provider.models.weights import is_stored
from airflow_llm_provider.runtimes.base import Deployment
from airflow_llm_provider.runtimes.far.link import Link
from airflow_llm_provider.threads import off_loop

_SIGNED_SECONDS = 900


class FarModel:
    def __init__(self, deployment: Deployment) -> None:
        self.deployment = deployment
        self._stored = StoredModel(deployment.model, deployment.store_login) if is_stored(deployment.model) else None
        #: The worker's copy of a stored model's tokenizer.
        self.tokenizer: str | None = None
        #: The bytes of a stored model.
        self.size: int | None = None

    async def check(self, held: contextlib.AsyncExitStack) -> None:
        """Do all that can fail before an accelerator is paid for."""
        engine = self.deployment.engine
        if self._stored:
            self._weights = await off_loop(self._stored.version, self.deployment.weights)
            self._sizes = await off_loop(self._stored.sizes, self._weights)
            self.size = sum(self._sizes.values())
            await self.sign(next(iter(self._sizes)))
            if not engine.tokenizer and any(map(engine.needs_tokenizer, engine.modes)):
                from airflow_llm_provider.models.tokenizer import FILES  # It is slow to import, and seldom needed.

                part = StoredModel(self._stored.url, self.deployment.store_login, only=FILES)
                self.tokenizer = str(await held.enter_async_context(cached(part, None)))
        await off_loop(self.deployment.check_tokenizer, self.tokenizer)

    async def sign(self, name: str) -> dict[str, Any]:
        assert self._stored
        return dataclasses.asdict(await off_loop(self._stored.sign, name, _SIGNED_SECONDS))

    async def deliver(self, link: Link) -> str:
        """Return the model as the engine is to be given it: a name on the Hub, or a path on the far side."""
        if not self._stored:
            return self.deployment.model
        return str(await link.call("fetch", url=self._stored.url, weights=self._weights, sizes=self._sizes))
