"""The ``BatchAPI`` runtime, which sends a job through a hosted service's batch API."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import ClassVar

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes.base import Deployment, Servable
from airflow_llm_provider.runtimes.remote import Remote


@dataclass(kw_only=True)
class BatchAPI(Remote):
    """Use the batch API of OpenAI, Azure OpenAI or Anthropic, which takes up to a day and charges half.

    It takes ``Remote``'s options. A preview, an estimate and ``generate`` can't wait, and ask as ``Remote`` does.

    :param poll_seconds: How often to ask the service how far its batches are.
    :param queued_tokens: The most prompt tokens that the account may have queued. By default its refusals tell.
    """

    kind: ClassVar[str] = "batch"

    poll_seconds: float = 60
    queued_tokens: int | None = None

    def check(self, engine: Servable) -> None:
        if engine.kind not in ("openai", "anthropic"):
            raise InvalidJob(f"{engine.name} has no batch API. Use OpenAICompatible or Anthropic, or another runtime.")
        if not (self.url or self.conn_id) or self._given_urls()[1:]:
            raise InvalidJob("A BatchAPI runtime needs one url, or a conn_id.")
        if any(self.rate_limits()):
            raise InvalidJob("A batch API has no limits per minute. Leave them out, or set queued_tokens.")
        for name in ("poll_seconds", "queued_tokens"):
            if (number := getattr(self, name)) is not None and not 0 < number < math.inf:
                raise InvalidJob(f"A BatchAPI's {name} is {number:g}, and must be above 0.")
        super().check(engine)

    def check_work(self, mode: str, *, has_steps: bool) -> None:
        """Refuse a job that batches can't serve."""
        if has_steps:
            raise InvalidJob("Each call of a steps function would wait up to a day for its batch. Use Remote for it.")
        if mode not in ("chat", "completion", "embedding"):
            raise InvalidJob(f"A batch API takes no {mode} requests. Use Remote for them.")

    def describe(self, deployment: Deployment) -> str:
        return f"{deployment.engine.kind}, through the batch API at {self.url or f'the Connection {self.conn_id}'}"
