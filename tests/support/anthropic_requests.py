"""Requests that use all that the Anthropic engine can say. The real tests hold their bodies to Anthropic's SDK."""

from airflow_llm_provider.types import Answer, Request, ToolCall

WEATHER = {"type": "object", "properties": {"city": {"type": "string", "maxLength": 9}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks", "parameters": WEATHER}}]
THOUGHTS = [{"type": "thinking", "thinking": "hm", "signature": "c2ln"}, {"type": "redacted_thinking", "data": "eA=="}]
CALLS = [ToolCall("a", "weather", '{"city":"Oslo"}'), ToolCall("b", "weather", '{"city":"Rome"}')]
CALLED = Answer(text="", tool_calls=CALLS, message_fields={"thinking_blocks": THOUGHTS})

WITH_TOOLS = Request(
    "chat",
    [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Oslo or Rome?"},
        CALLED.message,
        {"role": "tool", "tool_call_id": "a", "content": "Snow"},
        {"role": "tool", "tool_call_id": "b", "content": "Sun"},
    ],
    {"max_tokens": 99, "temperature": "default", "tools": TOOLS, "tool_choice": "auto", "reasoning_effort": "low"},
)
WITH_FILES = Request(
    "chat",
    [
        {
            "role": "user",
            "content": [
                {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}},
                {"type": "file", "file": {"file_data": "data:application/pdf;base64,BBBB"}},
                {"type": "text", "text": "Where?"},
            ],
        }
    ],
    {
        "max_tokens": 99,
        "stop": ["END"],
        "tools": [{"type": "function", "function": {"name": "weather", "strict": True, "parameters": WEATHER}}],
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": WEATHER}},
    },
)
