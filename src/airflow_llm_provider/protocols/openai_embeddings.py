"""The replies of OpenAI's embedding route."""

import itertools
import math
from array import array
from base64 import b64decode
from collections.abc import Mapping, Sequence, Sized
from typing import Any

import msgspec

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.protocols.decoding import decode, json_or_text
from airflow_llm_provider.protocols.usage import Usage
from airflow_llm_provider.protocols.verdicts import ErrorReply
from airflow_llm_provider.types import Answer, RowError

_BROKEN_VECTOR = RowError("invalid_output", "The embedding is empty, cut short, or not all finite.")


class Embedding(msgspec.Struct):
    embedding: str | list[float | None] | None = None
    #: Gemini leaves it out where it is 0.
    index: int | None = None

    def packed(self) -> bytes:
        """Return the vector as float32 values, or nothing if it is cut or holds a value that isn't finite."""
        try:
            if isinstance(self.embedding, str):
                values = array("f", b64decode(self.embedding))
            else:
                values = array("f", (math.nan if value is None else value for value in self.embedding or ()))
        except ValueError:
            return b""
        return values.tobytes() if math.isfinite(sum(values)) else b""


class Embeddings(msgspec.Struct):
    data: list[Embedding] | None = None
    usage: Usage | None = None
    model: Any = None

    def answers(self, inputs: Sequence[Sized]) -> list[Answer]:
        """Return an answer for each text, or raise ``RowFailed`` unless there is exactly one vector for each."""
        items, texts, tokens = self.data or [], len(inputs), self.usage.read_tokens() if self.usage else None
        vectors = {place if item.index is None else item.index: item.packed() for place, item in enumerate(items)}
        if len(items) != texts or vectors.keys() != set(range(texts)):
            problem = f"The reply's {len(items)} vectors don't match the {texts} texts sent."
            raise RowFailed("invalid_output", problem, Answer(call_tokens=tokens))
        whole = max(1, *map(len, vectors.values()))
        # Usage covers the whole call, so a row's own count is known only when it went alone.
        alone, shares = tokens if texts == 1 else None, _shares(tokens, inputs) if tokens and texts > 1 else None
        return [
            Answer(
                embedding=vectors[n] if len(vectors[n]) == whole else None,
                error=None if len(vectors[n]) == whole else _BROKEN_VECTOR,
                prompt_tokens=alone,
                call_tokens=shares[n] if shares else None,
                model=self.model,
            )
            for n in range(texts)
        ]


def _shares(tokens: int, inputs: Sequence[Sized]) -> list[int]:
    """Divide tokens in proportion to the texts' lengths, so that nothing is lost to rounding."""
    ends = list(itertools.accumulate((len(text) + 1 for text in inputs), initial=0))
    return [tokens * end // ends[-1] - tokens * start // ends[-1] for start, end in itertools.pairwise(ends)]


def read_embeddings(data: bytes, headers: Mapping[str, str], request: Mapping[str, Any]) -> list[Answer] | ErrorReply:
    """Read a successful reply of the embedding route. ``request`` is the body, whose ``input`` is a list."""
    reply = decode(data, Embeddings)
    if reply.data is None:
        return ErrorReply.parse(200, json_or_text(data), headers, request)
    return reply.answers(request["input"])
