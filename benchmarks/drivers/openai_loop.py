"""The usual script: the OpenAI SDK's async client, with a fixed number in flight that it is told."""

import asyncio
import sys

import pyarrow as pa
import pyarrow.parquet as pq
from openai import AsyncOpenAI

url, source, destination, in_flight = sys.argv[1:]
prompts = pq.read_table(source)["prompt"].to_pylist()
answers, numbers = [None] * len(prompts), iter(range(len(prompts)))


async def work(client):
    for number in numbers:
        messages = [{"role": "user", "content": prompts[number]}]
        reply = await client.chat.completions.create(model="simulated", messages=messages, temperature=0)
        answers[number] = reply.choices[0].message.content


async def main():
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client:
        await asyncio.gather(*(work(client) for _ in range(int(in_flight))))


asyncio.run(main())
pq.write_table(pa.table({"prompt": prompts, "answer": answers}), f"{destination}/answers.parquet")
