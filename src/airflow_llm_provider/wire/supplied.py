"""What some engines lack, and their clients supply: a chat template, token ids and stop strings."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import msgspec

from airflow_llm_provider.engines import Engine
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.models.tokenizer import Tokenizer, load_tokenizer
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, Endpoint, Request

T = TypeVar("T")


async def with_tokenizer(engine: Engine, endpoint: Endpoint, work: Callable[[Tokenizer], T]) -> T:
    """Do some work with the model's tokenizer, off the event loop."""
    where = endpoint.tokenizer, endpoint.revision, endpoint.hf_token
    return await off_loop(lambda: work(load_tokenizer(engine, *where)))


def prompt_text(tokenizer: Tokenizer, request: Request) -> str:
    """The prompt for a server that tokenises it in the usual way, and so may add a BOS token of its own."""
    if isinstance(request.prompt, str):
        return request.prompt
    text = tokenizer.render(request.prompt, request.sampling.get("chat_template_kwargs", {}))
    return text.removeprefix(tokenizer.bos) if tokenizer.adds_bos else text


def prompt_ids(tokenizer: Tokenizer, request: Request) -> list[int]:
    if isinstance(request.prompt, str):
        ids = tokenizer.encode(request.prompt)
    else:
        text = tokenizer.render(request.prompt, request.sampling.get("chat_template_kwargs", {}))
        ids = tokenizer.encode(text, add_special_tokens=False)
    if not ids:
        raise RowFailed("invalid_input", "The prompt has no tokens.")
    return ids


def cut_at_stop(answer: Answer, request: Request) -> Answer:
    """End the text before the first stop string. The token counts stay those of what the engine made."""
    text = answer.text or ""
    if found := [text.index(stop) for stop in request.sampling.get("stop", ()) if stop and stop in text]:
        return msgspec.structs.replace(answer, text=text[: min(found)], finish_reason="stop")
    return answer
