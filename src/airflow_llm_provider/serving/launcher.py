"""What a runtime does for a replica that runs on this worker."""

from __future__ import annotations

from pathlib import Path
from typing import Protocol

from airflow_llm_provider.serving.devices import Lease
from airflow_llm_provider.serving.guarded import Orders
from airflow_llm_provider.types import Launch, Site


class Launcher(Protocol):
    """Made from the engine, the Connections and the kind of accelerator, with every check that is cheap."""

    #: The address that the engine binds.
    host: str
    #: The bytes of shared memory that the engine will have.
    shared_memory: float

    def prepare(self, model: str) -> None:
        """Do what is slow and needs no device."""

    def numbers(self, lease: Lease) -> tuple[int, ...]:
        """The numbers under which the engine will know its devices."""

    def orders(self, site: Site, launch: Launch, lease: Lease) -> Orders:
        """What the guardian is to start."""

    def listens(self, guardian: int, site: Site) -> bool:
        """Whether this engine, and no other server, has the port open."""


def xla_cache(folder: Path) -> dict[str, str]:
    """The variables with which a TPU's programs, which take minutes to compile, are kept for the next run."""
    return {"JAX_COMPILATION_CACHE_DIR": str(folder / "jax"), "VLLM_XLA_CACHE_PATH": str(folder / "vllm-xla")}
