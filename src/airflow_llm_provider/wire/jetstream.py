"""JetStream's streamed ``Decode``, in token ids.

Given text, the server would read a chat template's special tokens as plain words, and we couldn't know its length.
"""

from __future__ import annotations

from contextlib import aclosing

from airflow_llm_provider.engines import JetStream
from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.types import Answer, Request
from airflow_llm_provider.wire.rpc import RpcClient
from airflow_llm_provider.wire.supplied import cut_at_stop, prompt_ids, with_tokenizer


class JetStreamClient(RpcClient):
    service = "jetstream_proto.Orchestrator"
    engine: JetStream

    async def says_ready(self) -> bool:
        return bool((await self.call("HealthCheck")).is_live)

    async def send(self, request: Request) -> Answer:
        tokenizer, prompt = await with_tokenizer(self.engine, self.endpoint, lambda it: (it, prompt_ids(it, request)))
        # Every release can put the BOS token first, and only some can be told not to.
        has_bos = prompt[0] == tokenizer.bos_id
        ids = prompt[1:] if has_bos else prompt
        if len(ids) + 1 > self.engine.longest_prompt:
            raise RowFailed(
                "too_long",
                f"The prompt has {len(ids) + 1} tokens with its BOS, and JetStream would keep only the last "
                f"{self.engine.longest_prompt}. Shorten it, or raise max_prefill_length.",
            )
        most = request.sampling.get("max_tokens", self.engine.longest_answer)
        made: list[int] = []
        # The server goes on with an abandoned request, so hanging up at a stop string would only hide its queue.
        async with aclosing(self.stream("Decode", max_tokens=most, tokens={"ids": ids}, has_bos=not has_bos)) as chunks:
            async for chunk in chunks:
                for sample in chunk.content.samples[:1]:
                    made += sample.ids
        # Later releases send one token more than was asked for, and the end token too, which has no text.
        del made[most:]
        cut_off = len(made) == most and tokenizer.special_ids.isdisjoint(made[-1:])
        answer = Answer(
            text=tokenizer.decode(made, after=prompt),
            finish_reason="length" if cut_off else "stop",
            prompt_tokens=len(prompt),
            completion_tokens=len(made),
        )
        return cut_at_stop(answer, request)
