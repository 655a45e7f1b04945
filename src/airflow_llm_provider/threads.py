"""The event loop runs off the main thread, which only waits, and so is always free for a signal or a timeout.

On the main thread, asyncio can swallow the exception that Airflow's timeout raises, and the task would succeed.
"""

from __future__ import annotations

import asyncio
import contextlib
import gc
import os
import resource
import signal
import threading
import time
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Iterator
from concurrent.futures import Future, wait
from functools import partial
from queue import SimpleQueue
from types import FrameType
from typing import Any, Generic, ParamSpec, Self, TypeVar

from airflow_llm_provider.errors import Stopped

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

# Airflow sends SIGKILL 5 s after SIGTERM.
_SECONDS_AFTER_SIGTERM, _SECONDS_OTHERWISE = 4.0, 20.0
THREAD_NAME = "airflow-llm"
_interruptions: dict[Background[Any], list[Exception]] = {}


class Stop:
    """Whether the run was told to stop. Once it was, it can't end as a success."""

    def __init__(self) -> None:
        self.signum: int | None = None

    def request(self, signum: int = signal.SIGTERM) -> None:
        self.signum = self.signum or signum

    def check(self) -> None:
        if self.signum:
            raise Stopped(self.signum)

    @contextlib.contextmanager
    def on_signals(self) -> Iterator[None]:
        """Make SIGTERM raise. Airflow's own handler only calls ``on_kill``, and lets the task go on."""
        previous, pid = signal.getsignal(signal.SIGTERM), os.getpid()

        def handle(signum: int, frame: FrameType | None) -> None:
            if os.getpid() != pid:  # A fork, such as a multiprocessing pool's, inherits the handler.
                os._exit(128 + signum)
            repeated = self.signum is not None
            self.request(signum)
            if callable(previous):
                previous(signum, frame)
            if not repeated:  # A second signal must not cut the clean-up short.
                self.check()

        self.check()
        with contextlib.ExitStack() as restore:
            if threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handle)
                restore.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
            yield
        self.check()


class Loop:
    """An event loop in a thread of its own."""

    def __init__(self, stop: Stop) -> None:
        self._stop = stop
        self._deadline, self._signalled, self._cleaning_up = 0.0, False, False

    def __enter__(self) -> Self:
        import uvloop

        _allow_many_sockets()
        # Tens of thousands of waiting rows would otherwise be searched for cycles over and over.
        self._thresholds = gc.get_threshold()
        gc.set_threshold(max(100_000, self._thresholds[0]), *self._thresholds[1:])
        self._loop = uvloop.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=THREAD_NAME, daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        gc.set_threshold(*self._thresholds)
        if self._cleaning_up:
            # The process is about to end, and the guardian finishes the work. Stopping the loop would only fill the
            # end of the log with complaints about its tasks.
            self._loop.set_exception_handler(lambda *_: None)
            return
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join(0.5)
        if not self._thread.is_alive():
            self._loop.close()

    def start(self, work: Coroutine[Any, Any, T]) -> Background[T]:
        return Background(self._loop, work)

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        """Return the coroutine's result. Whatever interrupts the wait cancels the coroutine."""
        errors = _interruptions.setdefault(running := self.start(work), [])
        try:
            self._stop.check()
            while not wait([running.outcome], timeout=0.05).done:
                self._stop.check()
                if errors:
                    raise errors[0]
        except BaseException:
            self.end(running)
            raise
        finally:
            del _interruptions[running]
        return running.outcome.result()

    def end(self, work: Background[Any]) -> None:
        """Cancel a coroutine, and give it a moment to clean up. After a signal, all coroutines share one deadline."""
        work.cancel()
        if not self._signalled:
            self._signalled = self._stop.signum is not None
            self._deadline = time.monotonic() + (_SECONDS_AFTER_SIGTERM if self._stop.signum else _SECONDS_OTHERWISE)
        wait([work.outcome], timeout=max(0, self._deadline - time.monotonic()))
        self._cleaning_up |= self._signalled and not work.outcome.done()


