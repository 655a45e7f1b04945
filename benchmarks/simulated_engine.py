"""Stands in for a fast GPU: slots, a time for each token, and an LRU prefix cache in front of one prefill queue.

A chat prompt ends in ``[N]``, the tokens of its answer. A word is a token. A completion's prompt is token ids, whose
hash decides its answer's length. ``GET /stats`` says how the rows were fed. It speaks just enough HTTP by hand that two
cores can hold it and a driver without the engine being what is measured.
"""

import argparse
import asyncio
import heapq
import re
import resource
import signal
import time
import uuid
from collections import Counter, OrderedDict, deque
from pathlib import Path

import msgspec
import uvloop

BLOCK = 16
LENGTH = re.compile(rb"content-length: *(\d+)", re.IGNORECASE)


class Engine:
    def __init__(self, options):
        self.options = options
        self.waiting, self.cache = deque(), OrderedDict()
        self.running = self.rows = self.made = self.prompt_tokens = self.cached_tokens = 0
        self.first = self.last = self.last_new = self.prefill_free = 0.0
        #: For each tenth of a second since the first request, the seconds that slots were busy.
        self.busy = Counter()
        self.ideal_slots = [0.0] * options.slots

    def submit(self, body, reply):
        request = msgspec.json.decode(body)
        if "prompt" in request:
            return self.submit_token_ids(request, reply)
        content = request["messages"][-1]["content"] if request["messages"] else ""
        self.last_new = time.monotonic() if len(request["messages"]) == 1 else self.last_new
        prompt = content if isinstance(content, str) else content[0]["text"]
        if not prompt.endswith("]"):  # A readiness probe.
            return reply(completion(1, 1, 0))
        tokens = int(prompt[prompt.rindex("[") + 1 : -1])
        if top := request.get("top_logprobs"):
            return self.enqueue(prompt, tokens, lambda body: reply(with_logprobs(body, tokens, top)))
        return self.enqueue(prompt, tokens, reply)

    def submit_token_ids(self, request, reply):
        ids = request["prompt"][0] if isinstance(request["prompt"][0], list) else request["prompt"]
        tokens = 1 + hash(tuple(ids)) % max(request["max_tokens"], 1)
        choice = {"index": 0, "text": "word " * tokens, "finish_reason": "stop"}
        if request.get("echo"):
            echoed = [f"token_id:{each}" for each in [*ids, *[0] * request["max_tokens"]]]
            tops = [{each: -1.0} for each in echoed]
            choice["logprobs"] = {"tokens": echoed, "token_logprobs": [-1.0] * len(echoed), "top_logprobs": tops}
        usage = {"prompt_tokens": len(ids), "completion_tokens": tokens}
        answer = msgspec.json.encode({"choices": [choice], "usage": usage})
        self.enqueue(" ".join(map(str, ids)), tokens, lambda chat_reply: reply(answer))

    def enqueue(self, prompt, tokens, reply):
        self.first = self.first or time.monotonic()
        heapq.heapreplace(self.ideal_slots, self.ideal_slots[0] + tokens * self.options.token_seconds)
        self.waiting.append((prompt, tokens, reply))
        self.admit()

    def admit(self):
        while self.waiting and self.running < self.options.slots:
            prompt, tokens, reply = self.waiting.popleft()
            self.running += 1
            words, cached = self.look_up(prompt)
            now = time.monotonic()
            self.prefill_free = max(now, self.prefill_free) + (words - cached) * self.options.prefill_seconds
            delay = self.prefill_free - now + tokens * self.options.token_seconds
            self.note_busy(now - self.first, delay)
            asyncio.get_running_loop().call_later(delay, self.finish, reply, words, tokens, cached)

    def note_busy(self, start, seconds):
        for tenth in range(int(start * 10), int((start + seconds) * 10) + 1) if seconds else ():
            self.busy[tenth] += min(start + seconds, (tenth + 1) / 10) - max(start, tenth / 10)

    def used(self):
        """The share of the slots' time that was used, until the last new conversation began."""
        tenths = int((self.last_new - self.first) * 10)
        return sum(self.busy[tenth] for tenth in range(tenths)) / max(0.1, tenths / 10) / self.options.slots

    def look_up(self, prompt):
        if not self.options.cache_tokens:
            return prompt.count(" ") + 1, 0
        words, chain, cached = prompt.split(), 0, 0
        for start in range(0, len(words) - BLOCK + 1, BLOCK):
            chain = hash((chain, *words[start : start + BLOCK]))
            cached += BLOCK * (chain in self.cache and cached == start)
            self.cache[chain] = None
            self.cache.move_to_end(chain)
        while len(self.cache) * BLOCK > self.options.cache_tokens:
            self.cache.popitem(last=False)
        return len(words), cached

    def finish(self, reply, words, tokens, cached):
        self.running, self.rows, self.made = self.running - 1, self.rows + 1, self.made + tokens
        self.prompt_tokens, self.cached_tokens = self.prompt_tokens + words, self.cached_tokens + cached
        self.last = time.monotonic()
        self.admit()
        reply(completion(words, tokens, cached))

    def page(self, path):
        if path == b"/metrics":
            gauges = {"num_requests_running": self.running, "num_requests_waiting": len(self.waiting)}
            gauges["generation_tokens_total"] = self.made
            return "".join(f"vllm:{name} {value}\n" for name, value in gauges.items()).encode()
        if path == b"/stats":
            hits = self.cached_tokens / max(1, self.prompt_tokens)
            ideal = max(self.ideal_slots)
            seen = {"rows": self.rows, "first": self.first, "last": self.last}
            return msgspec.json.encode(seen | {"ideal": ideal, "hits": hits, "used": self.used()})
        return b'{"object": "list", "data": [{"id": "simulated", "object": "model"}], "version": "simulated"}'


