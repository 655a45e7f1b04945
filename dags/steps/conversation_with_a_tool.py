"""Answer customers' questions. The model first looks the order up with a tool, and then replies."""

import json

from airflow.sdk import DAG

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.operators import BatchInferenceOperator

ORDERS = {"A17": "shipped on Monday", "B42": "waiting for payment"}
PARAMETERS = {"type": "object", "properties": {"order": {"enum": list(ORDERS)}}, "required": ["order"]}
TOOL = {"name": "order_status", "strict": True, "parameters": {**PARAMETERS, "additionalProperties": False}}


def order_status(order):
    """Stand in for the shop's database."""
    return f"Order {order} is {ORDERS[order]}."


async def reply(row, llm):
    chat = [{"role": "user", "content": row["question"]}]
    tools = [{"type": "function", "function": TOOL}]
    must_use_it = {"type": "function", "function": {"name": TOOL["name"]}}
    answer = await llm(chat, sampling={"tools": tools, "tool_choice": must_use_it})
    if not answer.tool_calls:
        raise ValueError(f"The model made no whole call, and ended with {answer.finish_reason}.")
    chat.append(answer)
    for call in answer.tool_calls:
        status = await llm.once(order_status, json.loads(call.arguments)["order"])
        chat.append({"role": "tool", "tool_call_id": call.id, "content": status})
    return await llm(chat)


with DAG("conversation_with_a_tool", schedule="@daily"):
    BatchInferenceOperator(
        task_id="reply",
        engine=VLLM(model="Qwen/Qwen2.5-7B-Instruct", tool_call_parser="hermes"),
        source="s3://lake/questions/{{ ds }}/",
        destination="s3://lake/replies/{{ ds }}/",
        steps=reply,
        system="You answer for a shop. Be brief.",
        sampling={"max_tokens": 128},
    )
