"""How an operator waits for a service's batches."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from airflow.configuration import conf

from airflow_llm_provider.errors import Stopped
from airflow_llm_provider.operators.base import ProviderOperator
from airflow_llm_provider.threads import Stop, run_until_stopped

if TYPE_CHECKING:
    from airflow.sdk import Context

    from airflow_llm_provider.types import Login
    from airflow_llm_provider.working.batches.waiting import Watch

log = logging.getLogger(__name__)


class DeferringOperator(ProviderOperator):
    """:param deferrable: With ``BatchAPI``, whether to give the worker's slot back while the service works."""

    def __init__(
        self, *, deferrable: bool = conf.getboolean("operators", "default_deferrable", fallback=False), **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.deferrable = deferrable
        self._watch: Watch | None = None

    def execute_complete(self, context: Context, event: object = None) -> Any:
        """Begin again. All that the task had done is in its destinations."""
        return self.execute(context)

    async def _wait(self, watch: Watch, logins: Mapping[str, Login]) -> None:
        from airflow_llm_provider.working.batches.waiting import Waiting

        if self.deferrable:
            raise Waiting(watch)
        self._watch = watch
        await watch.wait(logins)

    @contextlib.contextmanager
    def _deferring(self, context: Context, logins: Mapping[str, Login]) -> Iterator[None]:
        from airflow_llm_provider.working.batches.waiting import Waiting

        try:
            yield
        except Waiting as waiting:
            from airflow_llm_provider.operators.trigger import BatchTrigger

            log.info("The task gives its slot back until a batch has ended. That needs a triggerer.")
            self.defer(trigger=BatchTrigger(dataclasses.asdict(waiting.watch)), method_name="execute_complete")
        except Stopped:
            if self._watch and "ti" in context:
                from airflow_llm_provider.operators.trigger import was_ended_by_hand

                if was_ended_by_hand(context["ti"]):
                    run_until_stopped(self._watch.cancel(logins), Stop())
            raise