def completion(words, tokens, cached):
    usage = {"prompt_tokens": words, "completion_tokens": tokens, "total_tokens": words + tokens}
    choice = {"index": 0, "message": {"role": "assistant", "content": "word " * tokens}, "finish_reason": "stop"}
    reply = {"id": "1", "object": "chat.completion", "created": 0, "model": "simulated", "choices": [choice]}
    return msgspec.json.encode(reply | {"usage": usage | {"prompt_tokens_details": {"cached_tokens": cached}}})


def with_logprobs(body, tokens, top):
    token, reply = {"token": "word", "logprob": -1.0}, msgspec.json.decode(body)
    encoded = msgspec.Raw(msgspec.json.encode(token | {"top_logprobs": [token] * top}))
    reply["choices"][0]["logprobs"] = {"content": [encoded] * tokens}
    return msgspec.json.encode(reply)


class Connection(asyncio.Protocol):
    def __init__(self, engine):
        self.engine, self.buffer = engine, b""

    def connection_made(self, transport):
        self.transport = transport

    def data_received(self, data):
        self.buffer += data
        head, complete, body = self.buffer.partition(b"\r\n\r\n")
        if not complete or ((length := LENGTH.search(head)) and len(body) < int(length[1])):
            return
        self.buffer, self.last_reply = b"", b"connection: close" in head.lower()
        if head.startswith(b"POST"):
            self.engine.submit(body, self.reply)
        else:
            self.reply(self.engine.page(head.split()[1]))

    def reply(self, body):
        if not self.transport.is_closing():
            head = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n" % len(body)
            self.transport.write(head + body)
            if self.last_reply:
                self.transport.close()


async def serve(options):
    engine = Engine(options)
    server = await asyncio.get_running_loop().create_server(
        lambda: Connection(engine), "127.0.0.1", options.port, backlog=8192
    )
    print(server.sockets[0].getsockname()[1], flush=True)
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stopped := asyncio.Event()).set)
    await asyncio.wait_for(stopped.wait(), 4 * 3600)
    if options.report:
        (options.report / f"{uuid.uuid4()}.json").write_bytes(engine.page(b"/stats"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--slots", type=int, default=256)
    parser.add_argument("--token-seconds", type=float, default=0)
    parser.add_argument("--prefill-seconds", type=float, default=0)
    parser.add_argument("--cache-tokens", type=int, default=0)
    parser.add_argument("--port", type=int, default=0)
    parser.add_argument("--report", type=Path, help="a folder for its statistics, which it writes at SIGTERM")
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    uvloop.run(serve(parser.parse_known_args()[0]))  # A runtime that starts it adds vLLM's own flags.
