"""A stand-in for vLLM: a real process on a real socket, whose answer is a function of the prompt.

It takes vLLM's command line. FAKE_ENGINE holds its `Behaviour` as JSON. A prompt can misbehave by itself, by holding
one of the words that `Engine.reply` looks for. What happens is appended to files in `Behaviour.folder`.
"""

import argparse
import asyncio
import contextlib
import dataclasses
import fcntl
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from aiohttp import web

STUBBORN = "import signal, time; signal.signal(signal.SIGTERM, signal.SIG_IGN); print(flush=True); time.sleep(600)"


def answer_to(prompt):
    return "answer " + hashlib.sha256(prompt.encode()).hexdigest()[:12]


def vector_of(text):
    return [float(byte) for byte in hashlib.sha256(text.encode()).digest()[:4]]


@dataclasses.dataclass
class Behaviour:
    folder: str
    #: Seconds for each answer: one number, or one for each start.
    delay: float | list = 0
    #: Requests worked on at once. The others wait.
    slots: int = 100_000
    #: Answer 429 above this many in flight.
    refuse_above: int = 100_000
    #: Hold all answers until this many are in flight.
    gather: int = 0
    load_seconds: float = 0
    #: Listen for this long with /health at 503.
    unhealthy_seconds: float = 0
    #: Print this, and exit without listening.
    die_saying: str | None = None
    chatter_lines: int = 0
    #: Start a child that leaves the session and ignores SIGTERM, and a grandchild whose parent exits.
    stubborn: bool = False
    #: "process" freezes its guardian, so that nobody ends it. "memory" leaves some in use at the stand-in nvidia-smi.
    leak: str | None = None
    #: After this many answers, exit with status 0, or stop answering. Only in the first `faulty_starts` starts.
    crash_after: int | None = None
    hang_after: int | None = None
    faulty_starts: int = 1
    #: Close each connection on its second request.
    drop_reused: bool = False
    gauges: bool = True
    log_requests: bool = True
    context: int = 100_000
    #: A file's name. While it exists, rows with FLAKY get 500.
    outage: str = "outage"
    #: The model's name in its replies, or several that take turns. A JSON file `names` overrides what is given.
    names: str | list | None = None
    #: The tokens that a reply reports for each embedded text. With 0 it has no usage.
    embedding_tokens: int = 0


