"""One call to a replica, with what can only be done at that moment: reading images, and fitting the context."""

from __future__ import annotations

from msgspec.structs import replace

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.pipeline.dispatch.ticket import Cut, Ticket
from airflow_llm_provider.pipeline.prompts.images import fetch_images
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.threads import off_loop
from airflow_llm_provider.types import Answer, Replica, Request


async def ask(replica: Replica, tickets: list[Ticket], images: Storage | None) -> list[Answer]:
    if len(tickets) > 1:
        return await replica.client.embed([ticket.request for ticket in tickets])
    (ticket,) = tickets
    try:
        return [await _send(replica, await _complete(ticket.request, images))]
    except RowFailed as failure:
        if failure.error.kind != "too_long" or not ticket.cut or not replica.about.context_length:
            raise
    answer = await _send(replica, await _fit(replica, ticket.cut, images))
    return [replace(answer, input_truncated=True)]


async def _send(replica: Replica, request: Request) -> Answer:
    if request.mode == "embedding":
        return (await replica.client.embed([request]))[0]
    return await replica.client.send(request)


async def _complete(request: Request, images: Storage | None) -> Request:
    if images is None or isinstance(request.prompt, str):
        return request
    return replace(request, prompt=await off_loop(fetch_images, images, request.prompt))


async def _fit(replica: Replica, cut: Cut, images: Storage | None) -> Request:
    """The request with as much of the column as leaves room for the answer, by the engine's own count."""

    async def measure(length: int) -> tuple[Request, int]:
        request = await _complete(cut.keep(length), images)
        try:
            return request, await replica.client.count_tokens(request)
        except RowFailed as failure:  # vLLM won't even count a text that is many times too long.
            if failure.error.kind != "too_long":
                raise
            return request, 4 * context

    context = replica.about.context_length or 0
    best, low_tokens = await measure(1)
    room = context - best.sampling.get("max_tokens", 0)
    if low_tokens > room:
        raise RowFailed("too_long", f"Even without truncate_column, prompt and max_tokens exceed {context} tokens.")
    low, high, high_tokens = 1, cut.length, (await measure(cut.length))[1]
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
