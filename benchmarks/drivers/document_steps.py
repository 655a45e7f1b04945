"""The programs of benchmarks/documents.py. The first argument names one, and those that are timed print seconds."""

import asyncio
import base64
import io
import json
import multiprocessing
import os
import socket
import sys
import time
from pathlib import Path

DIMENSIONS, BATCH = 384, 64


def pages_of(path):
    import pypdfium2

    with pypdfium2.PdfDocument(path) as document:
        return [page.get_textpage().get_text_range() for page in document]


def pictures_of(path):
    import pypdfium2

    pictures = []
    with pypdfium2.PdfDocument(path) as document:
        for page in document:
            picture = page.render(scale=1600 / max(page.get_size()), rev_byteorder=True).to_pil()
            picture.save(file := io.BytesIO(), "JPEG", quality=90)
            pictures.append((page.get_textpage().get_text_range(), file.getvalue()))
    return pictures


def bare_pool(folder, images):
    began, paths = time.monotonic(), sorted(Path(folder).iterdir())
    with multiprocessing.get_context("spawn").Pool(min(16, len(os.sched_getaffinity(0)))) as pool:
        rows = sum(map(len, pool.imap(pictures_of if images == "True" else pages_of, paths)))
    print(rows, time.monotonic() - began)


def our_parsers(folder, images):
    """Count the rows and read them, as a job does."""
    from dataclasses import replace

    from airflow_llm_provider.sources import Documents
    from airflow_llm_provider.sources.base import Surroundings
    from airflow_llm_provider.storage import Storage
    from airflow_llm_provider.threads import in_parallel

    source = Documents(folder, images=images == "True").open(Surroundings(storage=Storage()))
    source.schema.empty_table()  # Arrow's first array loads pandas, if that is installed.
    began, shards = time.monotonic(), source.shards()
    layouts = list(in_parallel(source.describe, shards, 8))
    shards = [replace(shard, contents=layout.contents) for shard, layout in zip(shards, layouts, strict=True)]
    rows = sum(len(batch) for shard in shards for batch in source.read(shard, source.schema))
    print(rows, time.monotonic() - began)


def engine(seconds):
    """Embeds one call at a time, in so many seconds for each text, and transcribes at once. It prints its port."""
    from aiohttp import web

    vector, stats = base64.b64encode(bytes(4 * DIMENSIONS)).decode(), {"rows": 0, "free": 0}

    async def embed(request):
        count = len((await request.json())["input"])
        if count > 1:  # A single text is a probe.
            stats.setdefault("first", time.monotonic())
        stats["free"] = max(stats["free"], time.monotonic()) + count * float(seconds)
        await asyncio.sleep(stats["free"] - time.monotonic())
        stats.update(rows=stats["rows"] + count, last=time.monotonic())
        data = ",".join(f'{{"index":{index},"embedding":"{vector}"}}' for index in range(count))
        return web.Response(text=f'{{"data":[{data}]}}', content_type="application/json")

    async def transcribe(request):
        await request.read()
        return web.json_response({"text": "Some words."})

    async def page(request):
        return web.json_response(stats if request.path == "/stats" else {"data": [{"id": "simulated"}]})

    app = web.Application(client_max_size=1 << 28)
    app.add_routes([web.post("/v1/embeddings", embed), web.post("/v1/audio/transcriptions", transcribe)])
    app.add_routes([web.get(path, page) for path in ("/stats", "/v1/models", "/health")])
    print((listener := socket.create_server(("127.0.0.1", 0), backlog=4096)).getsockname()[1], flush=True)
    web.run_app(app, sock=listener, print=None, access_log=None)


def bare_loop(url, results):
    """Send the chunks that our job has made, from memory, and keep the vectors there."""
    import aiohttp
    import pyarrow.parquet as pq

    texts = pq.read_table(results, columns=["text"])["text"].to_pylist()
    starts, vectors = iter(range(0, len(texts), BATCH)), []

    async def work(session):
        for start in starts:
            body = {"model": "simulated", "input": texts[start : start + BATCH], "encoding_format": "base64"}
            async with session.post(f"{url}/v1/embeddings", json=body) as reply:
                vectors.extend(base64.b64decode(each["embedding"]) for each in json.loads(await reply.read())["data"])

    async def main():
        async with aiohttp.ClientSession() as session:
            await asyncio.gather(*(work(session) for _ in range(8)))

    asyncio.run(main())
    assert len(vectors) == len(texts)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