def interrupt_runs(error: Exception) -> None:
    """Make each ``Loop.run`` that is waiting cancel its coroutine, and raise this. Any thread may call it."""
    for errors in list(_interruptions.values()):
        errors.append(error)


def run_until_stopped(work: Coroutine[Any, Any, T], stop: Stop) -> T:
    with stop.on_signals(), Loop(stop) as loop:
        return loop.run(work)


class Background(Generic[T]):
    """A coroutine on the loop. Unlike with asyncio's own future, its outcome comes only after its clean-up."""

    def __init__(self, loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> None:
        self.outcome: Future[T] = Future()
        self.cancel = asyncio.run_coroutine_threadsafe(self._report(work), loop).cancel

    async def _report(self, work: Coroutine[Any, Any, T]) -> None:
        try:
            self.outcome.set_result(await work)
        except BaseException as error:
            self.outcome.set_exception(error)


def in_thread(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> Future[T]:
    """Call it in a daemon thread. An executor's threads would hold the process until a stuck call returns."""
    outcome: Future[T] = _running()
    call = partial(function, *args, **kwargs)
    threading.Thread(target=_settle, args=(outcome, call), name=THREAD_NAME, daemon=True).start()
    return outcome


def _running() -> Future[Any]:
    outcome: Future[Any] = Future()
    outcome.set_running_or_notify_cancel()
    return outcome


def _settle(outcome: Future[T], call: Callable[[], T]) -> None:
    try:
        outcome.set_result(call())
    except BaseException as error:
        outcome.set_exception(error)


async def off_loop(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """Await a blocking call."""
    return await asyncio.wrap_future(in_thread(function, *args, **kwargs))


async def each_off_loop(items: Iterator[T]) -> AsyncGenerator[T, None]:
    """Yield a blocking iterator's items, each made only when it is asked for.

    One thread makes them all. Allocators keep a heap for each thread, and every heap would grow to the largest need.
    """
    asked: SimpleQueue[Future[T | None] | None] = SimpleQueue()

    def make() -> None:
        while outcome := asked.get():
            _settle(outcome, partial(next, items, None))

    in_thread(make)
    try:
        while True:
            asked.put(outcome := _running())
            if (item := await asyncio.wrap_future(outcome)) is None:
                return
            yield item
    finally:
        asked.put(None)


def in_parallel(function: Callable[[T], R], items: Iterable[T], width: int = 16) -> Iterator[R]:
    """Do as ``map`` does, with up to ``width`` calls under way at once."""
    calls: deque[Future[R]] = deque()
    for item in items:
        calls.append(in_thread(function, item))
        if len(calls) == width:
            yield calls.popleft().result()
    while calls:
        yield calls.popleft().result()


async def first_of(*works: Awaitable[T]) -> T:
    """Return the outcome of whichever ends first. The others are cancelled, and have ended when this returns."""
    return await _race(works, asyncio.FIRST_COMPLETED)


async def all_of(*works: Awaitable[T]) -> list[T]:
    """Return the outcomes of all. A failure cancels the others, and is raised as itself, not in a group."""
    tasks = [asyncio.ensure_future(work) for work in works]
    await _race(tasks, asyncio.FIRST_EXCEPTION)
    return [task.result() for task in tasks]


async def _race(works: Iterable[Awaitable[T]], until: str) -> T:
    tasks = [asyncio.ensure_future(work) for work in works]
    try:
        done, _ = await asyncio.wait(tasks, return_when=until)
        ended = [task for task in tasks if task in done]
        return next((task for task in ended if task.exception()), ended[0]).result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def _allow_many_sockets() -> None:
    """Raise the limit on open files. Each request in flight holds a socket, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 65_536 if hard == resource.RLIM_INFINITY else min(hard, 65_536)
    if 0 < soft < wanted:
        with contextlib.suppress(ValueError, OSError):  # macOS allows less than its hard limit says.
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
