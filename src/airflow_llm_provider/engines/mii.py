"""DeepSpeed-MII, also called FastGen."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar, Literal

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.types import Launch, Mode, Site

_MOST_RANKS = 16


@dataclass(kw_only=True)
class MII(Engine):
    """A persistent MII deployment. ``args`` are further options of ``mii.serve``, each as ``name=JSON``.

    :param max_length: The context length: tokens of prompt and answer together.
    :param quantization: ``fp6`` keeps the weights in six bits.
    :param max_ragged_batch_size: The most tokens in one forward pass.
    :param max_ragged_sequence_count: The most requests in one forward pass.
    """

    kind = "mii"
    protocol = "mii"
    sampling = frozenset({"chat_template_kwargs", "extra_body", "max_tokens", "stop", "temperature", "top_k", "top_p"})
    accelerators = frozenset({"gpu"})
    install_hint = "pip install deepspeed-mii requests"
    # Each rank takes the next port after the balancer's. Then come torch's and ZeroMQ's.
    spare_ports = _MOST_RANKS + 2
    exposed = True
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        "port-number": None,
        "torch-dist-port": None,
        "zmq-port-number": None,
        "device-map": None,
        "tensor-parallel": "tensor_parallel",
        "replica-num": "replicas",
    }

    max_length: int | None = None
    quantization: Literal["fp6"] | None = field(default=None, metadata=CHANGES_ANSWERS)
    max_ragged_batch_size: int | None = None
    max_ragged_sequence_count: int | None = None

    def launch(self, site: Site) -> Launch:
        # MII wants no more requests than tokens in a pass, and its own default is 512 requests.
        sequences = self.max_ragged_sequence_count or min(self.max_ragged_batch_size or 512, 512)
        options = {
            "model_name_or_path": site.model,
            "revision": site.revision,
            "tokenizer": self.tokenizer,
            "deployment_name": "airflow-llm",
            "port_number": site.port,
            "torch_dist_port": site.spare_port + _MOST_RANKS,
            "zmq_port_number": site.spare_port + _MOST_RANKS + 1,
            "tensor_parallel": site.tensor_parallel,
            "device_map": {"localhost": [site.devices]} if site.devices else None,
            "max_length": self.max_length,
            "quantization_mode": self.quantization and "wf6af16",
            "inference_engine_config.state_manager.max_ragged_batch_size": self.max_ragged_batch_size,
            "inference_engine_config.state_manager.max_ragged_sequence_count": sequences,
        }
        settings = [f"{name}={json.dumps(value)}" for name, value in options.items() if value is not None]
        # As text, the launcher also runs in a container that doesn't have this package.
        launcher = Path(__file__).with_name("mii_launcher.py").read_text(encoding="utf-8")
        return Launch(
            program=["python3"],
            args=["-c", "import os; exec(os.environ.pop('MII_LAUNCHER'))", *settings, *self.args],
            env={"MII_LAUNCHER": launcher, "MII_CACHE_PATH": site.scratch, "TMPDIR": site.scratch},
        )

    def needs_tokenizer(self, mode: Mode) -> bool:
        return mode == "chat"

    def check(self) -> None:
        super().check()
        for argument in self.args:
            try:
                json.loads(argument.partition("=")[2])
            except ValueError:
                raise InvalidJob(
                    f"MII's args are options of mii.serve, each as name=JSON, and {argument!r} is not. "
                    "Write, say, profile_model_time=true. Text needs double quotes."
                ) from None
