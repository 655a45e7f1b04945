"""One module an engine: its options, command line, abilities and protocol."""

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.engines.openai import OpenAICompatible
from airflow_llm_provider.engines.transformers import Transformers
from airflow_llm_provider.engines.vllm import VLLM

__all__ = ["VLLM", "Engine", "OpenAICompatible", "Transformers"]

ENGINES: dict[str, type[Engine]] = {engine.kind: engine for engine in (VLLM, Transformers, OpenAICompatible)}
