"""What every protocol's client does."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.types import About, Answer, Endpoint, Load, Request


class BaseClient(ABC):
    """Speaks to one replica. It is made on the event loop, before the engine listens, and again after a restart.

    A client has no deadlines for rows, no retries and no limit of its own: the dispatcher decides those, and cancels.
    """

    def __init__(self, engine: Engine, endpoint: Endpoint) -> None:
        self.engine = engine
        self.endpoint = endpoint
        #: Rises with each streamed chunk, which shows that a slow engine still works.
        self.chunks = 0

    @abstractmethod
    async def send(self, request: Request) -> Answer:
        """Answer one request, or raise ``RowFailed``, ``Overloaded`` or ``EngineRefused``."""

    @abstractmethod
    async def healthy(self) -> bool:
        """False if the engine doesn't listen, or says that it is loading or broken. A busy engine is healthy."""

    @abstractmethod
    async def close(self) -> None:
        """Close the connections."""

    async def about(self) -> About:
        """Called once the engine is healthy and before the first ``send``: the place to learn its limits."""
        return About()

    async def load(self) -> Load | None:
        """Its gauges, or None where it has none or they can't be read just now."""
        return None

    async def probe(self) -> None:
        """Make the smallest real request."""
        await self.send(Request("completion", "Hello", {"max_tokens": 1, "temperature": 0}))

    async def embed(self, requests: Sequence[Request]) -> list[Answer]:
        """Answer several ``embedding`` requests in one call. For engines with that mode."""
        raise NotImplementedError

    async def count_tokens(self, request: Request) -> int:
        """The prompt's length as the engine counts it. For engines with ``truncate_column``."""
        raise NotImplementedError
