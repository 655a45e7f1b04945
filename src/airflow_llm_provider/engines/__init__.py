"""One module an engine: its options, command line, abilities and protocol."""

from airflow_llm_provider.engines.azureml import AzureML
from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.engines.fastdeploy import FastDeploy
from airflow_llm_provider.engines.jetstream import JetStream
from airflow_llm_provider.engines.llamacpp import LlamaCpp
from airflow_llm_provider.engines.mii import MII
from airflow_llm_provider.engines.openai import OpenAICompatible
from airflow_llm_provider.engines.sglang import SGLang
from airflow_llm_provider.engines.tgi import TGI
from airflow_llm_provider.engines.transformers import Transformers
from airflow_llm_provider.engines.vllm import VLLM

__all__ = [
    "MII",
    "TGI",
    "VLLM",
    "AzureML",
    "Engine",
    "FastDeploy",
    "JetStream",
    "LlamaCpp",
    "OpenAICompatible",
    "SGLang",
    "Transformers",
]

ENGINES: dict[str, type[Engine]] = {
    engine.kind: engine
    for engine in (VLLM, Transformers, TGI, MII, JetStream, FastDeploy, SGLang, LlamaCpp, AzureML, OpenAICompatible)
}
