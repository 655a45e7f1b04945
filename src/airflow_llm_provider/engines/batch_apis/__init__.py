"""The clients of the services' batch APIs. They make a request's body, and read its reply, as the live clients do."""

import contextlib
from collections.abc import AsyncIterator, Mapping

from airflow_llm_provider.engines.base import Engine
from airflow_llm_provider.engines.batch_apis.anthropic import AnthropicBatches
from airflow_llm_provider.engines.batch_apis.base import BatchService
from airflow_llm_provider.engines.batch_apis.openai import OpenAIBatches
from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.runtimes import Deployment
from airflow_llm_provider.types import Login


@contextlib.asynccontextmanager
async def connect(engine: Engine, logins: Mapping[str, Login]) -> AsyncIterator[BatchService]:
    """Give the client for the service that the engine's runtime names."""
    async with engine.runtime.replicas(Deployment(engine, logins)) as replicas:
        if replicas[1:]:
            raise InvalidJob(f"A batch API has one address, and the Connection names {len(replicas)}.")
        service = (AnthropicBatches if engine.kind == "anthropic" else OpenAIBatches)(engine, replicas[0].endpoint)
        try:
            yield service
        finally:
            await service.close()
