"""What a release stored opens in every later one. Never regenerate these folders: add another for a new version."""

import shutil
from pathlib import Path

from tests.support.fake_engine import answer_to


def test_a_half_finished_destination_of_format_1_resumes(bench):
    """It has a part with an answer and a lasting error, an earlier manifest, and one answer in the journal."""
    shutil.copytree(Path(__file__).with_name("format-1"), bench.destination)
    assert "Rows: 3 of 4 done" in bench.cli("status", "out").stdout
    bench.write({"prompt": ["one", "REJECT"], "n": [1, 2]}, "a.parquet")
    bench.write({"prompt": ["three", "wait WAIT"], "n": [3, 4]}, "b.parquet")
    (bench.fake.folder / "go").touch()
    bench.run(prompt="Say ${prompt}")
    assert bench.fake.prompts == ["Say wait WAIT"]
    expected = [answer_to("Say one"), None, answer_to("Say three"), answer_to("Say wait WAIT")]
    assert [row["llm_response"] for row in bench.rows] == expected
