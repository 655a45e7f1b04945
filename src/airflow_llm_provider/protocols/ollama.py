"""Ollama's own routes. On OpenAI's routes it cuts a prompt that is too long, and can't be told not to."""

from collections.abc import Iterator
from typing import Any

import msgspec

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.protocols.http import HttpClient
from airflow_llm_provider.protocols.openai_embeddings import Embedding, Embeddings
from airflow_llm_provider.protocols.openai_replies import Call, Choice, Logprobs, Message, Reply, Token
from airflow_llm_provider.protocols.turns import arguments_of, inline_data
from airflow_llm_provider.protocols.usage import Usage
from airflow_llm_provider.types import Answer

#: What its root page says.
GREETING = b"Ollama is running"
_OPTIONS = {
    **{name: name for name in ("temperature", "top_p", "top_k", "min_p", "seed", "stop")},
    **{name: name for name in ("frequency_penalty", "presence_penalty")},
    **dict.fromkeys(("max_tokens", "max_completion_tokens"), "num_predict"),
}
# The first keeps the whole prompt, and the second keeps it while the answer grows.
_WHOLE = {"truncate": False, "shift": False, "stream": False}


class _Message(msgspec.Struct):
    content: str | None = None
    thinking: str | None = None
    tool_calls: list[Call] | None = None


class _Reply(msgspec.Struct):
    done_reason: str
    model: str | None = None
    message: _Message | None = None
    response: str | None = None
    logprobs: list[Token] | None = None
    prompt_eval_count: int | None = None
    eval_count: int | None = None


class _Vectors(msgspec.Struct):
    embeddings: list[list[float | None]]
    model: str | None = None
    prompt_eval_count: int | None = None


async def complete(client: HttpClient, body: dict[str, Any]) -> Answer:
    """Ask for what OpenAI's chat or completion route would give for this body."""
    route = "chat" if "messages" in body else "generate"
    reply, _ = await client.post_for(f"{client.root}/api/{route}", _own_body(body), _Reply)
    said = reply.message or _Message(reply.response)
    choice = Choice(
        message=Message(content=said.content or "", reasoning=said.thinking, tool_calls=said.tool_calls),
        finish_reason="tool_calls" if said.tool_calls and reply.done_reason == "stop" else reply.done_reason,
        logprobs=Logprobs(reply.logprobs) if reply.logprobs else None,
    )
    usage = Usage(reply.prompt_eval_count, reply.eval_count)
    if answer := Reply([choice], usage, model=reply.model).answer():
        return answer
    raise RowFailed("unavailable", f"Ollama ended with {reply.done_reason!r}, and no answer.", usage.billed())


async def embed(client: HttpClient, body: dict[str, Any]) -> list[Answer]:
    """Ask for what OpenAI's embedding route would give for this body."""
    reply, _ = await client.post_for(f"{client.root}/api/embed", body | {"truncate": False}, _Vectors)
    vectors = Embeddings(list(map(Embedding, reply.embeddings)), Usage(reply.prompt_eval_count), reply.model)
    return vectors.answers(body["input"])


def _own_body(openai: dict[str, Any]) -> dict[str, Any]:
    body = {name: value for name, value in openai.items() if name not in _OPTIONS}
    if "logit_bias" in body or body.pop("tool_choice", "auto") != "auto":
        raise RowFailed("rejected", "Ollama would ignore sampling's logit_bias and tool_choice. Leave them out.")
    # It has these two defaults on OpenAI's routes.
    options = {"temperature": 1, "top_p": 1} | {own: openai[name] for name, own in _OPTIONS.items() if name in openai}
    body["options"] = options | (body["options"] if isinstance(body.get("options"), dict) else {})
    wanted = body.pop("response_format", None)
    if isinstance(wanted, dict) and wanted.get("type", "text") != "text":
        body["format"] = wanted.get("json_schema", {}).get("schema", "json")
    if effort := body.pop("reasoning_effort", None):
        body["think"] = effort != "none" and effort
    if type(body.get("logprobs")) is int:
        body |= {"logprobs": True, "top_logprobs": body["logprobs"]}
    if "messages" in body:
        body["messages"] = list(_own_messages(body["messages"]))
    return body | _WHOLE


def _own_messages(messages: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Each part of a message's content becomes a message, as it does in Ollama's own translation."""
    tools: dict[str, str] = {}
    for message in messages:
        content = message.get("content") or ""
        *earlier, last = map(_own_part, content) if isinstance(content, list) else [{"content": content}]
        yield from ({"role": message["role"], **part} for part in earlier)
        calls = [arguments_of(call) for call in message.get("tool_calls") or ()]
        tools |= {str(call_id): name for call_id, name, _ in calls}
        yield last | {
            "role": message["role"],
            "thinking": message.get("reasoning"),
            "tool_calls": [{"id": id_, "function": {"name": name, "arguments": given}} for id_, name, given in calls],
            "tool_call_id": message.get("tool_call_id"),
            "tool_name": tools.get(str(message.get("tool_call_id")), message.get("name")),
        }


def _own_part(part: Any) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"content": text}
        case {"image_url": {"url": str(url)} | str(url)} if inline := inline_data(url):
            return {"images": [inline[1]]}
        case {"input_audio": {"data": str(data)}}:
            return {"images": [data]}
    raise RowFailed("invalid_input", f"Ollama takes text, and images and audio that are inline, not {part!r:.100}.")
