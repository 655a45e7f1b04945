import base64
import enum
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pydantic
import pytest

from airflow_llm_provider.errors import InvalidJob
from tests.support.fake_engine import answer_to, vector_of

PNG = b"\x89PNG\r\n\x1a\n"


class Mood(enum.Enum):
    GOOD = "good"
    BAD = "bad"


class Review(pydantic.BaseModel):
    mood: Mood
    stars: int = pydantic.Field(le=5)
    price: float | None = None
    tags: list[str] = []
    extra: dict[str, int] = {}
    replies: list["Review"] = []


def test_structured_answers_are_typed_and_invalid_ones_keep_their_text(bench):
    good = '{"mood": "good", "stars": 4.0, "price": 2, "extra": {"a": 1}, "replies": [{"mood": "bad", "stars": 1}]}'
    bad = [
        "Sure! It is good.",
        '{"mood": "good", "sta',
        '{"mood": "good", "stars": 6}',
        '{"mood": "bad", "stars": -1e30}',
    ]
    bench.write([f"SAY {text}" for text in (good, *bad)])
    bench.run(response_schema=Review, max_error_rate=1)
    assert bench.rows[0]["llm_parsed"] == {
        "mood": "good",
        "stars": 4,
        "price": 2.0,
        "tags": [],
        "extra": '{"a": 1}',
        "replies": ['{"mood": "bad", "stars": 1, "price": null, "tags": [], "extra": {}, "replies": []}'],
    }
    assert bench.errors == dict.fromkeys([1, 2, 3, 4], "invalid_output")
    assert [(row["llm_response"], row["llm_parsed"]) for row in bench.rows[1:]] == [(text, None) for text in bad]
    assert bench.fake.requests[0]["body"]["response_format"]["json_schema"]["schema"] == Review.model_json_schema()


def test_embeddings_go_many_to_a_request_and_one_bad_row_spoils_no_other(bench):
    texts = [f"text {number:03}" for number in range(300)]
    texts[10] += " REJECT"
    bench.write(texts)
    bench.run(mode="embedding")
    expected = [None if number == 10 else vector_of(text) for number, text in enumerate(texts)]
    assert [row["llm_embedding"] for row in bench.rows] == expected
    assert pq.read_table(bench.destination).schema.field("llm_embedding").type == pa.list_(pa.float32())
    assert max(len(request["body"]["input"]) for request in bench.fake.requests) == 64
    bench.fake.forget()
    bench.run(mode="embedding", engine=bench.fake.engine({"max_model_len": 9}))
    assert bench.fake.prompts == [texts[10]]
    assert [row["llm_embedding"] for row in bench.rows] == expected


def test_each_sample_is_a_row_with_a_seed_of_its_own(bench):
    bench.write(["a", "b"])
    summary = bench.run(samples=3, sampling={"temperature": 1, "seed": 10})
    assert [(row["llm_row_id"], row["llm_sample"], row["llm_response"]) for row in bench.rows] == [
        (f"a.parquet:{number}", sample, f"{answer_to(prompt)} sample {10 + sample}")
        for number, prompt in enumerate("ab")
        for sample in range(3)
    ]
    assert summary["rows"] == 6


@pytest.mark.parametrize("stored", [lambda settings: settings, lambda settings: settings and json.dumps(settings)])
def test_a_column_gives_each_row_its_sampling_and_adapter(bench, stored):
    settings = [{"max_tokens": 5}, {"adapter": "an-adapter"}, None, {"top_p": 7.0}, {"adapter": "unknown"}]
    bench.write({"prompt": list("abcde"), "settings": list(map(stored, settings))})
    bench.run(sampling_column="settings", sampling={"max_tokens": 9}, max_error_rate=1)
    sent = {
        request["prompt"]: (request["body"]["max_tokens"], request["body"]["model"]) for request in bench.fake.requests
    }
    assert sent == {"a": (5, "fake/model"), "b": (9, "an-adapter"), "c": (9, "fake/model")}
    assert bench.errors == {3: "invalid_input", 4: "rejected"}


