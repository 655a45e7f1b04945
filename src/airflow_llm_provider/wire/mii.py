"""DeepSpeed-MII's gRPC. One prompt a call, not streamed: its balancer swallows a stream's errors."""

from __future__ import annotations

import asyncio
import re
from contextlib import closing
from typing import Any
from urllib.parse import urlsplit

from airflow_llm_provider.engines import MII
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.runtimes import Remote
from airflow_llm_provider.types import About, Answer, ErrorKind, Request
from airflow_llm_provider.wire.rpc import RpcClient
from airflow_llm_provider.wire.supplied import cut_at_stop, prompt_text, with_tokenizer

_KINDS = {bool: "flag", int: "integer", float: "number"}


class MIIClient(RpcClient):
    service = "modelresponse.ModelResponse"
    engine: MII

    async def says_ready(self) -> bool:
        if not isinstance(self.engine.runtime, Remote) and not await self._first_rank_listens():
            return False
        # There is no health call. One without prompts passes the balancer and the replica, and makes no work.
        await self.call("GeneratorReply")
        return True

    async def about(self) -> About:
        return About(context_length=self.engine.max_length)

    async def send(self, request: Request) -> Answer:
        prompt, sampling = request.prompt, request.sampling
        if not isinstance(prompt, str):
            prompt = await with_tokenizer(self.engine, self.endpoint, lambda it: prompt_text(it, request))
        temperature = sampling.get("temperature", 1)
        # Its own stop strings must be single tokens, and switch the end token off.
        options = {
            "max_new_tokens": sampling.get("max_tokens"),
            "do_sample": temperature > 0,
            "temperature": float(temperature) or None,
            "top_p": float(sampling.get("top_p", 1)),
            "top_k": max(sampling.get("top_k", 0), 0) or None,
            **sampling.get("extra_body", {}),
        }
        typed = [
            {"name": name, "value": {_KINDS.get(type(value), "text"): value}}
            for name, value in options.items()
            if value is not None
        ]
        reply = await self.call("GeneratorReply", prompts=[prompt], options=typed)
        if len(reply.generations) != 1:
            raise RowFailed("unavailable", f"MII sent {len(reply.generations)} answers to one prompt.")
        made = reply.generations[0]
        answer = Answer(
            text=made.text,
            finish_reason=made.finish_reason if made.finish_reason in ("stop", "length") else None,
            prompt_tokens=made.prompt_tokens,
            completion_tokens=made.generated_tokens,
        )
        return cut_at_stop(answer, request)

    def failure(self, code: Any, details: str) -> Exception:
        # The balancer wraps the replica's error in a page of its own.
        if invalid := re.search(r"for GenerateParamsConfig(.*?)(\[type=|$)", details, re.DOTALL):
            kind: ErrorKind = "too_long" if "greater than prompt_length" in invalid[1] else "rejected"
            return RowFailed(kind, f"MII refused the request: {' '.join(invalid[1].split())}")
        return super().failure(code, details)

    async def _first_rank_listens(self) -> bool:
        """Asked while the model loads, the balancer would back off from its replica for up to two minutes."""
        address = urlsplit(self.endpoint.url)
        try:
            reader, writer = await asyncio.open_connection(address.hostname, (address.port or 0) + 1)
            # Docker's proxy accepts any connection, and hangs up if nothing is behind it.
            with closing(writer):
                return bool(await asyncio.wait_for(reader.read(1), 0.5))
        except TimeoutError:
            return True
        except OSError:
            return False
