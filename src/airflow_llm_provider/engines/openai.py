"""Any running server that speaks OpenAI's protocol."""

from __future__ import annotations

from dataclasses import dataclass

from airflow_llm_provider.engines.base import Engine

OPENAI_SAMPLING = frozenset(
    {
        "extra_body",
        "frequency_penalty",
        "logit_bias",
        "logprobs",
        "max_tokens",
        "presence_penalty",
        "reasoning_effort",
        "response_format",
        "seed",
        "stop",
        "temperature",
        "tool_choice",
        "tools",
        "top_logprobs",
        "top_p",
    }
)
#: Not OpenAI's, but common among the open engines.
OPEN_SAMPLING = frozenset({"chat_template_kwargs", "min_p", "repetition_penalty", "top_k"})


@dataclass(kw_only=True)
class OpenAICompatible(Engine):
    """An existing endpoint with OpenAI's routes. It needs ``runtime=Remote(...)``.

    What the server honours is unknown, so only OpenAI's own options are accepted. Others go in ``extra_body``.
    """

    kind = "openai"
    protocol = "openai"
    modes = frozenset({"chat", "completion", "embedding"})
    sampling = OPENAI_SAMPLING | {"dimensions"}
    features = frozenset({"response_schema", "image_columns"})
    accelerators = frozenset()
