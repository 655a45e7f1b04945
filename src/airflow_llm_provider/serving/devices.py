"""Which accelerators each replica gets."""

from __future__ import annotations

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.types import Accelerator


@dataclass(frozen=True)
class Lease:
    """One replica's devices, and the descriptors of the locks on them."""

    accelerator: Accelerator
    devices: tuple[int, ...]
    tensor_parallel: int
    locks: tuple[int, ...]


@contextlib.asynccontextmanager
async def lease_devices(engine: Engine) -> AsyncIterator[list[Lease]]:
    """A lease for each replica."""
    tensor_parallel = 1 if engine.tensor_parallel == "auto" else engine.tensor_parallel
    yield [Lease("cpu", (), tensor_parallel, ())] * (1 if engine.replicas == "auto" else engine.replicas)
