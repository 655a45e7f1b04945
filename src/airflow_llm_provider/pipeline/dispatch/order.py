"""The order in which a block's requests are sent."""

from __future__ import annotations

from airflow_llm_provider.job.sampling import deterministic
from airflow_llm_provider.pipeline.dispatch.ticket import Ticket


def arrange(tickets: list[Ticket]) -> list[Ticket]:
    """Sorted by prompt, so that rows with a common prefix find it in the engine's cache, and without duplicates."""
    arranged: list[Ticket] = []
    for ticket in sorted(tickets, key=_key):
        if arranged and arranged[-1].request == ticket.request and deterministic(ticket.request.sampling):
            arranged[-1].waiting += ticket.waiting
        else:
            arranged.append(ticket)
    return arranged


def _key(ticket: Ticket) -> tuple[str, list[str], str, int]:
    request = ticket.request
    prompt = request.prompt
    texts = [prompt] if isinstance(prompt, str) else [str(message.get("content")) for message in prompt]
    # Each adapter has a cache of its own. Equal sampling is mostly one object, so its id brings duplicates together.
    return request.sampling.get("adapter", ""), texts, request.continuation or "", id(request.sampling)
