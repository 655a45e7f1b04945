"""An engine's Prometheus page as a ``Load``."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_llm_provider.types import Load
from airflow_llm_provider.wire.http import gauges


@dataclass(frozen=True, kw_only=True)
class Gauges:
    """The names that one engine gives to the fields of ``Load``."""

    running: str
    waiting: str
    tokens: tuple[str, ...]
    cache_usage: str | None = None

    def read(self, page: bytes | None) -> Load | None:
        found = gauges(page or b"", tuple(filter(None, (self.running, self.waiting, self.cache_usage, *self.tokens))))
        if self.running not in found:
            return None
        return Load(
            running=int(found[self.running]),
            waiting=int(found.get(self.waiting, 0)),
            cache_usage=found.get(self.cache_usage or ""),
            tokens=sum(found.get(name, 0) for name in self.tokens),
        )
