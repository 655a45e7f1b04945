"""One client a protocol."""

from __future__ import annotations

from airflow_llm_provider.engines import Engine, FastDeploy
from airflow_llm_provider.errors import needs_extra
from airflow_llm_provider.wire.azureml import AzureMLClient
from airflow_llm_provider.wire.base import BaseClient
from airflow_llm_provider.wire.fastdeploy2 import FastDeploy2Client
from airflow_llm_provider.wire.llamacpp import LlamaCppClient
from airflow_llm_provider.wire.openai import OpenAIClient
from airflow_llm_provider.wire.sglang import SGLangClient
from airflow_llm_provider.wire.tgi import TGIClient
from airflow_llm_provider.wire.transformers import TransformersClient
from airflow_llm_provider.wire.vllm import VLLMClient

_OVER_HTTP: dict[str, type[BaseClient]] = {
    "azureml": AzureMLClient,
    "llamacpp": LlamaCppClient,
    "openai": OpenAIClient,
    "sglang": SGLangClient,
    "tgi": TGIClient,
    "transformers": TransformersClient,
    "vllm": VLLMClient,
}


def client_class(engine: Engine) -> type[BaseClient]:
    """The client for an engine's protocol, or an error that names the extra that it needs."""
    if isinstance(engine, FastDeploy) and engine.version == 2:
        return FastDeploy2Client
    if engine.protocol in _OVER_HTTP:
        return _OVER_HTTP[engine.protocol]
    with needs_extra("grpc", type(engine).__name__):
        from airflow_llm_provider.wire.fastdeploy import FastDeployClient
        from airflow_llm_provider.wire.jetstream import JetStreamClient
        from airflow_llm_provider.wire.mii import MIIClient
    over_grpc: dict[str, type[BaseClient]] = {
        "fastdeploy": FastDeployClient,
        "jetstream": JetStreamClient,
        "mii": MIIClient,
    }
    return over_grpc[engine.protocol]
