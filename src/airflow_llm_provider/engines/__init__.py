"""The engines. Each has one file or folder, which holds its options, its command line and its client."""

from airflow_llm_provider.engines.anthropic import Anthropic
from airflow_llm_provider.engines.azureml import AzureML
from airflow_llm_provider.engines.base import CHANGES_ANSWERS, Engine
from airflow_llm_provider.engines.fastdeploy import FastDeploy
from airflow_llm_provider.engines.jetstream import JetStream
from airflow_llm_provider.engines.llamacpp import LlamaCpp
from airflow_llm_provider.engines.mii import MII
from airflow_llm_provider.engines.openai import OpenAICompatible
from airflow_llm_provider.engines.sglang import SGLang
from airflow_llm_provider.engines.tgi import TGI
from airflow_llm_provider.engines.transformers import Transformers
from airflow_llm_provider.engines.vllm import VLLM
from airflow_llm_provider.protocols.http import HttpClient

__all__ = [
    "CHANGES_ANSWERS",
    "MII",
    "TGI",
    "VLLM",
    "Anthropic",
    "AzureML",
    "Engine",
    "FastDeploy",
    "HttpClient",
    "JetStream",
    "LlamaCpp",
    "OpenAICompatible",
    "SGLang",
    "Transformers",
]

ENGINES: dict[str, type[Engine]] = {
    engine.kind: engine
    for engine in (
        *(VLLM, Transformers, TGI, MII, JetStream, FastDeploy, SGLang, LlamaCpp),
        *(AzureML, OpenAICompatible, Anthropic),
    )
}
