"""Turns a request, whose messages and options are OpenAI's, into a body for the Messages API."""

from collections.abc import Mapping
from typing import Any

from airflow_llm_provider.errors import RowFailed
from airflow_llm_provider.protocols.anthropic.schemas import output_schema
from airflow_llm_provider.protocols.turns import arguments_of, inline_data
from airflow_llm_provider.types import Message, Request

Block = dict[str, Any]

_NAMES = {"max_tokens": "max_tokens", "stop": "stop_sequences", "top_p": "top_p", "top_k": "top_k", "tools": "tools"}
_CHOICES = {"auto": "auto", "none": "none", "required": "any"}
_EFFORTS = ("low", "medium", "high", "xhigh", "max")
_OWN_BLOCKS = ("image", "document", "search_result", "tool_use", "tool_result", "thinking", "redacted_thinking")


def request_body(model: str, request: Request) -> dict[str, Any]:
    """Make the body, or raise ``RowFailed`` if the API has no way to say what the request holds."""
    assert not isinstance(request.prompt, str)
    system: list[Block] = []
    turns: list[Message] = []
    for message in request.prompt:
        role, blocks = _turn(message)
        if role == "system" and not turns:
            system += blocks
        elif turns and turns[-1]["role"] == role:  # The results of several tools must be in one turn.
            turns[-1]["content"] += blocks
        elif blocks:
            turns.append({"role": role, "content": blocks})
    if not turns:
        raise RowFailed("invalid_input", "Anthropic needs a message besides the system's.")
    return {"model": model, **({"system": system} if system else {}), "messages": turns, **options(request.sampling)}


def options(sampling: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling under Anthropic's names."""
    body = {own: sampling[name] for name, own in _NAMES.items() if name in sampling}
    if sampling.get("temperature", "default") != "default":
        body["temperature"] = sampling["temperature"]
    if body.get("top_k", 1) < 1:  # This stands for no limit.
        del body["top_k"]
    if "tool_choice" in sampling:
        body["tool_choice"] = _tool_choice(sampling["tool_choice"])
    output = {}
    match sampling.get("reasoning_effort"):
        case None:
            pass
        case "none":
            body["thinking"] = {"type": "disabled"}
        case effort if effort in _EFFORTS:
            body["thinking"], output["effort"] = {"type": "adaptive", "display": "summarized"}, effort
        case effort:
            raise RowFailed("rejected", f"Anthropic has no effort {effort!r}. It has: none, {', '.join(_EFFORTS)}.")
    match sampling.get("response_format"):
        case None | {"type": "text"}:
            pass
        case {"json_schema": {"schema": dict(schema)}}:
            output["format"] = {"type": "json_schema", "schema": output_schema(schema)}
        case _:
            raise RowFailed("rejected", "Anthropic writes JSON only to a schema. Give the job a response_schema.")
    body |= sampling.get("extra_body", {})
    if "tools" in body:
        if not (isinstance(body["tools"], list) and all(isinstance(tool, dict) for tool in body["tools"])):
            raise RowFailed("rejected", "Anthropic's tools must be a list of objects.")
        body["tools"] = list(map(_tool, body["tools"]))
    if output:
        own = body.get("output_config")
        body["output_config"] = (own if isinstance(own, dict) else {}) | output
    return body


def _turn(message: Message) -> tuple[str, list[Block]]:
    role, content = message["role"], message.get("content") or []
    parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
    blocks = [block for block in map(_block, parts) if block.get("text") != ""]  # It refuses an empty text.
    if role == "tool":
        return "user", [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": blocks}]
    if role == "assistant":
        calls = map(arguments_of, _listed(message, "tool_calls"))
        uses = [{"type": "tool_use", "id": call_id, "name": name, "input": given} for call_id, name, given in calls]
        return role, [*map(_block, _listed(message, "thinking_blocks")), *blocks, *uses]
    if role not in ("user", "system", "developer"):
        raise RowFailed("invalid_input", f"Anthropic has no role {role!r:.50}. Use system, user, assistant or tool.")
    return "user" if role == "user" else "system", blocks


def _listed(message: Message, name: str) -> list[Any]:
    if not isinstance(items := message.get(name) or [], list):
        raise RowFailed("invalid_input", f"A message's {name} must be a list.")
    return items


def _block(part: Any) -> Block:
    """Return a new block, so that a mark for the cache leaves the request as it is."""
    match part:
        case {"type": "text", "text": str()}:
            return dict(part)
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return {"type": "image", "source": _source(url)}
        case {"type": "file", "file": {"file_data": str(url)}} if inline_data(url):
            return {"type": "document", "source": _source(url)}
        case {"type": kind} if kind in _OWN_BLOCKS:
            return dict(part)
    raise RowFailed("invalid_input", f"Anthropic takes text, images and PDF files, not {part!r:.100}.")


def _source(url: str) -> dict[str, str]:
    if inline := inline_data(url):
        return {"type": "base64", "media_type": inline[0], "data": inline[1]}
    return {"type": "url", "url": url}


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(function := tool.get("function"), dict):
        return dict(tool)  # It is written in Anthropic's own form.
    schema = function.get("parameters") or {"type": "object", "properties": {}}
    kept = {name: function[name] for name in ("name", "description", "strict") if function.get(name) is not None}
    return kept | {"input_schema": output_schema(schema) if function.get("strict") else schema}


def _tool_choice(choice: Any) -> Any:
    match choice:
        case str() if choice in _CHOICES:
            return {"type": _CHOICES[choice]}
        case {"function": {"name": name}}:
            return {"type": "tool", "name": name}
    return choice
