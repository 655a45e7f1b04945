"""The program on the far side. It does as its task says, and ends itself and its engines when the task falls silent."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import getpass
import logging
import os
import resource
import signal
import socket
import tempfile
import time
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from airflow_llm_provider.models.cache import cached
from airflow_llm_provider.models.signed import SignedModel
from airflow_llm_provider.runtimes.far.link import Link
from airflow_llm_provider.runtimes.far.peers import Door
from airflow_llm_provider.runtimes.far.tls import Secured, pinned
from airflow_llm_provider.runtimes.local.installation import Installation
from airflow_llm_provider.runtimes.local.launcher import Launcher
from airflow_llm_provider.runtimes.local.state import HOST
from airflow_llm_provider.runtimes.local.traces import clear, what_is_left
from airflow_llm_provider.threads import first_of, off_loop

# GKE mounts the GPU's driver here, and leaves it to the image to look.
_DRIVER = "/usr/local/nvidia/lib64"


def main(settings: Mapping[str, Any]) -> int:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):  # Each request in flight holds a socket here and in the engine.
        resource.setrlimit(resource.RLIMIT_NOFILE, (65_536 if most < 0 else min(most, 65_536), most))
    try:
        listener = _listen(settings["port"], everywhere=settings["everywhere"])
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            return os.EX_TEMPFAIL
        raise
    if settings["detach"]:
        _detach(Path(settings["folder"]))
    tempfile.tempdir = settings["folder"]
    asyncio.run(Agent(settings).run(listener))
    if settings["detach"]:  # No cluster will end a `docker pull` that is still running. The group is our own.
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        os.killpg(os.getpid(), signal.SIGTERM)
    return 0


def _complete_environment(folder: Path) -> None:
    """Supply what a pod may lack: a home and a name for a user whom its image doesn't know, and GKE's driver."""
    if os.environ.get("HOME", "/") == "/" or not os.access(os.environ["HOME"], os.X_OK):
        (folder / "home").mkdir()
        os.environ["HOME"] = str(folder / "home")
    try:
        getpass.getuser()
    except (KeyError, OSError):
        os.environ["USER"] = "airflow-llm"
    if os.path.isdir(_DRIVER):
        os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, [os.environ.get("LD_LIBRARY_PATH"), _DRIVER]))


def _listen(port: int, *, everywhere: bool) -> socket.socket:
    if everywhere and socket.has_dualstack_ipv6():
        return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
    return socket.create_server(("" if everywhere else HOST, port))


def _detach(folder: Path) -> None:
    """Leave the login that started us, so that the engine outlasts a broken connection."""
    if pid := os.fork():
        (folder / "pid").write_text(str(pid))
        os._exit(0)
    os.setsid()
    for descriptor in range(3):
        os.dup2(os.open(os.devnull, os.O_RDWR), descriptor)


class Agent:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._settings = settings
        self._held = contextlib.AsyncExitStack()
        self._handlers: dict[str, Any] = {"install": self.install, "fetch": self.fetch, "idle": asyncio.Event().wait}
        door = Door()
        self._handlers |= {"open_door": door.open, "knock": door.knock, "close_door": door.close, "ping": bool}
        self._handlers["what_is_left"] = lambda traces: off_loop(what_is_left, traces)
        self._handlers["clear"] = lambda traces: off_loop(clear, traces)
        self._link = Link(self._handlers, as_agent=True)
        self._launcher: Launcher | None = None
        self._context = pinned(settings["own"], settings["theirs"], as_agent=True)
        self._carrying: asyncio.Task[None] | None = None

    async def run(self, listener: socket.socket) -> None:
        self._loop, signalled = asyncio.get_running_loop(), asyncio.Event()
        for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            self._loop.add_signal_handler(signum, signalled.set)
        logging.basicConfig(level=logging.INFO, handlers=[_ToTheTask(self)])
        server = await asyncio.start_server(self._connected, sock=listener)
        async with self._held:
            await first_of(self._until_abandoned(), signalled.wait())
            # Before the engine's connections break, so that no row is blamed for that.
            self._link.tell("leaving")
            if self._launcher:
                await self._launcher.close()
            self._link.close()
        server.close()

    def install(self, installation: dict[str, Any], task: dict[str, str]) -> None:
        """This is the task's first call. The runtime's variables also say where our own folders and Docker are."""
        _complete_environment(Path(self._settings["folder"]))
        os.environ.update({**task, **installation["env"]})
        output = partial(self._tell, "output")
        self._launcher = Launcher(Installation(**installation), socket.gethostname(), self._held, output)
        self._handlers |= {name: getattr(self._launcher, name) for name in vars(Launcher) if not name.startswith("_")}

    async def fetch(self, url: str, weights: str, sizes: dict[str, int]) -> str:
        """Fetch a model from object storage into this machine's cache, and return its folder."""

        def sign(name: str) -> Any:
            return asyncio.run_coroutine_threadsafe(self._link.call("sign", name=name), self._loop).result()

        return str(await self._held.enter_async_context(cached(SignedModel(url, sizes, sign), weights)))

    def _tell(self, function: str, **arguments: Any) -> None:
        """Send a line for the log, from any thread."""
        if not self._link.congested:
            with contextlib.suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(lambda: self._link.tell(function, **arguments))

    async def _until_abandoned(self) -> bool:
        stop = os.path.join(self._settings["folder"], "stop")
        while time.monotonic() - self._link.heard_at < self._settings["orphan_timeout"]:
            if os.access(stop, os.F_OK):
                break
            await asyncio.sleep(0.1)
        return True

    async def _connected(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        # On Python 3.10, asyncio has a TimeoutError of its own.
        with contextlib.suppress(OSError, asyncio.exceptions.TimeoutError), contextlib.closing(writer):
            await asyncio.wait_for((secured := Secured(reader, writer, self._context)).shake_hands(), 10)
            while self._carrying and not self._carrying.done():  # The task has given that connection up.
                self._carrying.cancel()
                await asyncio.wait([self._carrying])
            self._carrying = asyncio.current_task()
            with contextlib.suppress(asyncio.CancelledError):
                await self._link.carry(secured, secured, self._settings["orphan_timeout"])


class _ToTheTask(logging.Handler):
    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._agent = agent

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != "asyncio":
            self._agent._tell("log", level=record.levelno, message=record.getMessage())
