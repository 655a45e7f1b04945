"""A benchmark's definition follows from what it asks, and never from the text of its code."""

import pytest

from tests.support.suites import write_lines

PROMPT = """
def ask(row):  # {comment}
    return " ".join(HINTS[tag] for tag in row["tags"]) + f" {{row['question']}} {{row['said']}}"
"""
STEPS = """
async def ask(row, llm):  # {comment}
    await llm.once(print, "A tool was called.")
    draft = await llm(f"Think about {{row['question']}}")
    return await llm(f"{{draft.text}} {{HINTS[row['tags'][0]]}} {{row['said']}}")
"""
HINTS = {"common": "Be exact.", "rare": "Be brief."}


def benchmark(nights, argument, comment="", hints=HINTS, wrong=(), **options):
    """Only the last row has the rare tag."""
    scope = {"HINTS": hints}
    exec({"prompt": PROMPT, "steps": STEPS}[argument].format(comment=comment), scope)
    quiz = nights.quiz("sums", **options) | {"prompt": None, argument: scope["ask"]}
    tags = [["common"]] * 19 + [["rare"]]
    rows = [{"question": f"q{n}", "gold": n, "said": f"SAY {n - (n in wrong)}", "tags": tags[n]} for n in range(20)]
    write_lines(quiz["source"], rows)
    return [quiz]


@pytest.mark.parametrize("argument", ["prompt", "steps"])
def test_an_edited_comment_and_other_rows_are_no_change_and_an_edited_instruction_is_one(nights, argument, capsys):
    nights.run(1, benchmark(nights, argument))
    assert capsys.readouterr().out.count("A tool was called.") == (20 if argument == "steps" else 0)
    assert nights.run(2, benchmark(nights, argument, "A new comment.", wrong=range(15)))["verdict"] == "regressed"
    edited = nights.run(3, benchmark(nights, argument, hints=HINTS | {"rare": "Be long."}))
    assert edited["verdict"] == "inconclusive"
    assert "its definition has changed, in the function's prompts." in edited["message"]


def test_an_instruction_shows_around_a_column_that_the_results_leave_out(nights):
    def quiz(instruction):
        kept = {"keep_columns": ["question", "gold"]}
        return [nights.quiz("sums", prompt=lambda row: f"{instruction} {row['said']}", **kept)]

    verdicts = [nights.run(day, quiz(text))["verdict"] for day, text in enumerate(["Add.", "Add.", "Sum."], 1)]
    assert verdicts == ["passed", "passed", "inconclusive"]


def test_a_function_in_the_place_of_a_template_is_a_change(nights):
    nights.run(1, [nights.quiz("sums")])
    assert nights.run(2, [nights.quiz("sums", prompt=lambda row: row["said"])])["verdict"] == "inconclusive"


TASK = """
task: own
dataset_path: json
dataset_kwargs: {{data_files: {{test: {rows}}}}}
test_split: test
output_type: generate_until
doc_to_text: !function asking.ask
doc_to_target: gold
process_results: !function scoring.score
metric_list: [{{metric: acc, aggregation: mean, higher_is_better: true}}]
"""
ASKING = "def ask(doc):\n    return f'Add. SAY {doc[\"gold\"]}'\n"
SCORING = "def score(doc, results):\n    return {'acc': float(results[0] == doc['gold'])}\n"


def test_so_it_is_with_the_code_of_a_task_of_the_harness(nights, tmp_path):
    def night(day, asking, scoring):
        (folder := tmp_path / f"tasks-{day}").mkdir()
        rows = write_lines(tmp_path / "rows.jsonl", [{"gold": f"word{n}"} for n in range(10)])
        for name, text in {"own.yaml": TASK.format(rows=rows), "asking.py": asking, "scoring.py": scoring}.items():
            (folder / name).write_text(text)
        nights.engine = nights.engine | {"kind": "openai"}
        return nights.run(day, ["own"], include_path=folder)["message"]

    night(1, ASKING, SCORING)
    assert night(2, f"# A comment.\n{ASKING}", f'"""A docstring."""\n{SCORING}  # A comment.\n').startswith("Passed")
    assert "only 0 of the baseline's 10 rows pair" in night(3, ASKING.replace("Add.", "Sum."), SCORING)
    assert "definition has changed, in process_results" in night(4, ASKING, SCORING.replace("==", "!="))
