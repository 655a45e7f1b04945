"""A prompt may be a list of token ids, where its maker must decide how it is tokenised."""

from __future__ import annotations

from typing import cast

import pyarrow as pa

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.types import is_token_ids


def token_ids(engine: Engine, prompt: object) -> list[int]:
    """Check a prompt that is no text."""
    if not is_token_ids(prompt):
        raise RowFailed("invalid_input", f"A prompt is one text or a list of token ids, and this is {prompt!r:.100}.")
    if not engine.takes_token_ids:
        raise RowFailed("invalid_input", f"{engine.name} takes no token ids. Give the prompt as text, or use VLLM.")
    return cast(list[int], prompt)


def holds_token_ids(kind: pa.DataType | None) -> bool:
    item = getattr(kind, "value_type", None)
    return item is not None and pa.types.is_integer(item)
