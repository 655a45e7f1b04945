"""A fake of TGI's launcher and router, which repeats the prompt. A word is a token.

Where REFERENCE_DATA names a folder with TGI's OpenAPI document, every request and reply must fit its schemas.
"""

import argparse
import asyncio
import functools
import json
import os
import sys
from pathlib import Path

from aiohttp import web


@functools.cache
def document():
    def as_json_schema(node):
        if isinstance(node, list):
            return [as_json_schema(item) for item in node]
        if not isinstance(node, dict):
            return node
        schema = {key: as_json_schema(value) for key, value in node.items()}
        return {"anyOf": [{"type": "null"}, schema]} if node.get("nullable") is True else schema

    folder = os.environ.get("REFERENCE_DATA")
    return folder and as_json_schema(json.loads(Path(folder, "facts", "tgi-openapi.json").read_text()))


def validate(value, name):
    """Also refuses keys that the schema lacks, which the real router would silently ignore."""
    if document():
        import jsonschema

        components = document()["components"]
        jsonschema.Draft202012Validator({"$ref": f"#/components/schemas/{name}", "components": components}).validate(
            value
        )
        if unknown := value.keys() - components["schemas"][name]["properties"].keys():
            raise jsonschema.ValidationError(f"{name} has no {unknown}")
    return value


def refusal(kind, message, error_type):
    body = validate({"error": message, "error_type": error_type}, "ErrorResponse")
    return kind(text=json.dumps(body), content_type="application/json")


def invalid(message):
    return refusal(web.HTTPUnprocessableEntity, f"Input validation error: {message}", "validation")


class FakeTGI:
    def __init__(self, version="3.3.5", max_concurrent_requests=128, max_input_tokens=100, max_total_tokens=200):
        self.info = {
            "model_id": "fake",
            "version": version,
            "router": "text-generation-router",
            "max_concurrent_requests": max_concurrent_requests,
            "max_input_tokens": max_input_tokens,
            "max_total_tokens": max_total_tokens,
            "max_stop_sequences": 4,
            **dict.fromkeys(("max_best_of", "max_client_batch_size", "validation_workers"), 2),
        }
        self.has_template = True
        self.seen, self.running, self.steps = [], 0, 0
        self.app = web.Application()
        self.app.add_routes(
            [
                web.get("/health", self.health),
                web.get("/info", self.about),
                web.get("/metrics", self.metrics),
                web.post("/generate", self.generate),
                web.post("/v1/chat/completions", self.chat),
            ]
        )

    async def health(self, request):
        return web.Response()

    async def about(self, request):
        info = dict(validate(self.info, "Info"))
        if info["version"].startswith("2."):
            info["max_input_length"] = info.pop("max_input_tokens")
        return web.json_response(info)

    async def metrics(self, request):
        steps = f'tgi_batch_inference_success{{method="decode"}} {self.steps}'
        return web.Response(text=f"tgi_queue_size 0\ntgi_batch_current_size {self.running}\n{steps}\n")

    async def generate(self, request):
        body = validate(await request.json(), "GenerateRequest")
        self.seen.append(body)
        parameters = validate(body["parameters"], "GenerateParameters")
        if parameters.get("temperature") == 0:
            raise invalid("`temperature` must be strictly positive")
        words, reason = await self.repeat(body["inputs"], parameters["max_new_tokens"], parameters)
        tokens = [{"id": 1, "text": word, "logprob": -0.5, "special": False} for word in words]
        details = {"finish_reason": reason, "generated_tokens": len(words), "prefill": [], "tokens": tokens}
        if parameters.get("top_n_tokens"):
            details["top_tokens"] = [[token] for token in tokens]
        reply = {"generated_text": " ".join(words), "details": details if parameters.get("details") else None}
        counted = {"x-prompt-tokens": str(len(body["inputs"].split()))}
        return web.json_response(validate(reply, "GenerateResponse"), headers=counted)

    async def chat(self, request):
        body = validate(await request.json(), "ChatRequest")
        self.seen.append(body)
        if body["model"] != "tgi":
            raise invalid(f"There is no adapter {body['model']}")
        if not self.has_template:
            error = {"error": "Template error: template not found", "error_type": "template_error"}
            return web.json_response(error, status=422)
        prompt = body["messages"][-1]["content"]
        words, reason = await self.repeat(prompt, body["max_tokens"], body)
        asked, made = len(prompt.split()), len(words)
        reply = {
            **dict.fromkeys(("id", "system_fingerprint"), ""),
            "model": "fake",
            "created": 0,
            "choices": [
                {"index": 0, "message": {"role": "assistant", "content": " ".join(words)}, "finish_reason": reason}
            ],
            "usage": {"prompt_tokens": asked, "completion_tokens": made, "total_tokens": asked + made},
        }
        return web.json_response(validate(reply, "ChatCompletion"))

    async def repeat(self, prompt, most, options):
        words, stops = prompt.split(), options.get("stop", [])
        if self.running >= self.info["max_concurrent_requests"]:
            raise refusal(web.HTTPTooManyRequests, "Model is overloaded", "overloaded")
        if not 0 < (options.get("top_p") or 0.5) < 1:
            raise invalid("`top_p` must be > 0.0 and < 1.0")
        if len(stops) > self.info["max_stop_sequences"]:
            raise invalid(f"`stop` supports up to 4 stop sequences. Given: {len(stops)}")
        if len(words) > (longest := self.info["max_input_tokens"]):
            raise invalid(f"`inputs` must have less than {longest} tokens. Given: {len(words)}")
        if "explode" in words:
            raise refusal(web.HTTPFailedDependency, "Request failed during generation: out of memory", "generation")
        self.running += 1
        try:
            await asyncio.sleep(0.01)
        finally:
            self.running -= 1
        self.steps += 1
        for count, word in enumerate(words[:most], 1):
            if word in stops:
                return words[:count], "stop_sequence"
        return words[:most], "length" if len(words) >= most else "eos_token"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(allow_abbrev=False)
    for flag in ("--model-id", "--revision", "--hostname", "--shard-uds-path", "--master-port", "--num-shard"):
        parser.add_argument(flag)
    for flag in ("--port", "--max-concurrent-requests", "--max-input-tokens", "--max-total-tokens"):
        parser.add_argument(flag, type=int, required=True)
    given = parser.parse_args()
    if given.hostname != "127.0.0.1":
        sys.exit("The real launcher would listen on every interface.")
    fake = FakeTGI("3.3.5", given.max_concurrent_requests, given.max_input_tokens, given.max_total_tokens)
    web.run_app(fake.app, host=given.hostname, port=given.port, shutdown_timeout=0.1)