def test_a_long_document_is_shortened_to_fit_and_the_instruction_stays_whole(bench):
    words = [f"w{number}" for number in range(5000)]
    bench.write({"doc": ["short", " ".join(words)]})
    engine = bench.fake.engine(context=100)
    summary = bench.run(
        engine=engine, prompt="Read ${doc} Now answer.", truncate_column="doc", sampling={"max_tokens": 20}
    )
    _short, fitted, _refused = sorted(map(str.split, bench.fake.prompts), key=len)
    assert (fitted[:77], fitted[78:]) == (["Read", *words[:76]], ["Now", "answer."])
    assert [row["llm_input_truncated"] for row in bench.rows] == [False, True]
    assert bench.rows[1]["doc"] == " ".join(words)
    assert summary["truncated"] == 1


def test_log_likelihoods_cover_only_each_choices_own_tokens(bench):
    bench.write({"prompt": ["The sky is", "x"], "choices": [["very green", "blue"], []]})
    bench.run(mode="loglikelihood", choices_column="choices")
    row = bench.rows[0]
    assert (row["llm_loglikelihoods"], row["llm_response"], row["llm_completion_tokens"]) == ([-9, -4], "blue", 3)
    assert bench.errors == {1: "invalid_input"}


def test_images_come_from_bytes_or_an_address(bench):
    (bench.folder / "cat.png").write_bytes(PNG + b"file")
    paths = [None, str(bench.folder / "cat.png"), str(bench.folder / "gone.png"), None]
    images = [
        {"bytes": data, "path": path} for data, path in zip([PNG + b"bytes", None, None, b"text"], paths, strict=True)
    ]
    bench.write({"image": images})
    bench.run(prompt="Describe it.", image_columns=["image"], max_error_rate=1)
    sent = sorted((request["body"]["messages"][0]["content"] for request in bench.fake.requests), key=str)
    assert sent == [
        [
            {
                "type": "image_url",
                "image_url": {"url": f"data:image/png;base64,{base64.b64encode(PNG + end).decode()}"},
            },
            {"type": "text", "text": "Describe it."},
        ]
        for end in (b"bytes", b"file")
    ]
    assert bench.errors == {2: "invalid_input", 3: "invalid_input"}


def test_an_openai_batch_file_runs_as_it_is_and_keeps_custom_id(bench, caplog):
    bodies = [
        {"model": "another", "messages": [{"role": "user", "content": "one"}], "max_completion_tokens": 7},
        {"messages": [{"role": "user", "content": "two"}], "stream": False, "ignore_eos": True},
    ]
    lines = [
        {"custom_id": f"r{n}", "method": "POST", "url": "/v1/chat/completions", "body": body}
        for n, body in enumerate(bodies)
    ]
    bench.source.mkdir()
    (bench.source / "batch.jsonl").write_text("\n".join(map(json.dumps, lines)))
    with pytest.raises(InvalidJob, match='Set mode="chat"'):
        bench.run(mode="embedding")
    bench.run(max_concurrency=1)
    assert [(row["custom_id"], row["llm_response"]) for row in bench.rows] == [
        ("r0", answer_to("one")),
        ("r1", answer_to("two")),
    ]
    first, second = (request["body"] for request in bench.fake.requests)
    assert (first["max_tokens"], second["ignore_eos"]) == (7, True)
    assert "name the model another" in caplog.text


def test_an_embedding_jobs_tokens_are_in_the_summary_and_the_report(bench):
    bench.write(100)
    summary = bench.run(mode="embedding", engine=bench.fake.engine(embedding_tokens=10))
    assert summary["prompt_tokens"] == summary["paid"]["prompt_tokens"] == 1000
    assert "1,000" in (bench.destination / "_report.html").read_text()
