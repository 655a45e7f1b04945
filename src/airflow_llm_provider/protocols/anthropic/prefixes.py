"""Marks the beginning that a request shares with earlier ones, so that Anthropic keeps it in its prompt cache."""

from typing import Any

import msgspec

_REMEMBERED = 50_000
_UNMARKABLE = ("thinking", "redacted_thinking")


class SharedPrefixes:
    """A marked prefix costs a quarter more the first time, and a tenth after that. So only what recurs is marked.

    A mark goes at the end of a whole block, and so never changes what the model reads.
    """

    def __init__(self) -> None:
        self._seen: dict[int, None] = {}
        self._had_system = False

    def mark(self, body: dict[str, Any]) -> None:
        """Mark the last shared block of the tools and the system message, and the last shared one of the turns."""
        opening = [*body.get("tools", ()), *body.get("system", ())]
        blocks = [*opening, *(block for turn in body["messages"] for block in turn["content"])]
        if "cache_control" in body or any("cache_control" in block for block in blocks):
            return  # The user has placed the marks, of which a request may have only four.
        shared = self._shared(blocks)
        if "system" in body and not self._had_system:  # Nearly every job has one system message for all its rows.
            self._had_system, shared = True, max(shared, len(opening))
        for end in {min(shared, len(opening)), shared} - {0}:
            if blocks[end - 1].get("type") not in _UNMARKABLE:
                blocks[end - 1]["cache_control"] = {"type": "ephemeral"}

    def _shared(self, blocks: list[dict[str, Any]]) -> int:
        """Count the leading blocks that a recent request began with too, and remember these."""
        prefix = shared = 0
        for number, block in enumerate(blocks, 1):
            prefix = hash((prefix, msgspec.json.encode(block)))
            if prefix in self._seen:
                shared = number
                del self._seen[prefix]
            self._seen[prefix] = None
        while len(self._seen) > _REMEMBERED:
            del self._seen[next(iter(self._seen))]
        return shared
