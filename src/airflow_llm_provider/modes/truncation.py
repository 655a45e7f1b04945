"""Shortens a row's ``truncate_column`` until the prompt leaves room for the answer, by the engine's own count."""

from collections.abc import Awaitable, Callable

from msgspec.structs import replace

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.modes.prompts.reader import Row
from airflow_llm_provider.types import Request


async def shorten(
    row: Row, column: str, request_for: Callable[[Row], Awaitable[Request]], engine: Asker
) -> Request | None:
    """Return the request with as much of the column as fits, or None if the column or the limit is unknown."""
    if not (isinstance(text := row[column], str) and (context := await engine.context_length())):
        return None
    shortest = len(text) - len(text.lstrip()) + 1  # Leading blanks alone would make the row an empty one.

    async def measure(length: int) -> tuple[Request, int]:
        candidate = await request_for({**row, column: text[: max(length, shortest)]})
        counted = await engine.follow_up(replace(candidate, mode="count_tokens"))
        if counted.error and counted.error.kind != "too_long":
            raise RowFailed(counted.error.kind, counted.error.message)
        # vLLM won't even count a text that is many times too long.
        return candidate, 4 * context if counted.error else counted.prompt_tokens or 0

    best, low_tokens = await measure(1)
    room = context - best.sampling.get("max_tokens", 0)
    if low_tokens > room:
        raise RowFailed("too_long", f"Even without truncate_column, prompt and max_tokens exceed {context} tokens.")
    low, high, high_tokens = 1, len(text), (await measure(len(text)))[1]
    # Tokens grow almost in step with characters, so interpolation gets there in a few counts.
    while high - low > 1 and low_tokens < room:
        share = (room + 0.5 - low_tokens) / max(1, high_tokens - low_tokens)
        middle = low + max(1, int((high - low) * min(0.95, max(0.05, share))))
        request, tokens = await measure(middle)
        if tokens <= room:
            best, low, low_tokens = request, middle, tokens
        else:
            high, high_tokens = middle, tokens
    return best
