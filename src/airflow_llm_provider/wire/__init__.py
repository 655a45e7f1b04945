"""One client a protocol."""

from __future__ import annotations

from collections.abc import Callable

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.wire.base import BaseClient


def _openai() -> type[BaseClient]:
    from airflow_llm_provider.wire.openai import OpenAIClient

    return OpenAIClient


def _vllm() -> type[BaseClient]:
    from airflow_llm_provider.wire.vllm import VLLMClient

    return VLLMClient


def _transformers() -> type[BaseClient]:
    from airflow_llm_provider.wire.transformers import TransformersClient

    return TransformersClient


# Each is imported when it is asked for, because some need an extra.
_CLIENTS: dict[str, Callable[[], type[BaseClient]]] = {"openai": _openai, "vllm": _vllm, "transformers": _transformers}


def client_class(engine: Engine) -> type[BaseClient]:
    """The client for an engine's protocol."""
    return _CLIENTS[engine.protocol]()