class Engine:
    def __init__(self, behaviour, model):
        self.does, self.model, self.folder = behaviour, model, Path(behaviour.folder)
        self.log("pids", os.getpid())
        self.start = self.claim_number()
        self.faulty = self.start < behaviour.faulty_starts
        delays = behaviour.delay if isinstance(behaviour.delay, list) else [behaviour.delay]
        self.delay = delays[self.start % len(delays)]
        self.slots, self.gathered = asyncio.Semaphore(behaviour.slots), asyncio.Event()
        self.in_flight = self.running = self.answered = self.tokens = 0
        self.replies = 0
        self.seen, self.connections = set(), set()
        self.followers = []

    def claim_number(self):
        for number in range(10_000):
            try:
                with (self.folder / f"start-{number}").open("x") as file:
                    json.dump({"pid": os.getpid(), "argv": sys.argv[1:], "env": dict(os.environ)}, file)
                return number
            except FileExistsError:
                continue
        raise AssertionError("too many starts")

    def log(self, name, value):
        with (self.folder / name).open("a") as file:
            file.write(json.dumps(value) + "\n")

    def load(self):
        fcntl.flock(os.open(self.folder / f"start-{self.start}", os.O_RDONLY), fcntl.LOCK_EX)
        if self.does.leak == "process":
            os.kill(os.getppid(), signal.SIGSTOP)
        elif self.does.leak == "memory":
            (self.folder / f"start-{self.start}-leaks").touch()
        if self.does.stubborn:
            child = subprocess.Popen([sys.executable, "-c", STUBBORN], start_new_session=True, stdout=subprocess.PIPE)
            child.stdout.readline()
            self.log("pids", child.pid)
            detach = 'setsid "$0" -c "$1" > /dev/null 2>&1 & echo $!'
            self.log("pids", int(subprocess.check_output(["sh", "-c", detach, sys.executable, STUBBORN])))
        for number in range(self.does.chatter_lines):
            print(f"ERROR: line {number} of a harmless error " + "x" * 200)
        print("fake engine is loading, with the key", os.environ.get("VLLM_API_KEY"), flush=True)
        (self.folder / "loading").touch()
        if self.does.die_saying:
            sys.exit(self.does.die_saying)
        time.sleep(self.does.load_seconds)
        self.healthy_at = time.monotonic() + self.does.unhealthy_seconds

    def meet(self, arguments):
        """As in vLLM, no node ends with another, and the head stays healthy and answers nothing without one."""
        address = (arguments.master_addr, arguments.master_port)
        if not arguments.headless:
            with socket.create_server(address) as server:
                self.followers = [server.accept()[0] for _ in range(arguments.nnodes - 1)]
            return
        while True:
            with contextlib.suppress(OSError):
                head = socket.create_connection(address, source_address=(os.environ["VLLM_HOST_IP"], 0))
                break
            time.sleep(0.05)
        with contextlib.suppress(OSError):
            while step := head.recv(1):
                head.sendall(step)
        time.sleep(600)

    async def ask_followers(self):
        for follower in self.followers:
            with contextlib.suppress(OSError):
                follower.sendall(b".")
                if await asyncio.to_thread(follower.recv, 1):
                    continue
            await asyncio.Future()

    async def health(self, request):
        return web.Response(status=200 if time.monotonic() >= self.healthy_at else 503)

    async def metrics(self, request):
        gauges = {
            "num_requests_running": self.running,
            "num_requests_waiting": self.in_flight - self.running,
            "num_requests_waiting_by_reason": 999,
            "generation_tokens_total": self.tokens,
        }
        text = "".join(f'vllm:{name}{{engine="0"}} {value}\n' for name, value in gauges.items())
        return web.Response(text=text, status=200 if self.does.gauges else 404)

    async def models(self, request):
        return web.json_response({"data": [{"id": self.model, "max_model_len": self.does.context}]})

    async def version(self, request):
        return web.json_response({"version": "0.0.fake"})

    async def tokenize(self, request):
        return web.json_response({"count": len(text_of(await request.json()).split())})

    async def transcribe(self, request):
        """Say how long a FLAC file is."""
        form = await request.post()
        with form["file"].file as file:
            header = file.read(26)
        seconds = int.from_bytes(header[22:]) / 16_000 if header.startswith(b"fLaC") else 0
        text = f"{seconds:.1f} s of {form.get('language', 'speech')}"
        return web.json_response({"text": text, "usage": {"type": "duration", "seconds": seconds}})

    async def complete(self, request):
        body = await request.json()
        key = os.environ.get("VLLM_API_KEY")
        if key and request.headers.get("Authorization") != f"Bearer {key}":
            return refusal(401, f"Unauthorized: {request.headers.get('Authorization')}")
        if body["model"] not in (self.model, "an-adapter"):
            return refusal(404, f"The model `{body['model']}` does not exist.")
        prompt = text_of(body)
        if prompt == "Hello":
            return self.reply(body, prompt) if time.monotonic() >= self.healthy_at else refusal(503, "loading")
        if self.does.drop_reused and request.transport in self.connections:
            request.transport.close()
            return web.Response()
        if self.does.drop_reused:
            self.connections.add(request.transport)
        if self.in_flight >= self.does.refuse_above:
            self.log("refusals", prompt)
            return refusal(429, "too many requests")
        self.in_flight += 1
        early = time.monotonic() < self.healthy_at
        if self.does.log_requests:
            seen = {"start": self.start, "in_flight": self.in_flight, "early": early, "prompt": prompt, "body": body}
            self.log("requests", seen)
        try:
            await self.work(prompt)
            return self.reply(body, prompt)
        finally:
            self.in_flight -= 1

    async def work(self, prompt):
        if "POISON" in prompt:
            os._exit(1)
        if self.in_flight >= self.does.gather:
            self.gathered.set()
        await self.gathered.wait()
        async with self.slots:
            self.running += 1
            try:
                slow = re.search(r"SLOW=([\d.]+)", prompt)
                until = time.monotonic() + (float(slow[1]) if slow else self.delay)
                while (left := until - time.monotonic()) > 0:
                    await asyncio.sleep(min(left, 0.1))
                    self.tokens += 1
                while "WAIT" in prompt and not (self.folder / "go").exists():
                    await asyncio.sleep(0.05)
                if self.faulty and self.answered == self.does.crash_after:
                    os._exit(0)
                if "HANG" in prompt or (self.faulty and self.answered == self.does.hang_after):
                    await asyncio.Future()
                if self.followers:
                    await self.ask_followers()
                self.answered += 1
            finally:
                self.running -= 1

    def named(self, body, reply):
        if body["model"] != self.model:  # vLLM names the adapter.
            return web.json_response(reply | {"model": body["model"]})
        file = self.folder / "names"
        names = json.loads(file.read_text()) if self.does.names and file.exists() else self.does.names or self.model
        names = names if isinstance(names, list) else [names]
        self.replies += 1
        return web.json_response(reply | {"model": names[(self.replies - 1) % len(names)]})

    def reply(self, body, prompt):
        words = len(prompt.split())
        if words + body.get("max_tokens", 0) > self.does.context or "TOO_LONG" in prompt:
            return refusal(400, f"This model's maximum context length is {self.does.context} tokens.")
        if "REJECT" in prompt:
            return refusal(400, "bad value")
        first_time = prompt not in self.seen
        if "ONCE" in prompt:
            self.seen.add(prompt)
        if ("ONCE" in prompt and first_time) or ("FLAKY" in prompt and (self.folder / self.does.outage).exists()):
            return web.Response(status=500, text="Internal Server Error")
        if raw := re.search(r"RAW=([0-9a-f]+)", prompt):
            return web.Response(body=bytes.fromhex(raw[1]), content_type="application/json")
        if "text_1" in body or isinstance(body.get("input"), str):
            scored = {"label": prompt.split()[0], "probs": [words, 0.5], "score": words}
            return self.named(body, {"data": [scored], "usage": {"prompt_tokens": words}})
        if "input" in body:
            texts = list(enumerate(body["input"]))
            data = [{"index": n, "embedding": vector_of(text)} for n, text in texts[::-1]]
            tokens = self.does.embedding_tokens * len(texts)
            return self.named(body, {"data": data} | ({"usage": {"prompt_tokens": tokens}} if tokens else {}))
        text = prompt.partition("SAY ")[2] or answer_to(prompt)
        text = [text, *re.findall(r"ECHO=({.*?})", prompt)][-1]
        if body.get("temperature"):
            text += f" sample {body.get('seed', self.answered)}"
        needs = re.search(r"NEEDS=(\d+)", prompt)
        is_cut = "CUT" in prompt or (needs and int(needs[1]) > body["max_tokens"])
        choice = {"finish_reason": "length" if is_cut else "stop"}
        choice |= {"message": {"role": "assistant", "content": text}} if "messages" in body else {"text": text}
        if body.get("echo"):
            choice["logprobs"] = {"tokens": prompt.split(), "token_logprobs": [-len(word) for word in prompt.split()]}
            if body["logprobs"]:  # A word of one character is as likely as any.
                choice["logprobs"]["top_logprobs"] = [{word: -len(word), "best": -1} for word in prompt.split()]
        return self.named(body, {"choices": [choice], "usage": {"prompt_tokens": words, "completion_tokens": 2}})


