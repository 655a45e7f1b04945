"""Registers the provider with Airflow."""

from __future__ import annotations

from typing import Any


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-llm-provider",
        "name": "LLM batch inference",
        "description": "Scheduled batch inference: start an engine, run the rows, always stop it.",
        "operators": [{"integration-name": "LLM", "python-modules": ["airflow_llm_provider.operators"]}],
        "hooks": [{"integration-name": "LLM", "python-modules": ["airflow_llm_provider.hooks"]}],
    }
