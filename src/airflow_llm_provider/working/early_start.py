"""Loads the model while a source that is slow to count is being finished, if the engine is certain to be needed."""

import asyncio
import logging
from collections.abc import Sequence
from contextlib import AsyncExitStack
from typing import NoReturn

from airflow_llm_provider.checkpoint.inventory import Inventory
from airflow_llm_provider.dispatch.dispatcher import Dispatcher
from airflow_llm_provider.planning import OpenJob, deployment_for
from airflow_llm_provider.planning.identity import LoadedModel, ModelIdentity

log = logging.getLogger(__name__)


class EarlyStart:
    """:param stack: Stops the engine, if the run ends before its jobs have taken that over."""

    def __init__(self, opened: Sequence[OpenJob], loaded: LoadedModel | None, stack: AsyncExitStack) -> None:
        self._opened, self._stack = opened, stack
        self._dispatcher = loaded.dispatcher if loaded else None

    def dispatcher(self, model: ModelIdentity) -> Dispatcher:
        self._dispatcher = self._dispatcher or Dispatcher(deployment_for(self._opened, model))
        return self._dispatcher

    async def while_planning(self, opened: OpenJob, model: ModelIdentity, inventory: Inventory) -> NoReturn:
        """Run beside the planning of one job, until it is cancelled."""
        job, is_last = opened.job, opened is [one for one in self._opened if not one.upstream][-1]
        # Stored answers, the user's function or a limit could leave nothing to ask.
        has_limit = job.pause_at or job.token_budget or job.cost_budget
        in_doubt = inventory.plan or job.answer_cache or job.function or has_limit
        # Only a source whose columns are known beforehand has been checked by now.
        if opened.source.schema and is_last and not (in_doubt or model.is_remote or self._dispatcher):
            while not opened.nearly_described.is_set():
                await asyncio.sleep(0.1)
            log.info("%s is nearly counted, so the engine starts.", opened.source)
            dispatcher = await self._stack.enter_async_context(self.dispatcher(model))
            with dispatcher.open(job.limits(job.make_mode())) as queue:
                queue.warm_up()
                await asyncio.Future()
        await asyncio.Future()
        raise AssertionError
