"""Fakes of SGLang and FastDeploy 2, from their sources: OpenAI's routes with each one's quirks. A word is a token."""

import argparse
import asyncio
import sys

from aiohttp import web


class Dialect:
    """Repeats the prompt. It works on four requests at once, and refuses more."""

    def __init__(self):
        self.seen, self.running, self.broken = [], 0, False
        self.app = web.Application()
        self.app.add_routes([web.get("/health", self.health), web.post("/v1/{route:.*completions}", self.answer)])

    async def health(self, request):
        return web.Response(status=self.when_broken if self.broken else 200)

    async def answer(self, request):
        self.seen.append(body := await request.json())
        words = (body["messages"][-1]["content"] if "messages" in body else body["prompt"]).split()
        if self.running >= 4:
            return self.full()
        if len(words) > 100:
            return self.too_long(len(words))
        self.running += 1
        try:
            await asyncio.sleep(0.01)
        finally:
            self.running -= 1
        made = words[: body["max_tokens"]]
        text = " ".join(made)
        choice = {"message": {"content": text}} if "messages" in body else {"text": text}
        usage = {"prompt_tokens": len(words), "completion_tokens": len(made)}
        return web.json_response({"choices": [{**choice, "finish_reason": "stop"}], "usage": usage})


class FakeSGLang(Dialect):
    when_broken = 503

    def __init__(self):
        super().__init__()
        self.app.add_routes([web.get("/server_info", self.about), web.get("/metrics", self.metrics)])

    async def about(self, request):
        return web.json_response({"version": "1.0.1", "max_req_input_len": 100, "context_length": None})

    async def metrics(self, request):
        values = {"num_running_reqs": 3, "num_queue_reqs": 2, "token_usage": 0.25, "generation_tokens_total": 70}
        return web.Response(text="".join(f'sglang:{name}{{tp_rank="0"}} {value}\n' for name, value in values.items()))

    def full(self):
        return web.json_response({"object": "error", "message": "The request queue is full."}, status=503)

    def too_long(self, count):
        message = f"The input ({count} tokens) is longer than the model's context length (100 tokens)."
        return web.json_response({"object": "error", "message": message}, status=400)


class FakeFastDeploy2(Dialect):
    when_broken = 304

    def full(self):
        return web.json_response({"detail": "Too many requests,current max concurrency is 4"}, status=429)

    def too_long(self, count):
        message = f"Input text is too long, input_ids_len ({count}) + min_tokens(1) >= max_model_len(100)"
        return web.json_response({"detail": {"object": "error", "message": message}}, status=400)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--port", type=int)
    fake = FakeSGLang() if sys.argv[1] == "serve" else FakeFastDeploy2()
    web.run_app(fake.app, host="127.0.0.1", port=parser.parse_known_args()[0].port, shutdown_timeout=0.1)
