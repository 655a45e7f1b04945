"""No name of a user's column has a meaning of its own."""

import json

import pytest

NAME = "__llm_as_written__"


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_column_may_have_the_name_that_plans_once_used(bench, kind):
    bench.write({NAME: ["a", "b"], "n": [1, 2]})
    if kind == "jsonl":
        (bench.source / "a.parquet").unlink()
        (bench.source / "a.jsonl").write_text("\n".join(json.dumps({NAME: x, "n": n}) for n, x in enumerate("ab", 1)))
    for new_rows in (2, 0):
        assert bench.run(prompt=f"${{{NAME}}} ${{n}}")["new_rows"] == new_rows
    assert sorted(bench.fake.prompts)[-2:] == ["a 1", "b 2"]
    assert [row[NAME] for row in bench.rows] == ["a", "b"]