def text_of(body):
    if "text_1" in body:
        return " ".join(dict.fromkeys([body["text_1"], body["text_2"]]))
    if isinstance(body.get("input"), str):
        return body["input"]
    if isinstance(body.get("prompt"), list):
        return " ".join(map(str, body["prompt"]))
    if "messages" not in body:
        return body["prompt"] if "prompt" in body else "\n".join(body["input"])
    contents = [message["content"] for message in body["messages"]]
    return "\n".join(content if isinstance(content, str) else json.dumps(content) for content in contents)


def refusal(status, message):
    return web.json_response({"error": {"message": message}}, status=status)


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int)
    parser.add_argument("--served-model-name")
    parser.add_argument("--nnodes", type=int, default=1)
    parser.add_argument("--master-addr")
    parser.add_argument("--master-port", type=int)
    parser.add_argument("--headless", action="store_true")
    arguments, _ = parser.parse_known_args()
    engine = Engine(Behaviour(**json.loads(os.environ["FAKE_ENGINE"])), arguments.served_model_name)
    engine.load()
    if arguments.nnodes > 1:
        engine.meet(arguments)
    app = web.Application(client_max_size=1 << 28)
    pages = {
        "/health": engine.health,
        "/metrics": engine.metrics,
        "/v1/models": engine.models,
        "/version": engine.version,
    }
    app.add_routes([web.get(path, handler) for path, handler in pages.items()])
    app.add_routes(
        [web.post(f"/v1/{path}", engine.complete) for path in ("chat/completions", "completions", "embeddings")]
    )
    app.add_routes([web.post("/tokenize", engine.tokenize), web.post("/v1/audio/transcriptions", engine.transcribe)])
    app.add_routes([web.post(path, engine.complete) for path in ("/classify", "/score")])
    web.run_app(
        app,
        host=arguments.host,
        port=arguments.port,
        backlog=4096,
        print=None,
        handler_cancellation=True,
        shutdown_timeout=0.1,
    )


if __name__ == "__main__":
    main()
