"""The task that the doctor kills. It starts an engine as any task does, says what that holds, and waits.

It reads a pickled deployment and its probes on standard input, and ends when that does. It writes one line of JSON.
"""

import importlib.util
import json
import logging
import os
import pickle
import sys
import time
from collections.abc import Sequence
from typing import IO, Any

from airflow_llm_provider.errors import ProviderError
from airflow_llm_provider.runtimes import Deployment, Replica
from airflow_llm_provider.runtimes.launched import LaunchedReplica
from airflow_llm_provider.runtimes.pool import EnginePool
from airflow_llm_provider.threads import Stop, all_of, first_of, off_loop, run_until_stopped
from airflow_llm_provider.types import Request


async def serve(deployment: Deployment, probes: Sequence[Request], doctor: IO[str]) -> None:
    pool, started = EnginePool(deployment), time.monotonic()
    try:
        first, *_ = replicas = await pool.replicas()
        for replica in replicas:
            replica.probes = probes
        nodes = await _start(first)
        await all_of(*(replica.ready() for replica in replicas if replica is first or not replica.owned))
        place = getattr(first, "place", None) if nodes else None
        seen = {"version": first.info.version, "owned": first.owned, "place": place and place.name, "nodes": nodes}
        print(json.dumps(seen | {"seconds": time.monotonic() - started}), file=doctor, flush=True)
        await first.exited()
    finally:
        await pool.close()


async def _start(replica: Replica) -> list[dict[str, Any]]:
    """Return the traces of each node's engine, with its GPUs as they were before it started."""
    if not isinstance(replica, LaunchedReplica):
        return []
    before = [await machine.call("traces", lease=replica.share) for machine in await replica.machines()]
    await replica.ready()
    gpus = {uuid: gpu for traces in before for uuid, gpu in traces["gpus"].items()}
    return [
        await one.machine.call("traces", lease=replica.share, scratch=one.scratch)
        | {"machine": one.machine.name, "before": gpus}
        for one in replica.started
    ]


async def _until_the_doctor_ends() -> None:
    await off_loop(open(0, "rb", buffering=0, closefd=False).read)  # noqa: SIM115, ASYNC230


def _read() -> tuple[Deployment, Sequence[Request]]:
    for name, file in pickle.load(sys.stdin.buffer).items():
        if not importlib.util.find_spec(name.partition(".")[0]):
            spec = importlib.util.spec_from_file_location(name, file)
            assert spec
            assert spec.loader
            sys.modules[name] = module = importlib.util.module_from_spec(spec)
            spec.loader.exec_module(module)
    deployment, probes = pickle.load(sys.stdin.buffer)
    return deployment, probes


def main() -> None:
    # Whatever a Dag file, a runtime or its children print belongs in the log.
    doctor = open(os.dup(1), "w")  # noqa: SIM115
    os.dup2(2, 1)
    deployment, probes = _read()
    logging.basicConfig(format="%(asctime)s %(levelname)-7s %(message)s", datefmt="%H:%M:%S", force=True)
    logging.getLogger("airflow_llm_provider").setLevel(logging.INFO)
    try:
        run_until_stopped(first_of(serve(deployment, probes, doctor), _until_the_doctor_ends()), Stop())
    except ProviderError as error:
        print(json.dumps({"error": str(error)}), file=doctor, flush=True)
