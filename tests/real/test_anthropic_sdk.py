"""The Anthropic engine's bodies are held to the types of Anthropic's own SDK, which comes with vLLM."""

import json
import subprocess

from airflow_llm_provider.protocols.anthropic.bodies import request_body
from airflow_llm_provider.protocols.anthropic.prefixes import SharedPrefixes
from tests.support.anthropic_requests import WITH_FILES, WITH_TOOLS
from tests.support.real import VENVS

# Validation drops the keys that the types don't know, so a body is right if it comes back whole.
CHECK = """
import json, sys
from collections.abc import Iterator
from anthropic.types.message_create_params import MessageCreateParamsNonStreaming
from pydantic import TypeAdapter

def plain(value):
    if isinstance(value, dict):
        return {key: plain(inner) for key, inner in value.items()}
    return [plain(item) for item in value] if isinstance(value, (list, Iterator)) else value

types = TypeAdapter(MessageCreateParamsNonStreaming)
print(json.dumps([plain(types.validate_python(body)) for body in json.load(sys.stdin)]))
"""


def test_the_sdks_types_take_every_part_of_a_body():
    bodies, prefixes = [request_body("m", request) for request in (WITH_TOOLS, WITH_FILES) * 2], SharedPrefixes()
    for body in bodies:
        prefixes.mark(body)
    sent = json.dumps([*bodies, bodies[0] | {"stop": ["OpenAI's name"]}])
    checked = subprocess.run([VENVS / "vllm/bin/python", "-c", CHECK], input=sent, capture_output=True, text=True)
    assert checked.returncode == 0, checked.stderr
    assert json.loads(checked.stdout) == [*bodies, bodies[0]]
