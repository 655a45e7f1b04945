"""The trigger with which a task waits for its batches."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

from airflow_llm_provider.hooks.connections import logins
from airflow_llm_provider.types import Login
from airflow_llm_provider.working.batches.waiting import Watch

# The event loop keeps only weak references to its tasks.
_cancelling: set[asyncio.Task[None]] = set()


class BatchTrigger(BaseTrigger):
    """Fires when one of a task's batches has ended. It holds the id of a Connection, and looks the key up itself.

    :param watch: The fields of a ``Watch``.
    """

    def __init__(self, watch: dict[str, Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.watch = watch

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {"watch": self.watch}

    async def run(self) -> AsyncIterator[TriggerEvent]:
        await Watch(**self.watch).wait(await self._logins())
        yield TriggerEvent({})

    async def on_kill(self) -> None:
        """Airflow calls this, from 3.3 on, when a person has cleared the task or has given it a state."""
        # The triggerer cancels this coroutine too within a second or so, which must not cut the work short.
        _cancelling.add(work := asyncio.create_task(self._cancel_if_ended()))
        work.add_done_callback(_cancelling.discard)
        await asyncio.shield(work)

    async def _cancel_if_ended(self) -> None:
        if await sync_to_async(was_ended_by_hand)(self.task_instance):
            await Watch(**self.watch).cancel(await self._logins())

    async def _logins(self) -> dict[str, Login]:
        return await sync_to_async(logins)(Watch(**self.watch).conn_ids())


def was_ended_by_hand(ti: Any) -> bool:
    """Say whether a task that was stopped will stay so. One that was cleared or evicted takes its batches up again."""
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    index = -1 if ti.map_index is None else ti.map_index
    states = RuntimeTaskInstance.get_task_states(ti.dag_id, index, task_ids=[ti.task_id], run_ids=[ti.run_id])
    return not {"failed", "success", "skipped"}.isdisjoint(states.get(ti.run_id, {}).values())
