"""Without a cache, overwrite asks only for the rows whose requests have changed."""

import pytest

from airflow_llm_provider.errors import TooManyErrors, WouldMixResults


def test_rows_that_moved_or_changed_only_in_an_unused_column_keep_their_answers(bench):
    prompts = [f"row {number}" for number in range(600)]
    bench.write({"prompt": prompts, "stock": [1] * 600})
    bench.run()
    bench.write({"prompt": prompts[::-1], "stock": [2] * 600})
    summary = bench.run(overwrite="inputs")
    assert (summary["reused"], summary["new_rows"], bench.fake.starts) == (600, 0, 1)
    assert {row["stock"] for row in bench.rows} == {2}
    bench.assert_answered(prompts[::-1])
    assert bench.run(overwrite=True, column_prefix="llm_", keep_columns=["prompt"])["reused"] == 600
    assert bench.run(overwrite=True, sampling={"max_tokens": 9})["reused"] == 0
    assert (
        bench.run(overwrite=True, sampling={"max_tokens": 9}, engine=bench.fake.engine({"dtype": "half"}))["reused"]
        == 0
    )
    assert sorted(file.name[0] for file in bench.destination.iterdir() if file.is_file()) == [*"____ppp"]


def test_a_sampled_answer_goes_to_one_row_only(bench):
    job = {"sampling": {"temperature": 1}, "samples": 2, "max_concurrency": 1}
    bench.write(["same"] * 3)
    bench.run(**job)
    before = [row["llm_response"] for row in bench.rows]
    bench.write(["other", *["same"] * 4])
    summary = bench.run(**job, overwrite="inputs")
    assert (summary["reused"], summary["new_rows"]) == (6, 4)
    assert [row["llm_response"] for row in bench.rows[2:8]] == before


def test_answers_that_only_the_journal_holds_are_carried_over_too(bench):
    bench.write(["a", "b", "SLOW=0.5 REJECT"])
    with pytest.raises(TooManyErrors):
        bench.run(max_error_rate=0)
    bench.fake.forget()
    prompts = bench.write(["mended", "a", "b"])
    bench.run(overwrite="inputs")
    assert bench.fake.prompts == ["mended"]
    bench.assert_answered(prompts)


def test_nothing_is_carried_over_once_a_file_that_the_engine_loads_has_changed(bench):
    (template := bench.folder / "chat.jinja").write_text("one")
    engine = bench.fake.engine({"args": ["--chat-template", str(template)]})
    bench.write({"prompt": ["a"], "stock": [1]})
    bench.run(engine=engine)
    template.write_text("two")
    bench.write({"prompt": ["a"], "stock": [2]})
    with pytest.raises(WouldMixResults, match=r"chat\.jinja was"):
        bench.run(engine=engine, overwrite="inputs")
    assert bench.run(engine=engine, overwrite=True)["reused"] == 0
