"""The interface of a cluster or host that grants places."""

import asyncio
import contextlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_llm_provider.errors import EngineError, InvalidJob
from airflow_llm_provider.runtimes.base import Deployment
from airflow_llm_provider.runtimes.far.tls import Reader, Writer

#: A way to an agent's port. It raises ``OSError`` or ``Unreachable`` where it doesn't lead there.
Route = Callable[[], AbstractAsyncContextManager[tuple[Reader, Writer]]]


class Unreachable(EngineError):
    """The site doesn't answer just now."""


class NoPython(InvalidJob):
    """The machine can't run the agent."""


class Full(Unreachable):
    """The site takes no further request for a place until others have ended."""


class Partial(EngineError):
    """The site has had room for only some of a place's nodes, for too long."""


class Forbidden(Unreachable):
    """The last of a place's routes is closed to this task."""


@dataclass(frozen=True)
class Whereabouts:
    """Where one node of a place runs."""

    #: The machine, by the name under which its site knows it.
    machine: str
    #: The name or address by which the site's other machines know the node.
    address: str
    #: The best first, each under the words that describe it, such as "through the API server".
    routes: Mapping[str, Route]


@dataclass(frozen=True)
class Pending:
    reason: str
    #: How many of its nodes have their accelerators already, as a pod does while its image is pulled.
    holding: int = 0
    #: Those of its nodes that run already, by their ranks.
    running: Mapping[int, Whereabouts] = field(default_factory=dict)


@dataclass(frozen=True)
class Running:
    #: All its nodes, by their ranks.
    running: Mapping[int, Whereabouts]


@dataclass(frozen=True)
class Ended:
    #: What happened to the place, as in "was evicted".
    reason: str
    #: Whether that was none of the engine's doing, so that another place will do.
    preempted: bool
    #: What to change, if the same would happen to each place whose engine hasn't answered by then.
    advice: str = ""


class Site(ABC):
    """A site is pickled for the remover before it is used. It contacts nothing until then, and holds no connection."""

    #: What a place is called here.
    noun: ClassVar[str]
    #: What it means that the agent got SIGTERM, where ``status`` can't tell yet.
    signalled: ClassVar[str] = "was told to stop"
    #: Whether no cluster manages it. Its agent then leaves the login that starts it, listens on loopback alone, and
    #: finds the devices itself.
    is_host: ClassVar[bool] = False
    #: The folder in which the agent unpacks itself.
    folder: ClassVar[str] = "/tmp"
    #: The agent's port, where each place has a network of its own.
    port: int | None = None
    #: How many machines each place has. They are granted, lost and given back together.
    nodes = 1

    async def check(self) -> None:  # noqa: B027
        """Refuse what can never work, such as a missing permission."""

    def expect_model(self, deployment: Deployment, size: int | None) -> None:  # noqa: B027
        """Hear how large a model from object storage is, before any place is asked for. This may block."""

    @abstractmethod
    async def submit(self, name: str, program: str, port: int) -> str:
        """Ask for a place that runs the Python program on each node, and return what the log is to call it."""

    @abstractmethod
    async def status(self, name: str) -> Pending | Running | Ended:
        """Say how the place is doing, or raise if it can never run."""

    async def refuse_open(self, node: Whereabouts, address: str, port: int) -> None:  # noqa: B027
        """Refuse a place whose port for other nodes was to be closed to everyone else, and isn't."""

    @abstractmethod
    async def remove(self, name: str) -> None:
        """Remove the place, if it exists, and return once it is gone. This needs nothing from ``submit``."""

    @abstractmethod
    async def remains(self, name: str) -> bool:
        """Say whether anything of the place is left. This needs nothing from ``submit``."""

    async def close(self) -> None:  # noqa: B027
        """Close the site's connections."""


@contextlib.asynccontextmanager
async def directly(host: str, port: int) -> AsyncIterator[tuple[Reader, Writer]]:
    """The route to an address that the worker can reach by itself."""
    reader, writer = await asyncio.wait_for(asyncio.open_connection(host, port), 2)
    with contextlib.closing(writer):
        yield reader, writer
