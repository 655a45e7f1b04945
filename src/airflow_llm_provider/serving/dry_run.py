"""What would be started, for ``airflow-llm check``. Nothing is leased, started or contacted."""

from __future__ import annotations

import shlex

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.runtimes import Docker, Remote
from airflow_llm_provider.serving.ports import HOST
from airflow_llm_provider.types import Site


def describe_launch(engine: Engine) -> str:
    runtime = engine.runtime
    if isinstance(runtime, Remote):
        return f"{engine.kind}, running already at {runtime.url or f'the Connection {runtime.conn_id}'}"
    launch = engine.launch(sample_site(engine))
    words = [word if "\n" not in word else "..." for word in (*(runtime.command or launch.program), *launch.args)]
    where = f"in the image {runtime.image or 'of its makers'}" if isinstance(runtime, Docker) else "as a process"
    return f"{shlex.join(words)}\n  {where}. The port and the devices are chosen at the start."


def sample_site(engine: Engine) -> Site:
    devices = 1 if engine.tensor_parallel == "auto" else engine.tensor_parallel
    return Site(
        model=str(engine.model),
        revision=engine.revision,
        host=HOST,
        port=engine.fixed_port() or 20_000,
        spare_port=20_001,
        api_key="",
        accelerator="gpu" if "gpu" in engine.accelerators else "tpu",
        devices=tuple(range(devices)),
        tensor_parallel=devices,
        scratch="SCRATCH",
    )
