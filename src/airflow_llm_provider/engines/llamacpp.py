"""llama.cpp's server."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import ClassVar

from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine, flags
from airflow_llm_provider.engines.openai import OPEN_SAMPLING, OPENAI_SAMPLING
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes import Docker, Remote
from airflow_llm_provider.types import Accelerator, Launch, Site


@dataclass(kw_only=True)
class LlamaCpp(Engine):
    """``llama-server``. ``model`` is a GGUF file, a folder that holds one, or a repository of them on the Hub.

    :param file: The GGUF file within the folder or the repository.
    :param context_length: Tokens of prompt and answer together, for each request.
    :param slots: The most requests that it works on at once.
    :param embeddings: Serve embeddings, and nothing else.
    """

    kind = "llamacpp"
    protocol = "llamacpp"
    modes = frozenset({"chat", "completion", "embedding"})
    sampling = (OPENAI_SAMPLING | OPEN_SAMPLING) - {"reasoning_effort"}
    features = frozenset({"response_schema", "truncate_column", "image_columns"})
    images: ClassVar[Mapping[Accelerator, str]] = {
        "gpu": "ghcr.io/ggml-org/llama.cpp:server-cuda",
        "cpu": "ghcr.io/ggml-org/llama.cpp:server",
    }
    install_hint = "install llama.cpp with conda or Homebrew, or use runtime=Docker()"
    takes_api_key = True
    reserved_flags: ClassVar[Mapping[str, str | None]] = {
        **Engine.reserved_flags,
        **dict.fromkeys(("-m", "--model"), "model"),
        **dict.fromkeys(("-c", "--ctx-size"), "context_length"),
        **dict.fromkeys(("-np", "--parallel"), "slots"),
    }

    file: str | None = field(default=None, metadata=CHANGES_ANSWERS)
    context_length: int = 4096
    slots: int = 8
    embeddings: bool = False

    def launch(self, site: Site) -> Launch:
        weights: dict[str, object] = {"--hf-repo": site.model, "--hf-file": self.file}
        if os.path.isabs(site.model) or os.path.exists(site.model):
            weights = {"--model": os.path.join(site.model, self.file) if self.file else site.model}
        # An input to embed must fit into one step.
        step = self.context_length if self.embeddings else None
        options = {
            **weights,
            "--host": site.host,
            "--port": site.port,
            # It divides the context among the slots.
            "--ctx-size": self.context_length * self.slots,
            "--parallel": self.slots,
            # A waiting request holds a thread too, and without one its gauges don't count it.
            "--threads-http": 4 * self.slots + 32,
            "--embeddings": self.embeddings,
            "--batch-size": step,
            "--ubatch-size": step,
            "--metrics": True,
        }
        # The makers' images keep it off PATH.
        official = isinstance(self.runtime, Docker) and "ggml-org/" in (self.runtime.image or self.images["cpu"])
        return Launch(
            program=["/app/llama-server" if official else "llama-server"],
            args=[*flags(options), *self.args],
            env={"LLAMA_API_KEY": site.api_key},
        )

    def check(self) -> None:
        super().check()
        if ignored := sorted(self.chosen().keys() & {"revision", "tokenizer"}):
            raise InvalidJob(f"LlamaCpp would ignore {', '.join(ignored)}. Leave that out, and name a GGUF file.")
        if "--context-shift" in self.args:
            raise InvalidJob("With --context-shift, llama.cpp would drop part of a prompt unsaid. Leave it out.")
        in_folder = os.path.isdir(self.model) or "://" in str(self.model)
        if in_folder and not self.file and not isinstance(self.runtime, Remote):
            raise InvalidJob(f"{self.model} is a folder. Name the GGUF file in it with LlamaCpp(file=...).")
