"""``transformers serve``, streamed: it has no counter that shows progress, and it ignores stop strings."""

from __future__ import annotations

import json
from contextlib import aclosing
from typing import Any

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.runtimes import Remote
from airflow_llm_provider.types import Answer, Request
from airflow_llm_provider.wire.http import decode
from airflow_llm_provider.wire.openai import OpenAIClient
from airflow_llm_provider.wire.openai_replies import Call, Choice, Message, Reply


class TransformersClient(OpenAIClient):
    def body(self, request: Request) -> dict[str, Any]:
        body = super().body(request)
        body.pop("stop", None)
        if not isinstance(self.engine.runtime, Remote):
            del body["model"]  # It knows its one model as "name@commit", and takes that one when none is named.
        # A temperature alone doesn't turn sampling on, and its own top_k is 50.
        generation = {"do_sample": body.get("temperature", 0) > 0, "top_k": max(body.pop("top_k", 0), 0)}
        return {
            "generation_config": json.dumps(generation),
            "stream": True,
            "stream_options": {"include_usage": True},
            **body,
        }

    async def send(self, request: Request) -> Answer:
        text, reasoning, finish_reason, usage = "", "", None, None
        calls: list[Call] = []
        stops = request.sampling.get("stop", ())
        async with aclosing(self.events(self.routes[request.mode], self.body(request))) as events:
            async for event in events:
                chunk = Reply() if event == b"[DONE]" else decode(event, Reply)
                if chunk.error:
                    raise self.failure(400 if "The prompt has" in str(chunk.error) else 500, str(chunk.error), {})
                usage = chunk.usage or usage
                for choice in chunk.choices:
                    delta = choice.delta or Message(content=choice.text)
                    text += delta.content or ""
                    reasoning += delta.reasoning_content or ""
                    calls += delta.tool_calls or ()
                    finish_reason = choice.finish_reason or finish_reason
                if found := [text.index(stop) for stop in stops if stop in text]:
                    text, finish_reason = text[: min(found)], "stop"
                    break
        if finish_reason is None:
            raise RowFailed("unavailable", "The stream ended before the answer did.")
        message = Message(content=text, reasoning=reasoning, tool_calls=calls)
        return Reply([Choice(message=message, finish_reason=finish_reason)], usage).answer()
