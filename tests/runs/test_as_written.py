"""What the user wrote reaches the model, whatever the other rows and files hold."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_llm_provider.errors import InvalidJob, StorageError, WouldMixResults
from airflow_llm_provider.job import parse_jobs
from airflow_llm_provider.planning import check_jobs
from airflow_llm_provider.sources.files import FileSource
from airflow_llm_provider.storage import Storage
from airflow_llm_provider.types import Answer

HI = [{"role": "user", "content": "Hi"}]


def write(bench, name, content):
    bench.source.mkdir(exist_ok=True)
    text = content if isinstance(content, str) else "".join(json.dumps(row) + "\n" for row in content)
    (bench.source / name).write_text(text)


def plan_of(bench, **arguments):
    (planned,) = check_jobs(parse_jobs(bench.job(max_error_rate=1, **arguments)), {})
    return planned, planned.plan


def prompts_of(bench, **arguments):
    """Return what each row would send, or the kind of its error."""
    planned, plan = plan_of(bench, **arguments)
    parts = [next(planned.render([part])) for part in plan.parts.values()]
    rows = [row for part in parts for row in part.rows]
    return [row.error.kind if isinstance(row, Answer) else row.requests[0].prompt for row in rows]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.floats(-9, 9) | st.text("aé1", max_size=2),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)
ROWS = st.lists(st.dictionaries(st.sampled_from("vw"), JSON | st.just(10**30)), min_size=1, max_size=3)


@settings(derandomize=True, deadline=None, database=None, max_examples=30, suppress_health_check=list(HealthCheck))
@given(ROWS, ROWS)
def test_any_json_reaches_the_prompt_as_it_was_written(bench, first, second):
    first = [{"v": None}, *first]
    write(bench, "a.jsonl", first)
    write(bench, "b.json", json.dumps(second))
    rows = first + second
    assert prompts_of(bench, prompt=json.dumps, mode="completion") == list(map(json.dumps, rows))
    values = [row.get("v") for row in rows]
    texts = [
        json.dumps(v, ensure_ascii=False) if isinstance(v, list | dict) else "" if v is None else v for v in values
    ]
    assert prompts_of(bench, prompt="<${v:-}>", mode="completion") == [f"<{text}>" for text in texts]


def test_results_keep_typed_columns_while_prompts_keep_their_own_values(bench):
    write(bench, "a.jsonl", [{"specs": {"colour": "red"}, "n": 4}, {"specs": {"volts": 12}, "n": 4.5}])
    bench.write({"specs": [{"colour": "blue", "volts": 5}], "n": [0.5]}, "b.parquet")
    bench.run(prompt="${specs} ${n}")
    expected = ['{"colour": "red"} 4', '{"volts": 12} 4.5', '{"colour": "blue", "volts": 5} 0.5']
    assert sorted(bench.fake.prompts) == sorted(expected)
    assert {name: value for name, value in bench.rows[0].items() if not name.startswith("llm_")} == {
        "specs": {"colour": "red", "volts": None},
        "n": 4.0,
    }


def test_a_parquet_rows_prompt_keeps_its_files_types_when_more_files_come(bench):
    bench.write({"specs": [{"volts": 12}], "n": [4]}, "b.parquet")
    alone = prompts_of(bench, prompt="${specs} ${n}", mode="completion")
    bench.write({"specs": [{"colour": "red", "volts": 0.5}], "n": [4.5]}, "a.parquet")
    assert prompts_of(bench, prompt="${specs} ${n}", mode="completion")[1:] == alone == ['{"volts": 12} 4']


def test_a_field_is_found_beside_rows_that_hold_text(bench):
    write(bench, "a.jsonl", [{"specs": {"volts": 12}}, {"specs": "unknown"}, {"specs": [1]}])
    assert prompts_of(bench, prompt="${specs.volts:-none}", mode="completion") == ["12", "none", "none"]


def test_a_function_reads_a_key_that_only_other_rows_have_as_none(bench):
    write(bench, "a.jsonl", [{"a": [{"x": 1}]}, {"a": [{"y": 2}], "b": 3}])
    found = prompts_of(bench, prompt=lambda row: f"{row['b']} {row['a'][0]['y']}", mode="completion")
    assert found == ["None None", "3 2"]
    with pytest.raises(InvalidJob, match="KeyError"):
        prompts_of(bench, prompt=lambda row: f"{row['misspelt']}")


def test_a_steps_function_gets_its_row_as_a_prompt_function_does(bench):
    async def steps(row, llm):
        return f"{row} {row['b']}"

    write(bench, "a.jsonl", [{"a": 1}, {"b": 2, "a": 0.5}])
    bench.run(steps=steps)
    assert [row["llm_response"] for row in bench.rows] == ["{'a': 1} None", "{'b': 2, 'a': 0.5} 2"]


def test_each_rows_own_value_says_whether_it_is_a_conversation(bench):
    mixed = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    prices = [{"from": "May", "value": 3}]
    chats = [mixed, [{"from": "human", "value": "Hi"}], json.dumps(HI), "Hi", prices, [{"role": "user", "content": 4}]]
    write(bench, "a.jsonl", [{"chat": chat} for chat in chats])
    asked = [[{"role": "user", "content": text}] for text in (json.dumps(prices), "4")]
    assert prompts_of(bench, prompt="${chat}") == [mixed, HI, HI, HI, *asked]


def test_a_conversation_may_be_a_field_and_be_followed_by_a_line_break(bench):
    write(bench, "a.jsonl", [{"data": {"chat": HI}}])
    assert prompts_of(bench, prompt="${data.chat}\n") == [HI]


def test_a_column_that_two_files_spell_differently_is_refused(bench):
    write(bench, "a.csv", "Text\nHi\n")
    write(bench, "b.csv", "text\nHo\n")
    with pytest.raises(InvalidJob, match=r"a\.csv has the column 'Text', and b\.csv has 'text'"):
        prompts_of(bench, prompt="${text:-none}", mode="completion")
    write(bench, "a.csv", "Text,text\nA,Hi\n")
    assert prompts_of(bench, prompt="${text:-none}", mode="completion") == ["Hi", "Ho"]


def test_sharegpt_turns_in_parquet_get_their_roles(bench):
    speakers = {"system": "system", "human": "user", "gpt": "assistant"}
    bench.write({"conversations": [[{"from": speaker, "value": "Hi"} for speaker in speakers]]})
    assert prompts_of(bench, prompt="${conversations}") == [[{"role": r, "content": "Hi"} for r in speakers.values()]]
    assert prompts_of(bench, prompt="${conversations}", mode="embedding")[0].startswith('[{"from": "system"')


def test_a_title_above_a_csv_header_is_proved_only_by_a_column_that_the_job_names(bench):
    write(bench, "a.csv", "Reviews\nname,text\nAl,Hi\n")
    function = {"prompt": lambda row: row["text"]}
    assert prompts_of(bench, prompt="${text}") == prompts_of(bench, **function, csv={"skip_rows": 1}) == [HI]
    with pytest.raises(InvalidJob, match="skip_rows"):
        prompts_of(bench, **function)


def test_an_odd_value_from_a_function_is_sent_or_is_that_rows_error(bench):
    loop = []
    loop.append(loop)
    odd = [np.str_("Hi"), "Hi\ud83d", [{"role": np.str_("user"), "content": "\ud83d\ude00"}], np.array(HI)]
    odd += [[{**HI[0], "n": 2**100}], [{**HI[0], "n": object()}], loop]
    bench.write({"n": range(len(odd))})
    bench.run(prompt=lambda row: odd[row["n"]], max_error_rate=1)
    assert set(bench.fake.prompts) == {"Hi", "Hi\ufffd", "😀"}
    assert bench.errors == dict.fromkeys([4, 5, 6], "invalid_input")


def test_a_number_too_large_for_a_request_is_that_rows_error(bench):
    own = [{"seed": 1}, {"seed": 2**100}, {"seed": 2**64 - 1}, {"max_tokens": 2**100}, {"extra_body": {"n": -(2**70)}}]
    write(bench, "a.jsonl", [{"prompt": "Hi", "own": each} for each in own])
    assert prompts_of(bench, sampling_column="own", samples=2) == [HI] * 2 + ["invalid_input"] * 8


NAMES = ["a b", "50%25", "#1", "why?", "a[1]", "x*y", "[x]*", "é\n😀", " x ", "a:1"]
NAMES = [f"{name}.csv" for name in NAMES]


def test_any_file_name_works_in_a_folder_and_alone(bench):
    for number, name in enumerate(NAMES):
        write(bench, name, f"prompt\n{number}\n")
        assert prompts_of(bench, source=bench.source / name, mode="completion") == [str(number)]
    bench.run()
    assert [row["llm_row_id"] for row in bench.rows] == [f"{name}:0" for name in sorted(NAMES)]


def test_a_name_that_is_also_a_glob_of_others_is_refused(bench):
    for name in ("a*.csv", "ab.csv"):
        write(bench, name, f"prompt\n{name}\n")
    with pytest.raises(InvalidJob, match=r"a\*\.csv is the name of a file"):
        plan_of(bench, source=bench.source / "a*.csv")
    assert prompts_of(bench, source=bench.source / "a[*].csv", mode="completion") == ["a*.csv"]


def test_a_name_that_is_not_text_is_refused_by_name(bench):
    write(bench, name := os.fsdecode(b"caf\xe9.csv"), "prompt\nHi\n")
    for source in (bench.source, bench.source / name):
        with pytest.raises(InvalidJob, match=r"caf\\udce9\.csv.* Rename"):
            plan_of(bench, source=source)


def test_a_shard_that_is_rewritten_in_place_while_it_is_read_fails(bench):
    write(bench, "a.csv", "prompt\n" + ("old " * 250 + "\n") * 20_000)
    source = FileSource(Storage(), [str(bench.source)])
    batches = source.read(source.shards()[0], pa.schema({"prompt": pa.string()}))
    next(batches)
    with (bench.source / "a.csv").open("r+") as file:
        file.write("prompt\n" + ("new " * 250 + "\n") * 20_000)
    with pytest.raises(StorageError, match="changed"):
        list(batches)


@pytest.mark.parametrize(
    ("name", "at", "count"),
    [("a.parquet", 0, 3), ("a.parquet", 90_000, 1), ("a.parquet", 90_000, 8), ("a.jsonl", 90_000, 4), ("a.csv", 5, 4)],
)
def test_a_few_huge_rows_make_neither_many_parts_nor_a_huge_one(bench, name, at, count):
    prompts = [f"A short review, which has the number {number}" for number in range(100_000)]
    prompts[at : at + count] = [str(number) * 10**7 for number in range(count)]
    if name == "a.parquet":
        bench.write(prompts)
    else:
        write(bench, name, "\n".join(["prompt", *prompts]) if name == "a.csv" else [{"prompt": p} for p in prompts])
    parts = list(plan_of(bench)[1].parts.values())
    assert len(parts) < 150
    assert [part.start for part in parts] + [100_000] == [0] + [part.stop for part in parts]
    assert max(sum(map(len, prompts[part.start : part.stop])) for part in parts) < 21 * 10**6


def as_an_earlier_release_left_it(bench):
    """Take the version of the reading out of the plan. The parts are then known by their digests."""
    plan = json.loads((path := bench.destination / "_plan.json").read_text())
    footers = [pq.read_metadata(part).metadata[b"airflow_llm_provider"] for part in bench.destination.glob("part-*")]
    for shard in plan["shards"]:
        shard.pop("read_as", None)
        shard["verified"] = [json.loads(footer)["seal"]["key"] for footer in footers]
    del plan["reading"]
    path.write_text(json.dumps(plan | {"format_version": 1}))
    bench.fake.forget()


def test_an_older_destination_is_left_as_it_is_until_something_is_added(bench):
    write(bench, "a.csv", "\n\nprompt\nGood\n")
    write(bench, "b.csv", "prompt\nGreat\nprompt\nCheap\n")
    bench.run(csv={"skip_rows": 2})  # This loses two rows of the second file, as an older reading could.
    as_an_earlier_release_left_it(bench)
    assert bench.run()["new_rows"] == 0
    bench.assert_answered(["Good", "Cheap"])

    write(bench, "c.csv", "prompt\nNew\n")
    with pytest.raises(WouldMixResults, match=r"b.csv was read as 1 row\(s\), and is now read as 3\nAn earlier rel"):
        bench.run()
    bench.assert_answered(["Good", "Cheap"])
    bench.run(overwrite="inputs")
    bench.assert_answered(["Good", "Great", "prompt", "Cheap", "New"])
    assert "Good" not in bench.fake.prompts


def test_other_csv_options_count_the_rows_again(bench):
    write(bench, "a.csv", 'prompt\n"One\nTwo"\n')
    bench.run()
    with pytest.raises(WouldMixResults, match="is now read as 2"):
        bench.run(csv={"quote": None})
