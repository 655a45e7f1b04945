import datetime
import decimal
import json
import socket
import uuid
from typing import Annotated, Literal

import pydantic
import pytest

from airflow_llm_provider.errors import InvalidJob
from airflow_llm_provider.modes.structured import Structure
from airflow_llm_provider.types import Answer

OBJECT = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}


def parsed(schema, text):
    structure = Structure(schema)
    answer = structure.check(Answer(text=text))
    assert answer.text == text
    return answer.error.kind if answer.error else structure.value(answer)


@pytest.mark.parametrize("value", ["x", "</think> and ```json"])
@pytest.mark.parametrize(
    "form",
    [
        "%s",
        "```json\n%s\n```",
        "```%s```\n",
        "```` json\n%s\n````",
        "~~~json\n%s\n~~~",
        '<thinking>```json\n{"a": "draft"}\n```</thinking>%s',
        "[THINK]a[/THINK]<think>b</think>%s",
        '<think>Perhaps ```json\n{"a": "draft"}\n```</think>\n\n%s',
        "The template opened the block.</think>\nHere it is:\n```JSON\n%s\n```\nThat is all.",
    ],
)
def test_an_object_is_read_after_reasoning_and_inside_a_fence(form, value):
    assert parsed(OBJECT, form % json.dumps({"a": value})) == {"a": value}


@pytest.mark.parametrize(
    "text",
    [
        '<think>Perhaps ```json\n{"a": "draft"}\n``` or',
        '<think>{"a": "draft"}</think>',
        '<thinking>```json\n{"a": "draft"}\n```',
        '```json\n{"a": "x"}\n```\nor\n```json\n{"a": "y"}\n```',
        '```json\n{"a": "x"}\n```\nNo:\n```json\n{"a": "y',
        '```json\n{"a": 1}\n```',
        "[" * 100_000,
        "",
    ],
    ids=lambda text: text[:30],
)
def test_a_draft_or_one_of_two_objects_is_no_answer(text):
    assert parsed(OBJECT, text) == "invalid_output"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]


@pytest.mark.parametrize(
    ("annotation", "good", "stored", "bad"),
    [
        (Annotated[str, pydantic.Field(pattern=r"^\p{L}+$")], '"Žofie"', "Žofie", '"R2"'),
        (decimal.Decimal, '"12.50"', "12.50", "[]"),
        (decimal.Decimal | None, "12345678901234567890.10", "12345678901234567890.10", "true"),
        (datetime.date, '"2024-02-29"', "2024-02-29", '"next week"'),
        (datetime.datetime, '"2024-02-29T10:00:00Z"', "2024-02-29T10:00:00Z", '"2023-02-29T10:00:00Z"'),
        (datetime.timedelta, '"P3D"', "P3D", '"3 days"'),
        (uuid.UUID, f'"{uuid.UUID(int=1)}"', str(uuid.UUID(int=1)), '"1"'),
        (pydantic.AnyUrl, '"https://example.com/a"', "https://example.com/a", '"a page"'),
        (Annotated[float, pydantic.Field(multiple_of=0.01)], "19.99", 19.99, "19.995"),
        (tuple[int, str], '[1, "a"]', '[1, "a"]', '["a", 1]'),
        (set[int], "[1, 2]", [1, 2], "[1, 1]"),
        (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], '{"kind": "dog"}', {"kind": "dog"}, "{}"),
    ],
)
def test_the_json_schema_that_pydantic_writes_is_checked(annotation, good, stored, bad):
    schema = pydantic.create_model("Model", a=(annotation, ...)).model_json_schema()
    assert parsed(schema, f'{{"a": {good}}}') == {"a": stored}
    assert parsed(schema, f'{{"a": {bad}}}') == "invalid_output"


@pytest.mark.parametrize(
    ("pattern", "good", "bad"),
    [
        (r"^[\w-.]+$", "a-b.c", "a,b"),
        (r"^\d+$", "12", "12\n"),
        (r"^(?<year>\d{4})$", "2024", "٢٠٢٤"),
        (r"^(?!\.)[^]$", "\n", "."),
        (r"^{\w{,2}}\Z", "{ab}", "{abc}"),
    ],
)
def test_a_pattern_may_be_written_as_in_javascript_or_python(pattern, good, bad):
    schema = {"type": "array", "items": {"type": "string", "pattern": pattern}}
    assert [parsed(schema, json.dumps([text])) for text in (good, bad)] == [[good], "invalid_output"]


@pytest.mark.parametrize("reference", ["#/properties/a/anyOf/0", "#/definitions/A name", "#/definitions/A%20name"])
def test_the_references_that_zod_writes_are_followed(reference):
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "type": "object",
        "properties": {"a": {"anyOf": [{"type": "integer"}, {"type": "null"}]}, "b": {"$ref": reference}},
        "definitions": {"A name": {"type": "integer"}},
        "default": {"$ref": "only a value"},
    }
    assert [parsed(schema, text) for text in ('{"b": 1}', '{"b": "1"}')] == [{"a": None, "b": 1}, "invalid_output"]


@pytest.mark.parametrize("inherited", [{"$ref": "#/$defs/base"}, {"allOf": [{"$ref": "#/$defs/base"}]}])
def test_fields_beside_inherited_ones_are_kept(inherited):
    schema = {"$defs": {"base": OBJECT}, "properties": {"b": {"type": "integer"}}, **inherited}
    assert json.loads(parsed(schema, '{"a": "x", "b": 1}')) == {"a": "x", "b": 1}


def test_base64url_needs_no_padding():
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "string", "contentEncoding": "base64url"}
    assert parsed(schema, '"YQ"') == "YQ"


def test_no_schema_makes_us_fetch_anything(tmp_path):
    (tmp_path / "other.json").write_text("{}")
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/"
        file = (tmp_path / "other.json").as_uri()
        for schema in ({"$ref": url}, {"$dynamicRef": f"{url}#a"}, {"$id": url, "$ref": "other"}, {"$ref": file}):
            with pytest.raises(InvalidJob, match="isn't inside it"):
                Structure(schema)
        assert parsed({"$schema": url, "type": "integer"}, "1") == 1
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()
