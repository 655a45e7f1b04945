"""For people who write their own task. Connections become plain values here."""

from airflow_llm_provider.hooks.engine import EngineHook, Server
from airflow_llm_provider.hooks.storage import StorageHook

__all__ = ["EngineHook", "Server", "StorageHook"]
