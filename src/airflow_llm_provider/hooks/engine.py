"""An engine, for people who write their own task. Dag files import this, so the heavy parts load only when used."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from airflow.sdk import BaseHook

from airflow_llm_provider.errors import InvalidJob, Paused
from airflow_llm_provider.hooks.connections import logins
from airflow_llm_provider.hooks.runs import current_run, for_airflow
from airflow_llm_provider.threads import Loop, Stop, off_loop, run_until_stopped

if TYPE_CHECKING:
    from airflow_llm_provider.dispatch.dispatcher import Dispatcher
    from airflow_llm_provider.engines import Engine
    from airflow_llm_provider.job import InferenceOptions
    from airflow_llm_provider.planning.identity import LoadedModel
    from airflow_llm_provider.runtimes import Replica
    from airflow_llm_provider.types import Answer, Message


class EngineHook(BaseHook):
    """Starts an engine, and always stops it.

    :param engine: Such as ``VLLM(model=...)``.
    """

    def __init__(self, engine: Engine | Mapping[str, Any]) -> None:
        super().__init__()
        self.engine = engine

    @contextlib.contextmanager
    def serve(self) -> Iterator[Server]:
        """Give a ready server, which is stopped when the block ends. Inside the block, a SIGTERM raises."""
        from airflow_llm_provider.dispatch.dispatcher import Dispatcher
        from airflow_llm_provider.job import parse_engine
        from airflow_llm_provider.planning.identity import LoadedModel, local_stamps
        from airflow_llm_provider.runtimes import Deployment

        engine, stop = parse_engine(self.engine), Stop()
        found = logins(engine.conn_ids())
        with stop.on_signals(), Loop(stop) as loop:
            weights = loop.run(off_loop(engine.runtime.identify, Deployment(engine, found)))
            dispatcher = Dispatcher(Deployment(engine, found, weights))
            loaded = LoadedModel(dispatcher, local_stamps(engine))
            holding = loop.start(_hold(dispatcher, stop))
            try:
                yield Server(loop, loaded, loop.run(dispatcher.pool.start()))
            finally:
                loop.end(holding)

    def generate(self, prompts: Iterable[str | list[Message]], **options: Any) -> list[Answer]:
        """Start the engine, do as ``Server.generate`` does, and stop it."""
        _generate_options(self.engine, prompts, options)
        with self.serve() as server:
            return server.generate(prompts, **options)

    def run(self, **arguments: Any) -> Any:
        """Run a whole job, which takes ``BatchInferenceOperator``'s arguments, and return its summary."""
        return _run(self.engine, arguments, lambda work: run_until_stopped(work, Stop()))


class Server:
    """A loaded model, from ``EngineHook.serve``."""

    def __init__(self, loop: Loop, loaded: LoadedModel, replica: Replica) -> None:
        self._loop, self._loaded, self._replica = loop, loaded, replica

    @property
    def url(self) -> str:
        """The server's root. OpenAI's routes are below ``/v1``. A restart changes it, and the key."""
        return self._replica.endpoint.url

    @property
    def api_key(self) -> str | None:
        return self._replica.endpoint.api_key

    @property
    def model(self) -> str:
        return self._replica.engine.served_name(launched=self._replica.endpoint.launched)

    def generate(self, prompts: Iterable[str | list[Message]], **options: Any) -> list[Answer]:
        """Return one answer for each text or list of messages, in order. A failed one has its ``error`` set.

        :param options: ``sampling``, ``system``, ``mode``, ``query``, ``response_schema``, and a job's limits.
        """
        from airflow_llm_provider.run import generate

        checked = _generate_options(self._replica.engine, prompts, options)
        return self._loop.run(generate(self._loaded.dispatcher, checked, list(prompts)))

    def run(self, **arguments: Any) -> Any:
        """Run a whole job on the loaded model, and return its summary."""
        return _run(self._replica.engine, arguments, self._loop.run, self._loaded)


async def _hold(dispatcher: Dispatcher, stop: Stop) -> None:
    """Stop the engine at a SIGTERM, even if the user's code swallows the exception."""
    async with dispatcher:
        while not stop.signum:
            await asyncio.sleep(0.1)
        dispatcher.release()
        await asyncio.Future()  # The block's end cancels this, and must not cut the wait for the engine short.


def _run(
    engine: object, arguments: dict[str, Any], wait_for: Callable[[Any], Any], loaded: LoadedModel | None = None
) -> Any:
    from airflow_llm_provider.job import parse_jobs, shaped
    from airflow_llm_provider.run import run

    if "engine" in arguments:
        raise InvalidJob("The hook has its engine already. Leave engine out of run's arguments.")
    jobs = parse_jobs({**arguments, "engine": engine})
    found = logins(conn_id for job in jobs for conn_id in job.conn_ids())
    try:
        return shaped(arguments.get("jobs"), wait_for(run(jobs, found, loaded, info=current_run())))
    except Paused as paused:
        raise for_airflow(paused, jobs[0].on_pause, shaped(arguments.get("jobs"), paused.summary)) from None


def _generate_options(engine: object, prompts: object, options: dict[str, Any]) -> InferenceOptions:
    from airflow_llm_provider.job import InferenceOptions, Mark
    from airflow_llm_provider.options import check_keys

    if isinstance(prompts, str):
        raise InvalidJob("generate takes a list of prompts. For one, write generate([prompt]).")
    check_keys(options, InferenceOptions.marked(Mark.GENERATE), "generate call")
    return InferenceOptions.parse({**options, "engine": engine})
