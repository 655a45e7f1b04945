"""The user's pydantic model decides what a valid answer is, and what it holds."""

import asyncio
import datetime
import json
import math

import pyarrow as pa
import pytest
from pydantic import BaseModel, ConfigDict, Field, computed_field, field_validator

from airflow_llm_provider.engines import VLLM
from airflow_llm_provider.job import InferenceOptions
from airflow_llm_provider.modes.asker import Asker
from airflow_llm_provider.protocols.strict import with_strict
from airflow_llm_provider.testing import run_steps
from airflow_llm_provider.types import Answer, ToolCall


class Ticket(BaseModel):
    label: str = Field(serialization_alias="Label")
    urgent: bool = False
    at: datetime.datetime | None = None

    @field_validator("label")
    @classmethod
    def known(cls, label):
        if label == "exit":
            raise SystemExit
        return {"bug": "BUG"}[label]

    @computed_field
    def letters(self) -> int:
        return len(self.label)


HELD = {"Label": "BUG", "urgent": False, "at": "2026-01-02T03:04:00", "letters": 3}
WRITTEN = {"label": "bug", "at": "2026-01-02T03:04:00"}


class Replying(Asker):
    def __init__(self, reply):
        super().__init__(None)
        self.reply = reply if isinstance(reply, Answer) else Answer(text=json.dumps(reply))

    async def ask(self, request):
        request.digest(b"")
        return self.reply


def answer(schema, reply, *, for_caller=False):
    """Return a row's result, and its typed column's value."""
    job = InferenceOptions.parse({"engine": VLLM(model="m"), "response_schema": schema})
    mode = job.make_mode(pa.schema({"prompt": pa.string()}))
    mode.for_caller = for_caller
    result = asyncio.run(mode.answer(mode.prepare({"prompt": "Hi"})[0], asker := Replying(reply)))
    assert mode.result_of(asker.reply) == mode.result_of(result) == result
    return result, None if for_caller else mode.columns()["parsed"].array("parsed", [result])[0].as_py()


def test_the_column_holds_what_the_model_holds():
    result, value = answer(Ticket, WRITTEN)
    assert (json.loads(result.text), value) == (WRITTEN, HELD)
    assert answer(Ticket, WRITTEN, for_caller=True)[0].parsed == Ticket(**WRITTEN)
    assert answer({"type": "object"}, WRITTEN, for_caller=True)[0].parsed == WRITTEN


@pytest.mark.parametrize("for_caller", [False, True])
@pytest.mark.parametrize("reply", [{"label": "other"}, {"label": "exit"}, {}, Answer(text="[" * 100_000), Answer()])
def test_what_the_model_rejects_is_invalid(reply, for_caller):
    result, value = answer(Ticket, reply, for_caller=for_caller)
    assert (result.error.kind, result.parsed, value) == ("invalid_output", None, None)


def test_a_steps_function_s_model_is_stored_whole():
    class Scored(Ticket):
        score: float

    async def steps(row, llm):
        return Scored(**WRITTEN, score=math.inf)

    (row,) = run_steps(steps, [{"text": ""}], [], output_schema=Scored)
    assert row["llm_output"] == {**HELD, "score": math.inf}


def test_keys_that_a_schema_allows_beside_its_own_are_kept():
    class Open(BaseModel):
        model_config = ConfigDict(extra="allow")
        a: int

    for schema in (Open, Open.model_json_schema()):
        assert json.loads(answer(schema, {"a": 1, "b": 2})[1]) == {"a": 1, "b": 2}


def test_an_integer_keeps_every_digit_or_is_the_row_s_error():
    class Large(BaseModel):
        n: int = Field(le=10**20)

    for schema in (Large, Large.model_json_schema()):
        assert answer(schema, {"n": 5})[1] == {"n": 5}
        assert answer(schema, {"n": 10**19})[0].error.kind == "invalid_output"
    assert answer({"type": "integer"}, Answer(text="9007199254740993.0"))[1] == 9007199254740993


@pytest.mark.parametrize("schema", [Ticket, {"type": "object"}])
def test_a_call_of_a_tool_needn_t_fit_the_schema(schema):
    called = Answer(text="Let me look.", finish_reason="tool_calls", tool_calls=[ToolCall("1", "find", "{}")])
    assert answer(schema, called) == (called, None)

    async def steps(row, llm):
        return (await llm("Hi", response_schema=schema)).tool_calls[0].name

    assert run_steps(steps, [{"text": ""}], [called])[0]["llm_response"] == "find"


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Node(BaseModel, extra="forbid"):
    name: str | None
    children: list["Node"]


class Tree(BaseModel, extra="forbid"):
    root: Node


@pytest.mark.parametrize(
    ("schema", "is_strict"),
    [
        (closed(a={"type": "string", "enum": ["x"]}, default={"type": ["integer", "null"], "maximum": 5}), True),
        (Tree.model_json_schema(), True),
        (Ticket.model_json_schema(), False),
        ({**closed(a={"type": "string"}), "required": []}, False),
        (closed(a={"type": "object"}), False),
        (closed(a={}), False),
        (closed(a=True), False),
        (closed(a={"type": "string", "format": "uri"}), False),
        (closed(a={"type": "array", "items": {"type": "string"}, "uniqueItems": True}), False),
        (closed(a={"type": "integer", "enum": list(range(1001))}), False),
        ({"type": "array", "items": {"type": "string"}}, False),
    ],
)
def test_a_schema_is_strict_only_if_it_keeps_openai_s_rules(schema, is_strict):
    sent = with_strict({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}, "m")
    assert sent["json_schema"] == {"name": "answer", "schema": schema} | ({"strict": True} if is_strict else {})
